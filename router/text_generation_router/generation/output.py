"""What a request's tokens add up to: its text, its thinking and its calls, cut at a stop string."""

import secrets
import string
from dataclasses import dataclass, field

from text_generation_router.chat.reply import PartKind, ReplyPart, ReplyReader
from text_generation_router.generation.request import GenerateRequest
from text_generation_router.text.detokenize import StopFinder

_ID_CHARACTERS = string.ascii_letters + string.digits


@dataclass
class ParsedCall:
    name: str
    # Nine letters and digits, which is what Mistral's templates insist on.
    id: str = field(default_factory=lambda: "".join(secrets.choice(_ID_CHARACTERS) for _ in range(9)))
    pieces: list[str] = field(default_factory=list)
    complete: bool = False
    custom: bool = False  # whether `arguments` is the free-form input of a custom tool, and not JSON

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)


class GenerationOutput:
    """Stop strings apply to free text alone. One would break thinking, a call or an answer with a grammar."""

    def __init__(self, request: GenerateRequest) -> None:
        self.parts: list[ReplyPart] = []
        self.calls: list[ParsedCall] = []
        self.stop = (
            StopFinder(request.stop, request.strip_stop) if request.stop and request.stoppable else None
        )
        self._stop_strings = request.stop
        self._reader = ReplyReader(request.structure) if request.structure else None
        self._custom = request.structure.calls.custom if request.structure else ()

    @property
    def stopped(self) -> bool:
        return self.stop is not None and self.stop.stopped

    @property
    def thinking(self) -> bool:
        return self._reader is not None and self._reader.thinking

    def joined(self, kind: PartKind) -> str:
        return "".join([part.text for part in self.parts if part.kind is kind])

    def push(self, text: str) -> None:
        if self._reader:
            self._add_all(self._reader.push(text))
        else:
            self._add_text(self.stop.push(text) if self.stop else text)

    def push_special(self, text: str) -> None:
        if not self.stop or self.stopped or self.calls:
            return
        if self._reader and any(stop in text for stop in self._stop_strings):
            self._add_all(self._reader.finish())  # what it holds back came before the stop
        if not self.stopped:
            self._add_text(self.stop.push(text, hidden=True))

    def finish(self, cut: bool = False) -> None:
        """In a reply that was `cut` off, what the reader holds back may be the start of a marker."""
        if self._reader and not cut:
            self._add_all(self._reader.finish())
        if self.stop:
            self._add_text(self.stop.flush())

    def _add_all(self, parts: list[ReplyPart]) -> None:
        for part in parts:
            if self.stopped:
                break
            if part.kind is PartKind.TEXT:
                self._add_text(self.stop.push(part.text) if self.stop else part.text)
                continue
            if part.kind is PartKind.CALL:
                self._add_text(self.stop.flush() if self.stop else "")
                self.calls.append(ParsedCall(part.text, custom=part.text in self._custom))
            elif part.kind is PartKind.ARGUMENTS:
                self.calls[-1].pieces.append(part.text)
            elif part.kind is PartKind.CALLED:
                self.calls[-1].complete = True
            self.parts.append(part)

    def _add_text(self, text: str) -> None:
        if text:
            self.parts.append(ReplyPart(PartKind.TEXT, text))
