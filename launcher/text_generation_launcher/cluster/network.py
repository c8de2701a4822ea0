"""Where a shard under torchrun listens: on the interface that leads to the group's first host."""

import fcntl
import ipaddress
import socket
import struct
from pathlib import Path

from text_generation_proto.launch import StartupError

_SIOCGIFADDR = 0x8915


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def address_towards(master: str, port: int) -> str:
    try:
        family, kind, _, _, address = min(socket.getaddrinfo(master, port, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # looks up the route, and sends nothing
            return str(probe.getsockname()[0])
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StartupError(
            f"there is no way to {master}: {reason}; check torchrun's --master-addr"
        ) from error


def interface_of(address: str) -> str:
    packed = ipaddress.ip_address(address).packed
    if len(packed) == 4:
        names = [name for _, name in socket.if_nameindex() if _ipv4_address(name) == packed]
    else:
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        names = [row[-1] for row in rows if row[0] == packed.hex()]
    if not names:
        raise StartupError(f"{address} is no interface's first address; name one in GLOO_SOCKET_IFNAME")
    return names[0]


def _ipv4_address(interface: str) -> bytes | None:
    with socket.socket() as probe:
        try:
            return fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", interface.encode()))[20:24]
        except OSError:  # it has none
            return None
