"""The BLS model. It passes on every input that it is given, so a new one needs no code here.

An instance answers one request at a time: BLS calls from several threads deadlock Triton 2.51.
"""

from functools import partial
from typing import Any

from ._envelopes import call, cancel, confirm
from ._jobs import Chunk, Failure, Job, outcome, refuse_parameters, setting


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._model = setting(arguments, "model")

    def execute(self, requests: list[Any]) -> None:
        for job in map(Job, requests):
            job.end(outcome(self._answer, job))

    def _answer(self, job: Job) -> Chunk:
        refuse_parameters(job.parameters)
        last: Chunk | Failure = Failure(f"{self._model} ended without an answer", "INTERNAL")
        for envelope in call(self._model, job.request.inputs()):
            if envelope.is_last:
                last = envelope.content
                continue
            if envelope.number == 1:
                job.on_cancel(partial(cancel, self._model, envelope.handle))
            else:
                job.poll()
            if isinstance(envelope.content, Chunk) and envelope.content.text:
                job.send(envelope.content.text)
            confirm(self._model, envelope)
        if isinstance(last, Failure):
            raise last
        return last
