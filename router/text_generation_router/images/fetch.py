"""Downloads images, from the hosts that the operator has listed and no others."""

import asyncio
import socket
import ssl
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from urllib.parse import quote, urljoin, urlsplit

import httptools

from text_generation_proto.launch import StartupError

_SECONDS = 10  # for one image, with all its redirects
_MAX_REDIRECTS = 3
_MAX_URL_CHARACTERS = 8192
_MAX_HEADER_BYTES = 2**16
_PORTS = {"http": 80, "https": 443}
_REDIRECTS = (301, 302, 303, 307, 308)
_NAT64 = IPv6Network("64:ff9b::/96")


class FetchError(Exception):
    """The message is for the client."""


class FileTooLarge(Exception):
    pass


class ImageFetcher:
    def __init__(self, hosts: Iterable[str], seconds: float = _SECONDS) -> None:
        """Each of `hosts` is a name or an address, with a port or for all ports."""
        self._hosts = set(map(_read_entry, hosts))
        self._seconds = seconds

    async def get(self, url: str, most_bytes: int) -> bytes:
        if not self._hosts:
            raise FetchError("this server fetches no URLs (--image-hosts); send the image as a data URI")
        try:
            async with asyncio.timeout(self._seconds):
                for _ in range(_MAX_REDIRECTS + 1):
                    response = await self._request(url, most_bytes)
                    if response.status == 200:
                        return bytes(response.body)
                    if response.status not in _REDIRECTS or not response.location:
                        raise FetchError(f"its host answers with the status {response.status}")
                    url = urljoin(url, response.location)
        except TimeoutError:
            raise FetchError(f"fetching it takes more than {self._seconds:g} s (--image-timeout)") from None
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise FetchError("its host does not answer in HTTP") from None
        except OSError as error:
            raise FetchError(f"fetching it failed: {error.strerror or type(error).__name__}") from None
        except ValueError as error:
            raise FetchError(f"its URL is not valid: {str(error)[:200]}") from None
        raise FetchError(f"its URL is redirected more than {_MAX_REDIRECTS} times")

    async def _request(self, url: str, most_bytes: int) -> "_Response":
        if len(url) > _MAX_URL_CHARACTERS:
            raise ValueError(f"it has more than {_MAX_URL_CHARACTERS} characters")
        parts = urlsplit(url)
        if parts.scheme not in _PORTS or not parts.hostname or "@" in parts.netloc:
            raise ValueError("it must be http or https, with a host and without credentials")
        host, port = _canonical(parts.hostname), parts.port or _PORTS[parts.scheme]
        if not self._lists(host, port):
            raise FetchError(f"the host {parts.netloc[:300]!r} is not listed in --image-hosts")
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        authority = (f"[{host}]" if ":" in host else host) + (f":{port}" if parts.port else "")
        head = (
            f"GET {quote(target, safe='%/?:@!$&()*+,;=[]')} HTTP/1.1\r\nHost: {authority}\r\n"
            "User-Agent: text-generation-server\r\nAccept: image/png, image/jpeg, image/webp, image/gif\r\n"
            "Accept-Encoding: identity\r\nConnection: close\r\n\r\n"
        )
        reader, writer = await self._connect(host, port, secure=parts.scheme == "https")
        try:
            writer.write(head.encode())
            response = _Response(most_bytes)
            while not response.ended:
                response.feed(await reader.read(2**16))
            return response
        finally:
            writer.transport.abort()

    async def _connect(
        self, host: str, port: int, secure: bool
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """To an address that has been checked, so that a second look-up can't give another."""
        failure: Exception = FetchError(
            f"the host {host!r} has no public address; --image-hosts must list a private one itself"
        )
        for *_, found in await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM):
            address = ip_address(found[0])
            if is_public(address) or self._lists(str(address), port):
                try:
                    return await asyncio.open_connection(
                        str(address),
                        port,
                        ssl=self._tls if secure else None,
                        server_hostname=host if secure else None,
                    )
                except OSError as error:
                    failure = error
        raise failure

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def _lists(self, host: str, port: int) -> bool:
        return (host, None) in self._hosts or (host, port) in self._hosts


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(inner)
        if address.is_site_local:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved)


def _canonical(host: str) -> str:
    with suppress(ValueError):
        return str(ip_address(host))
    return host.lower().removesuffix(".").encode("idna").decode()


def _read_entry(entry: str) -> tuple[str, int | None]:
    with suppress(ValueError):
        return str(ip_address(entry)), None
    with suppress(ValueError):
        parts = urlsplit(f"//{entry}")
        if parts.hostname and parts.netloc == entry and not set(entry) & set("*@ "):
            return _canonical(parts.hostname), parts.port
    raise StartupError(f"--image-hosts takes HOST or HOST:PORT, without scheme or wildcard, not {entry!r}")


class _Response:
    """Reads no further than the headers unless the status is 200. httptools calls the `on_` methods."""

    def __init__(self, most_bytes: int) -> None:
        self.status = 0
        self.location = ""
        self.body = bytearray()
        self.ended = False
        self._most_bytes = most_bytes
        self._received = self._announced = 0
        self._framed = False  # otherwise the body ends with the connection
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> None:
        if not data and (self._framed or not self.status):
            raise FetchError("its host hung up before the end")
        self.ended = not data
        self._received += len(data)
        self._parser.feed_data(data)
        if self.status == 200 and max(self._announced, len(self.body)) > self._most_bytes:
            raise FileTooLarge
        if not self.ended and self._received > 2 * len(self.body) + _MAX_HEADER_BYTES:
            raise FetchError(f"its host sends more than {_MAX_HEADER_BYTES} bytes of headers")

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        self._framed |= name in (b"content-length", b"transfer-encoding")
        if name == b"content-length":
            self._announced = int(value)
        elif name == b"location":
            self.location = value.decode(errors="replace")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200 and not self.status:  # the others are interim
            self.status, self.ended = status, status != 200

    def on_body(self, body: bytes) -> None:
        if not self.ended:
            self.body += body

    def on_message_complete(self) -> None:
        self.ended = bool(self.status)
