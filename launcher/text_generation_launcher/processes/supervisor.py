"""Watches the router and the shards, and starts the shards again when one of them dies or hangs."""

import logging
import math
import os
import selectors
import signal
import time
from collections.abc import Sequence

from text_generation_launcher.processes.child import EXIT_SECONDS, Child, ChildFailed
from text_generation_launcher.processes.shards import LOST_FILES, ShardStarter
from text_generation_proto.launch import READY, StartupError

logger = logging.getLogger(__name__)

STACK_SECONDS = 0.3  # that the shards get to write their stacks
_FORGET_SECONDS = 600  # a group that has lived this long wipes out the restarts before it


class Supervisor:
    """Without a starter, the shards are torchrun's, and only the router can say when they are lost."""

    def __init__(
        self, starter: ShardStarter | None, handover: int, max_restarts: int, start_seconds: float
    ) -> None:
        self.router: Child | None = None
        self._starter = starter
        self._handover = handover
        self._max_restarts = max_restarts
        self._start_seconds = start_seconds
        self._shards: list[Child] = []
        self._loading: set[Child] = set()
        self._since = time.monotonic()  # when the shards were started, or became ready
        self._restarts = 0
        self._refused = False  # the last group said that it could not load
        self._serving = False
        self._stop_at = math.inf
        self._stop_requested = False
        self._woken, self._wake = os.pipe()

    def start_shards(self) -> None:
        self._shards = self._starter.start_all(self._handover) if self._starter else []
        self._loading, self._since = set(self._shards), time.monotonic()

    def wait_until_ready(self) -> None:
        """Raises StartupError as soon as anything fails."""
        self._loading.update(filter(None, [self.router]))
        while self._loading:
            self._watch()
        self._serving = True

    def serve(self) -> None:
        """Returns after `request_stop`. Raises StartupError when the router ends or the restarts run out."""
        while not self._stop_requested:
            self._watch()

    def request_stop(self) -> None:
        """For a signal handler. An exception from there could leave a restart half done."""
        self._stop_requested = True
        os.write(self._wake, b".")

    def drain(self, seconds: float) -> None:
        """Lets the open requests finish. The shards are still restarted meanwhile."""
        if self.router is None:
            return
        self._stop_at = time.monotonic() + seconds + EXIT_SECONDS
        self.router.send(signal.SIGTERM)
        try:
            while time.monotonic() < self._stop_at:
                self._watch()
        except ChildFailed as ended:
            if ended.status != 0:
                raise

    def stop(self) -> None:
        try:
            if self.router and self._serving:
                self.router.stop(signal.SIGINT, EXIT_SECONDS)
            if self._shards and not self._loading:
                self._shards[0].stop(signal.SIGTERM, EXIT_SECONDS)  # it closes the last requests' warpers
        finally:
            self._kill(self._shards + ([self.router] if self.router else []))

    def _watch(self) -> None:
        """Deals with the next thing that happens."""
        overdue_at = self._since + self._start_seconds if self._loading else math.inf
        wait = min(overdue_at, self._stop_at) - time.monotonic()
        children = [*filter(None, [self.router]), *self._shards]  # shards end when they lose the router
        with selectors.DefaultSelector() as selector:
            for child in children:
                selector.register(child.answers, selectors.EVENT_READ, child)
            selector.register(self._woken, selectors.EVENT_READ)
            ready = [key.data for key, _ in selector.select(None if wait == math.inf else max(wait, 0))]
        if None in ready:
            os.read(self._woken, 1)
        elif ready:
            self._handle_answer(min(ready, key=children.index))
        elif time.monotonic() >= overdue_at:
            reason = f"the shards were not ready within {self._start_seconds:g} s (--start-timeout)"
            if not self._starter:
                raise StartupError(f"{reason}; see torchrun's log, and check --shard-host and --shard-port")
            self._log_stacks()
            self._restart(reason)

    def _handle_answer(self, child: Child) -> None:
        is_loading_shard = child in self._loading and child is not self.router
        if is_loading_shard and self._starter and self._starter.has_lost_files():
            return self._start_again(LOST_FILES)
        try:
            line = child.read_answer()
        except ChildFailed as failure:
            if child is self.router:
                raise
            if self._refused and not failure.transient:
                raise StartupError(f"{failure} (the shards have failed to load twice in a row)") from None
            self._refused = is_loading_shard and not failure.transient
            return self._restart(str(failure))
        if line == READY:
            self._loading.discard(child)
            self._refused &= bool(self._loading)
            self._since = self._since if self._loading else time.monotonic()
        elif not self._loading:  # otherwise the router speaks of shards that are gone already
            self._log_stacks()
            self._restart(line)

    def _restart(self, reason: str) -> None:
        if not self._serving:
            raise StartupError(reason)
        self._start_again(reason)

    def _start_again(self, reason: str) -> None:
        if not self._loading and time.monotonic() - self._since > _FORGET_SECONDS:
            self._restarts = 0
        lost, self._shards = self._shards, []  # first, or `stop` after a Ctrl-C would close them again
        self._kill(lost)
        if self._restarts == self._max_restarts:
            raise StartupError(
                f"{reason}, and all {self._max_restarts} restarts are used up (--max-restarts)"
            )
        self._restarts += 1
        action = "Restarting" if self._starter else "Waiting for torchrun to restart"
        logger.error("%s the shards (%d of %d): %s", action, self._restarts, self._max_restarts, reason)
        self.start_shards()
        self._loading.update(filter(None, [self.router]))  # a shard may freeze before the router reaches it

    def _log_stacks(self) -> None:
        for shard in self._shards:
            logger.error("The stacks of %s:", shard.name)
            shard.send(signal.SIGUSR1)
            shard.send(signal.SIGCONT)
            time.sleep(STACK_SECONDS / len(self._shards))

    @staticmethod
    def _kill(children: Sequence[Child]) -> None:
        for child in children:
            child.send(signal.SIGKILL)
        for child in children:
            child.close(EXIT_SECONDS)
