"""Where a shard under torchrun listens: on the interface that leads to the group's first host."""

import socket

from text_generation_proto.launch import StartupError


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
