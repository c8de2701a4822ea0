"""Calls of a request's guide or warpers. What a client sent decides their cost, so it has no bound."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, TypeVar

from text_generation_server.sampling.state import SamplingState

_T = TypeVar("_T")


class Job(NamedTuple):
    """It leaves its result in its states, and touches no tensor that belongs to the step."""

    work: Callable[[], object]
    states: Sequence[SamplingState]  # one, unless a warper takes several at once

    def run(self) -> None:
        try:
            if len(self.states) > 1 or not self.states[0].error:
                self.work()
        except Exception as error:
            for state in self.states:
                state.fail_in_grammar(error)


class Executor:
    """Runs jobs in the caller's thread, however long they take. A server has `Lanes` instead."""

    def start(self, jobs: Sequence[Job]) -> None:
        """The jobs of one state run in the order in which they were given."""
        for job in jobs:
            job.run()

    def wait(self) -> None:
        """For the jobs that were started, as far as the step can afford."""

    def run(self, jobs: Sequence[Job]) -> None:
        """Both, and sets `late` in the states of each job that has not ended."""
        self.start(jobs)

    def attempt(self, works: Sequence[tuple[SamplingState, Callable[[], _T]]]) -> list[Future[_T]]:
        """For work that a request can do without. `result(0)` raises TimeoutError where it has not ended."""
        futures: list[Future[_T]] = [Future() for _ in works]
        pairs = zip(works, futures, strict=True)
        self.start([Job(partial(_resolve, future, work), [state]) for (state, work), future in pairs])
        self.wait()
        return futures


def _resolve(future: Future[_T], work: Callable[[], _T]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
