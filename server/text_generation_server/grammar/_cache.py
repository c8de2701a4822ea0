"""The compiled grammars of one vocabulary."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future

from ._matcher import Grammar
from ._source import Source

# A typical grammar holds well under 1 MB. Large ones grow with their source, hence the second bound.
MAX_CACHED_GRAMMARS = 128
MAX_CACHED_CHARACTERS = 8 * 2**20


class GrammarCache:
    """Drops the least recently used. Threads that ask for the same source share one compile."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ready: OrderedDict[Source, Grammar] = OrderedDict()
        self._characters = 0
        self._running: dict[Source, Future[Grammar]] = {}

    def get(self, source: Source, build: Callable[[], Grammar]) -> Grammar:
        mine: Future[Grammar] = Future()
        with self._lock:
            if source in self._ready:
                self._ready.move_to_end(source)
                return self._ready[source]
            job = self._running.setdefault(source, mine)
        if job is not mine:
            return job.result()
        try:
            grammar = build()
        except BaseException as error:
            with self._lock:
                del self._running[source]
            job.set_exception(error)
            raise
        with self._lock:
            del self._running[source]
            self._store(source, grammar)
        job.set_result(grammar)
        return grammar

    def _store(self, source: Source, grammar: Grammar) -> None:
        self._ready[source] = grammar
        self._characters += len(source.text)
        while len(self._ready) > MAX_CACHED_GRAMMARS or self._characters > MAX_CACHED_CHARACTERS:
            oldest, _ = self._ready.popitem(last=False)
            self._characters -= len(oldest.text)
