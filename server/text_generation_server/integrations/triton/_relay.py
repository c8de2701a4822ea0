"""The ensemble's second step, which runs once for each envelope of the first.

Triton tells only the steps that have yet to start that their ensemble is cancelled. This one tells the first.
"""

from typing import Any

from ._envelopes import cancel, unpack
from ._jobs import Failure, Job, setting


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._model = setting(arguments, "model")

    def execute(self, requests: list[Any]) -> None:
        """In this one thread, which keeps the pieces in order."""
        for request in requests:
            handle, content = unpack(*request.inputs())
            if request.is_cancelled():
                cancel(self._model, handle)
            is_heartbeat = not (isinstance(content, Failure) or content.text or content.details)
            Job(request).end(None if is_heartbeat else content)
