"""Watches the one shard of a launcher under torchrun. When it ends, so do we, and torchrun starts anew."""

import select
import signal
import time
from typing import NoReturn

from text_generation_launcher.processes.child import EXIT_SECONDS, Child, ChildFailed
from text_generation_launcher.processes.supervisor import STACK_SECONDS
from text_generation_proto.launch import StartupError


class ShardWatchdog:
    def __init__(self, shard: Child, ping_seconds: float) -> None:
        self._shard = shard
        self._ping_seconds = ping_seconds
        self._serving = False

    def wait_until_ready(self, seconds: float) -> None:
        self._wait_for_answer(seconds, f"was not ready within {seconds:g} s (--start-timeout)")

    def serve(self) -> NoReturn:
        """The router can't kill a frozen shard on another host, so the shard reports here every second."""
        try:
            while True:
                self._wait_for_heartbeat()
        except ChildFailed as failure:
            failure.transient = True  # whatever it was, a shard can start
            raise

    def drain(self, seconds: float) -> None:
        """Keeps the shard for as long as its router, which may be finishing requests, keeps the stream."""
        deadline = time.monotonic() + seconds + EXIT_SECONDS
        self._shard.send(signal.SIGTERM)
        try:
            while time.monotonic() < deadline:
                self._wait_for_heartbeat()
        except ChildFailed:
            return

    def stop(self) -> None:
        try:
            if self._serving:  # otherwise it would bury the reason under a traceback
                self._shard.stop(signal.SIGINT, 1)  # it closes the last requests' warpers
        finally:
            self._shard.close(EXIT_SECONDS)

    def _wait_for_heartbeat(self) -> None:
        self._wait_for_answer(self._ping_seconds + 1, f"has not answered for {self._ping_seconds:g} s")

    def _wait_for_answer(self, seconds: float, complaint: str) -> None:
        if select.select([self._shard.answers], [], [], seconds)[0]:
            self._serving = False
            self._shard.read_answer()  # raises if it has failed
            self._serving = True
            return
        self._shard.send(signal.SIGUSR1)
        self._shard.send(signal.SIGCONT)
        time.sleep(STACK_SECONDS)
        raise StartupError(f"{self._shard.name} {complaint}", transient=True)
