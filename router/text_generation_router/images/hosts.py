"""The hosts that images may be fetched from, and the addresses that those may have."""

import asyncio
import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from urllib.parse import urlsplit

from text_generation_proto.launch import StartupError

_NAT64 = IPv6Network("64:ff9b::/96")


class AllowedHosts:
    def __init__(self, entries: Iterable[str]) -> None:
        """Each entry is a name or an address, with a port or for all ports."""
        self._entries = set(map(_read_entry, entries))

    def lists(self, host: str, port: int) -> bool:
        """`host` must be canonical."""
        return (host, None) in self._entries or (host, port) in self._entries

    async def addresses(self, host: str, port: int) -> list[str]:
        """Looks a host up, and keeps the addresses that are public or are listed themselves."""
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        addresses = (ip_address(socket_address[0]) for *_, socket_address in found)
        return [str(each) for each in addresses if is_public(each) or self.lists(str(each), port)]


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(inner)
        if address.is_site_local:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved)


def canonical_host(host: str) -> str:
    with suppress(ValueError):
        return str(ip_address(host))
    return host.lower().removesuffix(".").encode("idna").decode()


def _read_entry(entry: str) -> tuple[str, int | None]:
    with suppress(ValueError):
        return str(ip_address(entry)), None
    with suppress(ValueError):
        parts = urlsplit(f"//{entry}")
        if parts.hostname and parts.netloc == entry and not set(entry) & set("*@ "):
            return canonical_host(parts.hostname), parts.port
    raise StartupError(f"--image-hosts takes HOST or HOST:PORT, without scheme or wildcard, not {entry!r}")
