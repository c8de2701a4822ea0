"""How the front model answers the other models, so that errors and cancellations get through.

Triton 2.51 passes a cancellation on neither to a BLS call nor to an ensemble's running step, and a BLS call
that gets an error after its first response hangs. So those callers ask for one output, of JSON: an envelope.
It holds a chunk or a failure, and a handle with which a second request can cancel the first.

Nor does Triton bound the responses that wait for such a caller. So the caller confirms what it has read, and
while it is behind, chunks are joined instead of queued.
"""

import json
import secrets
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import triton_python_backend_utils as triton

from ._jobs import Chunk, Failure, Job, text_tensor
from ._tensors import ENVELOPE

CANCEL, CONFIRM = "text_generation_cancel", "text_generation_confirm"  # request parameters that hold a handle
_HEARTBEAT_SECONDS = 0.5  # callers notice a cancellation only when an envelope reaches them
_CONFIRM_EVERY = 4  # envelopes. Twice as many may be on their way; a confirmation costs a BLS call

# Triton 2.51 lets go of a finished call on a thread that doesn't hold the GIL. If that is the last reference,
# the call's arrays are freed there, which corrupts the process. So ours outlives it.
_KEPT_SECONDS = 10
_finished_calls: deque[tuple[float, Any]] = deque()


class Envelope(NamedTuple):
    handle: str
    number: int  # from 1
    content: Chunk | Failure

    @property
    def is_last(self) -> bool:
        return isinstance(self.content, Failure) or self.content.details is not None


class EnvelopeJob(Job):
    def __init__(self, request: Any) -> None:
        super().__init__(request)
        self.handle = secrets.token_hex(16)
        self._sent, self._allowed = 0, 2 * _CONFIRM_EVERY
        self._last_sent = time.monotonic()
        self._held = ""

    def send(self, text: str) -> None:
        with self._lock:
            self._held += text
            if self._sent < self._allowed:
                self._flush()

    def end(self, last: Chunk | Failure | None) -> None:
        with self._lock:
            if self._held:
                self._flush()
            super().end(last)

    def confirm(self) -> None:
        with self._lock:
            self._allowed += _CONFIRM_EVERY
            if self._held:
                self._flush()

    def poll(self) -> None:
        with self._lock:
            super().poll()
            if not self._ended and time.monotonic() - self._last_sent > _HEARTBEAT_SECONDS:
                self.send("")

    def _flush(self) -> None:
        text, self._held = self._held, ""
        super().send(text)

    def _response(self, content: Chunk | Failure) -> Any:
        self._sent += 1
        self._last_sent = time.monotonic()
        envelope: dict[str, Any] = {"handle": self.handle, "number": self._sent}
        if isinstance(content, Failure):
            envelope["failure"] = str(content), content.code
        else:
            envelope["chunk"] = content
        return triton.InferenceResponse([text_tensor(ENVELOPE, json.dumps(envelope))])


def unpack(tensor: Any) -> Envelope:
    envelope = json.loads(tensor.as_numpy()[0])
    content = Failure(*envelope["failure"]) if "failure" in envelope else Chunk(*envelope["chunk"])
    return Envelope(envelope["handle"], envelope["number"], content)


def call(model: str, inputs: list[Any], **parameters: str) -> Iterator[Envelope]:
    """For one thread only. Read to the end, so that Triton frees the call, and `confirm` each envelope."""
    request = triton.InferenceRequest(
        model_name=model, inputs=inputs, requested_output_names=[ENVELOPE], parameters=parameters
    )
    answers = request.exec(decoupled=True)
    try:
        for answer in answers:
            if answer.has_error():  # Triton's own, as when the model is not loaded
                raise Failure(answer.error().message(), "UNAVAILABLE")
            yield from map(unpack, answer.output_tensors())
    finally:
        _keep(answers)


def _keep(answers: Any) -> None:
    now = time.monotonic()
    _finished_calls.append((now, answers))
    while now - _finished_calls[0][0] > _KEPT_SECONDS:
        _finished_calls.popleft()


def cancel(model: str, handle: str) -> None:
    list(call(model, [text_tensor("text_input", "")], **{CANCEL: handle}))


def confirm(model: str, envelope: Envelope) -> None:
    if envelope.number % _CONFIRM_EVERY == 0 and not envelope.is_last:
        list(call(model, [text_tensor("text_input", "")], **{CONFIRM: envelope.handle}))
