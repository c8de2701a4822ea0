"""What stands round a model's thinking and round its answer."""

from typing import NamedTuple


class ThinkingFormat(NamedTuple):
    opening: str
    closing: str
    gap: str  # between `closing` and the answer
    # Whether a prompt ends with `closing` anyway, as where each part of a turn is a message of its own.
    ends_header: bool = False

    def is_closed(self, prompt: str) -> bool:
        """Whether a prompt, less its last white space, ends with a block that is over."""
        return prompt.endswith(self.opening + self.closing if self.ends_header else self.closing)


class AnswerFrame(NamedTuple):
    """Such as the header of Harmony's `final` channel. It is no part of the answer."""

    openings: tuple[str, ...] = ()  # one of them comes first
    closing: str = ""


# Those that a template may teach or strip without ever writing a past thought.
THINKING_FORMATS = (ThinkingFormat("<think>", "</think>", "\n\n"), ThinkingFormat("[THINK]", "[/THINK]", ""))
