"""Reads a file of servers, starts them, and keeps those that aren't being measured off the cores."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from signal import SIGTERM, signal
from typing import Any

import psutil

from benchmarks.load import Client

PEERS = "peers"
_START_SECONDS = 900
_STOP_SECONDS = 10
_given_ports: set[int] = set()


class ServerError(Exception):
    pass


@dataclass(frozen=True)
class Config:
    """One `[[server]]` of the file; servers.example.toml explains the keys."""

    name: str
    command: str | None = None
    url: str | None = None
    group: str | None = None
    against: str = PEERS
    workloads: list[str] | None = None
    request: dict[str, Any] = field(default_factory=dict)
    models: list[str] = field(default_factory=list)
    dialect: str = ""

    def takes(self, workload: str) -> bool:
        return self.workloads is None or workload in self.workloads


def read_configs(path: Path) -> tuple[str, list[Config]]:
    """The model, and the servers that run it."""
    try:
        given = tomllib.loads(path.read_text("utf-8-sig"))
        shared = {key: given[key] for key in ("workloads", "request") if key in given}
        model = os.path.expandvars(given["model"])
        configs = [Config(**shared | entry) for entry in given["server"]]
    except KeyError as missing:
        sys.exit(f"{path}: {missing} is missing")
    except (OSError, TypeError, tomllib.TOMLDecodeError) as error:
        sys.exit(f"{path}: {error}")
    for config in configs:
        if (config.command is None) == (config.url is None):
            sys.exit(f"{path}: {config.name!r} needs either `command` or `url`")
        if config.dialect not in ("", "llama.cpp", "vllm"):
            sys.exit(f'{path}: the `dialect` of {config.name!r} must be "llama.cpp" or "vllm"')
    if len({config.name for config in configs}) < len(configs):
        sys.exit(f"{path}: two servers have the same name")
    return model, configs


def chosen(configs: Sequence[Config], names: Sequence[str] | None) -> list[Config]:
    if unknown := set(names or ()) - {config.name for config in configs}:
        sys.exit(f"no server is named {min(unknown)!r}")
    return [config for config in configs if not names or config.name in names]


class Server:
    """Starts its command at once, and ends it when its `with` block ends."""

    def __init__(self, config: Config, model: str) -> None:
        self.config = config
        self.seconds_to_ready = 0.0
        self._born = time.perf_counter()
        self._process: psutil.Popen | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        if config.url:
            self.url = config.url.rstrip("/").removesuffix("/v1")
            return
        port = _free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = os.path.expandvars(config.command).replace("{port}", str(port)).replace("{model}", model)
        program, *arguments = shlex.split(command)
        program = shutil.which(program, path=Path(sys.executable).parent) or program
        try:
            # In a process group of its own, a paused server gets SIGHUP if the benchmark is killed.
            self._process = psutil.Popen(
                [program, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                process_group=0,
            )
        except OSError as error:
            raise ServerError(f"{config.name} did not start: {error}") from None

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        if self._process:
            processes = self._processes()
            self.resume()
            with suppress(psutil.NoSuchProcess):
                self._process.terminate()
            with suppress(psutil.TimeoutExpired):
                self._process.wait(_STOP_SECONDS)
            _each(psutil.Process.kill, processes)
        self._log.close()

    def connect(self, timeout: float = Client.timeout) -> Client:
        """Waits until the model is loaded."""
        while (model := self._served_model()) is None:
            ended = not self._process or self._process.poll() is not None
            if ended or time.perf_counter() - self._born > _START_SECONDS:
                self._log.seek(0)
                log = self._log.read()[-3000:].decode(errors="replace")
                raise ServerError(f"{self.config.name} does not answer at {self.url}\n{log}")
            time.sleep(0.1)
        self.seconds_to_ready = time.perf_counter() - self._born
        return Client(self.url, {"model": model} | self.config.request, timeout, self.config.models)

    def pause(self) -> None:
        _each(psutil.Process.suspend, self._processes())

    def resume(self) -> None:
        _each(psutil.Process.resume, self._processes())

    def settle(self) -> None:
        """Waits until work for requests that were cut has ended, so that it isn't left for the next run."""
        for _ in range(100):
            before = self.cpu_seconds()
            time.sleep(0.1)
            if self.cpu_seconds() - before < 0.025:
                return

    def cpu_seconds(self, command_part: str = "") -> float:
        """Of those of its processes whose command line holds `command_part`."""

        def seconds(process: psutil.Process) -> float:
            return sum(process.cpu_times()[:2]) if command_part in " ".join(process.cmdline()) else 0.0

        return sum(_each(seconds, self._processes()))

    def memory(self) -> int:
        """The proportional set size of all its processes, in bytes."""
        return sum(_each(lambda process: process.memory_full_info().pss, self._processes()))

    def _processes(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            if self._process:
                return [self._process, *self._process.children(recursive=True)]
        return []

    def _served_model(self) -> str | None:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            try:
                opener.open(f"{self.url}/health", timeout=10).close()
            except urllib.error.HTTPError as error:
                if error.code != 404:  # the route is no part of OpenAI's API
                    raise
            with opener.open(f"{self.url}/v1/models", timeout=10) as response:
                return json.load(response)["data"][0]["id"]
        except OSError:
            return None


@contextmanager
def cleanup() -> Iterator[ExitStack]:
    """A stack for servers that unwinds on SIGTERM too."""
    previous = signal(SIGTERM, lambda *_: sys.exit(128 + SIGTERM))
    try:
        with ExitStack() as stack:
            yield stack
    finally:
        signal(SIGTERM, previous)


@contextmanager
def launched(model: str, flags: Sequence[str] = ()) -> Iterator[Server]:
    """Our own server."""
    command = "text-generation-launcher --model-id {model} --hostname 127.0.0.1 --port {port} "
    with cleanup() as stack:
        yield stack.enter_context(Server(Config("the server", command + shlex.join(flags)), model))


def _each(action: Callable[[psutil.Process], Any], processes: Sequence[psutil.Process]) -> list[Any]:
    results = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            results.append(action(process))
    return results


def _free_port() -> int:
    """Never the same twice: a server that is still starting has not yet bound its own."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            if (port := listener.getsockname()[1]) not in _given_ports:
                _given_ports.add(port)
                return port
