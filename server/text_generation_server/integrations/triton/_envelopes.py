"""How the front model answers the other models, so that errors and cancellations get through.

Triton 2.51 passes a cancellation on neither to a BLS call nor to an ensemble's running step, and a BLS call
that gets an error after its first response hangs. So those callers ask for one output, of JSON: an envelope.
It holds a piece or a failure, and a handle with which a second request can cancel the first.
"""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

import triton_python_backend_utils as triton

from ._jobs import Failure, Job, Piece, text_tensor
from ._tensors import ENVELOPE

CANCEL = "text_generation_cancel"  # the request parameter that holds a handle
_HEARTBEAT_SECONDS = 0.5  # the ensemble notices a cancellation only when an envelope passes through it


class EnvelopeJob(Job):
    def __init__(self, request: Any) -> None:
        super().__init__(request)
        self.handle = secrets.token_hex(16)
        self._last_sent = time.monotonic()

    def poll(self) -> None:
        with self._lock:
            super().poll()
            if not self._ended and time.monotonic() - self._last_sent > _HEARTBEAT_SECONDS:
                self.send("")

    def _response(self, content: Piece | Failure) -> Any:
        self._last_sent = time.monotonic()
        envelope: dict[str, Any] = {"handle": self.handle}
        if isinstance(content, Failure):
            envelope["failure"] = str(content), content.code
        else:
            envelope["piece"] = content
        return triton.InferenceResponse([text_tensor(ENVELOPE, json.dumps(envelope))])


def unpack(tensor: Any) -> tuple[str, Piece | Failure]:
    """The handle and the content."""
    envelope = json.loads(tensor.as_numpy()[0])
    content = Failure(*envelope["failure"]) if "failure" in envelope else Piece(*envelope["piece"])
    return envelope["handle"], content


def call(model: str, inputs: list[Any], **parameters: str) -> Iterator[tuple[str, Piece | Failure]]:
    """What the front model answers, unpacked. Read to the end, so that Triton frees the call."""
    request = triton.InferenceRequest(
        model_name=model, inputs=inputs, requested_output_names=[ENVELOPE], parameters=parameters
    )
    for answer in request.exec(decoupled=True):
        if answer.has_error():  # Triton's own, as when the model is not loaded
            raise Failure(answer.error().message(), "UNAVAILABLE")
        yield from map(unpack, answer.output_tensors())


def cancel(model: str, handle: str) -> None:
    list(call(model, [text_tensor("text_input", "")], **{CANCEL: handle}))
