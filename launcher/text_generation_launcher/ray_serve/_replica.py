"""One replica: a launcher on a loopback port. Each of the two ends when the other does."""

import asyncio
import hmac
import json
import logging
import os
import re
import secrets
import subprocess
import sys
import threading
from collections.abc import AsyncIterator

import aiohttp
import ray
from ray import serve
from yarl import URL

from text_generation_launcher.flags.parser import parse_flags
from text_generation_launcher.ray_serve._messages import Headers, ProxiedRequest, ResponseChunk, end_to_end
from text_generation_proto.callers import FORWARDED_FOR
from text_generation_proto.launch import StartupError

logger = logging.getLogger("ray.serve")

LOOPBACK = {"HOSTNAME": "127.0.0.1", "PORT": "0"}
_HEALTH_SECONDS = 20  # less than Ray waits for a check
_SCRAPE_SECONDS = 3  # less than the ingress waits for all of the replicas
_EXIT_SECONDS = 10  # that a launcher takes at most to follow its router


class Model:
    def __init__(self, arguments: list[str], needs_key: bool) -> None:
        self._stopping = False
        self._secret = secrets.token_bytes(32)
        self._session: aiohttp.ClientSession | None = None
        if needs_key and not os.environ.get("API_KEY"):
            raise StartupError("API_KEY was set where the application was built, but is not on this node")
        self._launcher = subprocess.Popen(
            [sys.executable, "-P", "-m", "text_generation_launcher.subprocess_main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_environment(arguments),
        )
        assert self._launcher.stdin and self._launcher.stdout
        self._launcher.stdin.write(json.dumps(arguments).encode() + b"\n")
        self._launcher.stdin.flush()
        while not (line := self._launcher.stdout.readline()).startswith(b"Ready: "):
            if not line:
                raise StartupError(
                    f"the launcher ended with status {self._launcher.wait()}; "
                    f"the reason is in Ray's log of the worker with process id {os.getpid()}"
                )
            os.write(1, line)
        self._url = line.split()[-1].decode()
        threading.Thread(target=self._relay_output, daemon=True).start()
        threading.Thread(target=self._exit_with_launcher, daemon=True).start()

    async def answer(self, request: ProxiedRequest) -> AsyncIterator[ResponseChunk | None]:
        """Yields None at once, to say that the request has stopped waiting for a replica."""
        yield None
        # The router sees one peer, and divides it by this. Others on this machine can't work the name out.
        caller = hmac.new(self._secret, request.caller, "sha256").hexdigest().encode()
        headers = [*request.headers, (FORWARDED_FOR, caller)]
        try:
            async with self._http().request(
                request.method,
                URL(self._url + request.target, encoded=True),
                headers=[(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers],
                data=request.body or None,
                allow_redirects=False,
            ) as response:
                async for chunk in _chunks(response):
                    yield chunk
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
            # Most likely this process is about to end. Until then, a second try would only come back here.
            await asyncio.sleep(_EXIT_SECONDS)
            raise ConnectionError(f"the router hung up: {type(error).__name__}") from None

    async def metrics(self) -> tuple[str, str]:
        async with asyncio.timeout(_SCRAPE_SECONDS), self._http().get(f"{self._url}/metrics") as response:
            if response.status != 200:
                raise RuntimeError(f"/metrics answered {response.status}")
            return serve.get_replica_context().replica_id.unique_id, await response.text()

    async def check_health(self) -> None:
        """A 503 passes: the shards are restarting, and the launcher ends if they don't come back."""
        async with asyncio.timeout(_HEALTH_SECONDS), self._http().get(f"{self._url}/health") as response:
            if response.status not in (200, 503):
                raise RuntimeError(f"/health answered {response.status}")

    async def __del__(self) -> None:
        """Ray calls this once the open requests have finished."""
        self._stopping = True
        if self._session:
            await self._session.close()
        if hasattr(self, "_launcher"):
            self._launcher.terminate()
            await asyncio.to_thread(self._launcher.wait)

    def _http(self) -> aiohttp.ClientSession:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
            auto_decompress=False,
        )
        return self._session

    def _relay_output(self) -> None:
        """A warper that prints would otherwise fill the pipe, and stall its shard."""
        for line in self._launcher.stdout or ():
            os.write(1, line)

    def _exit_with_launcher(self) -> None:
        """Ray stops routing to a dead process at once, but to a sick one only after three checks."""
        status = self._launcher.wait()
        if not self._stopping:
            logger.error("The launcher ended with status %d, so this replica ends too", status)
            os._exit(1)


def _environment(arguments: list[str]) -> dict[str, str]:
    """Keeps the launcher to the GPUs and the cores that Ray has set aside for it."""
    environment = {**os.environ, **LOOPBACK}
    environment.pop("OMP_NUM_THREADS", None)  # Ray's value would start pools beside the kernels' threads
    reserved = ray.get_runtime_context().get_assigned_resources()
    if not ray.get_gpu_ids():
        environment["CUDA_VISIBLE_DEVICES"] = ""
        logger.info("The model runs on the CPU, as `num_gpus` of this deployment is 0")
    flags = parse_flags(arguments, environment)
    if not flags.shard_threads:
        threads = max(int(reserved.get("CPU", 0)) // flags.num_shard, 1)
        environment["SHARD_THREADS"] = str(threads)
        logger.info("Threads in each shard: %d, by `num_cpus` of this deployment", threads)
    return environment


async def _chunks(response: aiohttp.ClientResponse) -> AsyncIterator[ResponseChunk]:
    headers = end_to_end(list(response.raw_headers), b"location")
    if location := response.headers.get("location"):  # the client can't reach the router's own port
        headers.append((b"location", re.sub(r"^https?://[^/]*", "", location).encode()))
    head: tuple[int, Headers] | None = (response.status, headers)
    if response.content_type != "text/event-stream":
        yield ResponseChunk(await response.read(), True, head)
        return
    unsent = b""
    async for data in response.content.iter_any():
        events, gap, unsent = (unsent + data).rpartition(b"\n\n")
        if response.content.at_eof():
            unsent = events + gap + unsent  # the last events and the end travel together
        elif gap:
            yield ResponseChunk(events + gap, False, head)
            head = None
    yield ResponseChunk(unsent, True, head)
