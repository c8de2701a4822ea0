"""The sampling state of the open requests."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from text_generation_server.sampling.state import SamplingState

# A release that overtakes its Prepare call need only be remembered until that call's cancellation arrives.
_EARLY_RELEASES = 4096


class RequestStates:
    """Each state that is added is given to `end` once, even if its request has already ended."""

    def __init__(self, end: Callable[[SamplingState], None]) -> None:
        self._end = end
        self._lock = threading.Lock()
        self._states: dict[int, SamplingState] = {}
        self._released_early: deque[int] = deque(maxlen=_EARLY_RELEASES)
        self._closed = False

    def __getitem__(self, request: int) -> SamplingState:
        return self._states[request]

    def add(self, request: int, state: SamplingState, gone: Future[None]) -> None:
        """`gone` is done if the router has cancelled the call that prepared the request."""
        with self._lock:
            if not (gone.done() or self._closed or request in self._released_early):
                self._states[request] = state
                return
        self._end(state)

    def release(self, requests: Iterable[int]) -> None:
        for request in requests:
            with self._lock:
                if (state := self._states.pop(request, None)) is None:
                    self._released_early.append(request)
                    continue
            self._end(state)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            requests = list(self._states)
        self.release(requests)
