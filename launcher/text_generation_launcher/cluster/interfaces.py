"""The network interface over which ranks on several hosts exchange tensors.

gloo and NCCL would find a wrong one only after the model's files are fetched and all ranks have met.
"""

import fcntl
import socket
import struct
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import NoReturn

from text_generation_launcher.flags.torchrun import TorchrunEnv
from text_generation_proto.launch import StartupError

_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
_SIOCGIFFLAGS, _SIOCGIFADDR = 0x8913, 0x8915
_UP_AND_RUNNING = 0x41


def choose_interface(torchrun: TorchrunEnv, address: str, cuda: bool) -> str:
    """`address` is ours on the way to the first host. Returns a value for GLOO_SOCKET_IFNAME."""
    if not torchrun.spans_hosts:
        return "lo"
    if cuda and torchrun.nccl_interface:
        _check_nccl(torchrun.nccl_interface)
    if not torchrun.interface:
        for name in _names():
            if ip_address(address) in _addresses(name):
                return name
        _refuse(f"{address} is no interface's first address; name one in {_GLOO}")
    for name in torchrun.interface.removesuffix(",").split(","):
        fault = _fault(name)
        if not fault and _addresses(name)[0].is_loopback and not _is_this_host(torchrun.master_addr, address):
            fault = "can't be reached from other hosts"
        if fault:
            _refuse(
                f"{_GLOO} names {name!r}, which {fault}; change it, or unset it to use the one with {address}"
            )
    return torchrun.interface


def _is_this_host(master: str, address: str) -> bool:
    """A host reaches an address of its own from that very address."""
    found = {each[4][0] for each in socket.getaddrinfo(master, None)}
    return ip_address(address).is_loopback or address in found


def _check_nccl(value: str) -> None:
    """A list of prefixes, each with an optional port. `=` makes them whole names, and `^` excludes them."""
    excludes, listed = value.startswith("^"), value.removeprefix("^")
    patterns = [each.partition(":")[0] for each in listed.removeprefix("=").split(",") if each]
    for name in _names():
        matches = name in patterns if listed.startswith("=") else name.startswith(tuple(patterns))
        if (matches or not patterns) != excludes and not _fault(name):
            return
    _refuse(
        f"{_NCCL} is {value!r}, which selects no interface that is up and has an address; change or unset it"
    )


def _refuse(reason: str) -> NoReturn:
    found = (f"{name} ({_fault(name) or _addresses(name)[0]})" for name in _names())
    raise StartupError(f"{reason}. This host has {', '.join(found)}")


def _names() -> list[str]:
    return [name for _, name in socket.if_nameindex()]


def _fault(name: str) -> str | None:
    if (answer := _ask(name, _SIOCGIFFLAGS)) is None:
        return "does not exist"
    if struct.unpack_from("H", answer, 16)[0] & _UP_AND_RUNNING != _UP_AND_RUNNING:
        return "is down"
    return None if _addresses(name) else "has no address"


def _addresses(name: str) -> list[IPv4Address | IPv6Address]:
    """Its first IPv4 address, and those of IPv6 that mean something beyond the link."""
    found = [ip_address(answer[20:24])] if (answer := _ask(name, _SIOCGIFADDR)) else []
    with suppress(FileNotFoundError):  # IPv6 is off
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        addresses = [IPv6Address(bytes.fromhex(row[0])) for row in rows if row[-1] == name]
        found += [each for each in addresses if not each.is_link_local]
    return found


def _ask(name: str, request: int) -> bytes | None:
    with socket.socket() as probe, suppress(OSError, UnicodeError):
        return fcntl.ioctl(probe, request, struct.pack("40s", name.encode()))
    return None
