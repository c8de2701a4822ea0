"""The ensemble's second step, which runs once for each envelope of the first.

Triton tells only the steps that have yet to start that their ensemble is cancelled. This one tells the first.
"""

from typing import Any

from ._envelopes import cancel, confirm, unpack
from ._jobs import Chunk, Job, setting


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._model = setting(arguments, "model")

    def execute(self, requests: list[Any]) -> None:
        """In this one thread, which keeps the chunks in order."""
        for request in requests:
            envelope = unpack(*request.inputs())
            is_heartbeat = envelope.content == Chunk("")
            cancelled = request.is_cancelled()
            Job(request).end(None if is_heartbeat else envelope.content)
            if cancelled:
                cancel(self._model, envelope.handle)
            else:
                confirm(self._model, envelope)
