"""What the server takes from this machine: a port, a private folder and cores."""

import math
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from text_generation_proto.launch import StartupError
from text_generation_proto.private_folder import remove

_LONGEST_FOLDER = 90  # leaves room for a file name in the 107 bytes of a Unix socket's address


def bind(hostname: str, port: int, flags: str = "--port or --hostname") -> socket.socket:
    """Takes the port before the model loads, so that a busy one is found at once. The router listens."""
    try:
        # Where a name has both kinds of address, as localhost does, IPv4 is the one that all clients try.
        family, kind, protocol, _, address = min(socket.getaddrinfo(hostname, port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StartupError(f"cannot listen on {hostname}:{port}: {reason}; change {flags}") from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


@contextmanager
def private_folder(prefix: str) -> Iterator[str]:
    path = Path(prefix).absolute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)  # torchrun or Ray may start us again after a cleaner
        folder = tempfile.mkdtemp(prefix=f"{path.name}-", dir=path.parent)
    except OSError as error:
        raise StartupError(
            f"cannot make a folder in {path.parent}: {error.strerror}; change --shard-uds-path"
        ) from error
    try:
        if len(os.fsencode(folder)) > _LONGEST_FOLDER:
            raise StartupError(
                f"{prefix} is too long a path for a Unix socket; choose a shorter --shard-uds-path"
            )
        yield folder
    finally:
        remove(folder)


def usable_cores() -> int:
    """Physical cores that we may run on, within the container's CPU quota if it has one."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    quota, period = (_read("/sys/fs/cgroup/cpu.max").split() or ["", ""])[:2]
    if not quota:  # the first version of cgroups
        quota, period = (_read(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us") for name in ("quota", "period"))
    return min(cores, math.ceil(int(quota) / int(period))) if quota.isdecimal() else cores


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
