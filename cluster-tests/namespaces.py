"""Hosts that are network namespaces on one switch, and the programs that run on them."""

import contextlib
import ctypes
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
from serving import Server

_CLONE_NEWNET = 0x40000000


def _ip(line):
    subprocess.run(["ip", *line.split()], check=True, timeout=30)


def wait_for(condition, seconds=180, explain=lambda: "it never happened"):
    """Returns how long it took."""
    start = time.monotonic()
    while not condition():
        assert time.monotonic() < start + seconds, explain()
        time.sleep(0.1)
    return time.monotonic() - start


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Program:
    def __init__(self, namespace, command, environment):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.process = psutil.Popen(
            ["ip", "netns", "exec", namespace, *map(str, command)],
            stdout=self._log,
            stderr=self._log,
            env=os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""} | environment,
        )

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def family(self):
        return [self.process, *self.process.children(recursive=True)] if is_alive(self.process) else []

    @property
    def shards(self):
        return [each for each in self.family if is_alive(each) and "text_generation_server" in each.cmdline()]

    def wait_for_log(self, text):
        wait_for(lambda: text in self.log or not is_alive(self.process), 300, lambda: self.log)
        assert text in self.log

    def kill(self):
        for each in self.family:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        self.process.wait(30)


class Client(Server):
    """Of a router that is running already."""

    def __init__(self, program, url, api_key):
        self._log, self.process = program._log, program.process
        self.http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {api_key}"},
            timeout=300,
            trust_env=False,
            limits=httpx.Limits(max_keepalive_connections=0),
        )


class Network:
    """It has no way to this machine's network. Within `with`, this thread and new ones are on host 0."""

    addresses = ("10.0.0.1", "10.0.0.2")

    def __enter__(self):
        self._switch, *self._hosts = names = [f"tgs-{os.getpid()}-{name}" for name in ("switch", "0", "1")]
        with contextlib.ExitStack() as cleanup:
            self._temporary = cleanup.enter_context(tempfile.TemporaryDirectory())  # killed programs litter
            for name in names:
                _ip(f"netns add {name}")
                cleanup.callback(_ip, f"netns delete {name}")
            _ip(f"-n {self._switch} link add name switch up type bridge")
            for number, (host, address) in enumerate(zip(self._hosts, self.addresses, strict=True)):
                _ip(f"-n {self._switch} link add name port{number} up type veth peer name eth0 netns {host}")
                _ip(f"-n {host} address add {address}/24 dev eth0")
                _ip(f"-n {host} link set eth0 up")
                _ip(f"-n {host} link set lo up")
                self.plug(number)
            cleanup.callback(_enter, cleanup.enter_context(open("/proc/thread-self/ns/net")))
            with open(f"/run/netns/{self._hosts[0]}") as first:
                _enter(first)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def run(self, host, command, **environment):
        program = Program(self._hosts[host], command, {"TMPDIR": self._temporary} | environment)
        self._cleanup.callback(program.kill)
        return program

    def cut(self, host):
        """Packets vanish in the switch, and neither host's interface shows it."""
        _ip(f"-n {self._switch} link set port{host} nomaster")

    def plug(self, host):
        _ip(f"-n {self._switch} link set port{host} master switch")

    def listening(self, host):
        """Addresses, with the id of each one's process."""
        command = ["ip", "netns", "exec", self._hosts[host], "ss", "-Hltnp"]
        lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
        addresses = (line.split()[3].replace("[::ffff:", "").replace("]:", ":") for line in lines)
        return dict(zip(addresses, (int(re.search(r"pid=(\d+)", line)[1]) for line in lines), strict=True))


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")
