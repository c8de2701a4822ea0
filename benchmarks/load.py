"""Starts a server and puts streamed load on it."""

import asyncio
import json
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    seconds_to_ready: float

    def memory(self) -> int:
        """The proportional set size of all its processes, in bytes."""
        launcher = psutil.Process(self.pid)
        processes = (launcher, *launcher.children(recursive=True))
        return sum(process.memory_full_info().pss for process in processes)


@contextmanager
def launched(model: str, flags: Sequence[str] = ()) -> Iterator[Server]:
    launcher = Path(sys.executable).with_name("text-generation-launcher")
    command = [str(launcher), "--model-id", model, "--hostname", "127.0.0.1", "--port", "0", *flags]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = re.search(r"http://\S+", process.stdout.readline())
            if not ready:
                sys.exit("the server did not start")
            yield Server(ready[0], process.pid, time.perf_counter() - start)
        finally:
            process.send_signal(signal.SIGINT)


def tokens_per_second(url: str, workload: Workload, prompts: list[str], **parameters: Any) -> float:
    """Generated tokens over wall time. Each client sends its next request when its last one ends."""
    parameters |= {"max_new_tokens": workload.new_tokens, "ignore_eos": True}
    pending = iter(prompts)

    async def client(session: aiohttp.ClientSession) -> None:
        for prompt in pending:
            body = {"inputs": prompt, "parameters": parameters}
            async with session.post(f"{url}/generate_stream", json=body, raise_for_status=True) as response:
                events = [
                    json.loads(line[5:]) async for line in response.content if line.startswith(b"data:")
                ]
            if [event.get("index") for event in events] != list(range(1, workload.new_tokens + 1)):
                raise RuntimeError(f"a stream ended early with {events[-1:]}")

    async def run() -> float:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(3600)) as session:
            start = time.perf_counter()
            await asyncio.gather(*(client(session) for _ in range(workload.clients)))
            return len(prompts) * workload.new_tokens / (time.perf_counter() - start)

    return asyncio.run(run())
