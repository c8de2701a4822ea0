"""The BLS model. It passes on every input that it is given, so a new one needs no code here."""

from functools import partial
from typing import Any

from ._envelopes import call, cancel, confirm
from ._jobs import Failure, Job, Jobs, Piece, refuse_parameters, setting


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._model = setting(arguments, "model")
        self._jobs = Jobs(self._answer, int(setting(arguments, "max_concurrent_requests")))

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._jobs.start(Job(request))

    def finalize(self) -> None:
        self._jobs.close()

    def _answer(self, job: Job) -> Piece:
        refuse_parameters(job.parameters)
        last: Piece | Failure = Failure(f"{self._model} ended without an answer", "INTERNAL")
        for envelope in call(self._model, job.request.inputs()):
            if envelope.is_last:
                last = envelope.content
                continue
            if envelope.number == 1:
                job.on_cancel(partial(cancel, self._model, envelope.handle))
            if isinstance(envelope.content, Piece) and envelope.content.text:
                job.send(envelope.content.text)
            confirm(self._model, envelope)
        if isinstance(last, Failure):
            raise last
        return last
