"""Downloads images, from the hosts that the operator has listed and no others.

It uses httpx's transport without a client. A client would keep cookies, take proxies and credentials from
the environment, and log each URL, which may hold a signature.
"""

import asyncio
import ssl
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import httpx

from text_generation_router.images.hosts import AllowedHosts, canonical_host
from text_generation_router.images.image import FetchError, FileTooLarge

_MAX_REDIRECTS = 3
_MAX_URL_CHARACTERS = 8192
_MAX_HEADER_BYTES = 2**16
_PORTS = {"http": 80, "https": 443}
_HEADERS = {
    "User-Agent": "text-generation-server",
    "Accept": "image/png, image/jpeg, image/webp, image/gif",
    "Accept-Encoding": "identity",
    "Connection": "close",
}


class ImageFetcher:
    def __init__(self, hosts: Iterable[str], seconds: float) -> None:
        """`seconds` is for one image, with all its redirects."""
        self._hosts = AllowedHosts(hosts)
        self._seconds = seconds
        self._tls = ssl.create_default_context()  # the system's authorities, where httpx would take certifi's

    async def get(self, url: str, most_bytes: int) -> bytes:
        try:
            async with asyncio.timeout(self._seconds):
                for _ in range(_MAX_REDIRECTS + 1):
                    response, file = await self._request(url, most_bytes)
                    if response.status_code == 200:
                        return file
                    if not (response.has_redirect_location and response.headers["location"]):
                        raise FetchError(f"its host answers with the status {response.status_code}")
                    url = urljoin(url, response.headers["location"])
        except TimeoutError:
            raise FetchError(f"fetching it takes more than {self._seconds:g} s (--image-timeout)") from None
        except httpx.RemoteProtocolError:
            raise FetchError("its host does not answer in HTTP, or hung up before the end") from None
        except (OSError, httpx.TransportError) as error:
            raise FetchError(f"fetching it failed: {_reason(error)}") from None
        except (ValueError, httpx.InvalidURL) as error:
            raise FetchError(f"its URL is not valid: {str(error)[:200]}") from None
        raise FetchError(f"its URL is redirected more than {_MAX_REDIRECTS} times")

    async def _request(self, url: str, most_bytes: int) -> tuple[httpx.Response, bytes]:
        if len(url) > _MAX_URL_CHARACTERS:
            raise ValueError(f"it has more than {_MAX_URL_CHARACTERS} characters")
        parts = urlsplit(url)
        if parts.scheme not in _PORTS or not parts.hostname or "@" in parts.netloc:
            raise ValueError("it must be http or https, with a host and without credentials")
        host, port = canonical_host(parts.hostname), parts.port or _PORTS[parts.scheme]
        if not self._hosts.lists(host, port):
            raise FetchError(f"the host {parts.netloc[:300]!r} is not listed in --image-hosts")
        authority = (f"[{host}]" if ":" in host else host) + (f":{port}" if parts.port else "")
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        failure: Exception = FetchError(
            f"the host {host!r} has no public address; --image-hosts must list a private one itself"
        )
        for address in await self._hosts.addresses(host, port):
            # httpx gets the address that was checked, so that a second look-up can't give another.
            request = httpx.Request(
                "GET",
                httpx.URL(scheme=parts.scheme, host=address, port=port),
                headers={"Host": authority, **_HEADERS},
                extensions={"sni_hostname": host, "target": quote(target, "%/?:@!$&()*+,;=[]").encode()},
            )
            try:
                return await _Download(most_bytes).run(request, self._tls)
            except httpx.ConnectError as error:
                failure = error
        raise failure


class _Download:
    """One request, on a connection of its own. Only the status 200 has its body read."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._file = bytearray()
        self._received = 0  # with all headers and framing
        self._opened = AsyncExitStack()

    async def run(self, request: httpx.Request, tls: ssl.SSLContext) -> tuple[httpx.Response, bytes]:
        request.extensions["trace"] = self._on_event
        async with self._opened, httpx.AsyncHTTPTransport(verify=tls) as transport:
            response = await transport.handle_async_request(request)
            if response.status_code == 200:
                self._check_size(int(response.headers.get("content-length", 0)))
                async for chunk in response.aiter_raw():  # never decompressed, so it can't swell
                    self._file += chunk
                    self._check_size(len(self._file))
            return response, bytes(self._file)

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            raise FileTooLarge

    async def _on_event(self, name: str, details: dict[str, Any]) -> None:
        """httpx leaves a socket open if cancelled in a TLS handshake, and reads framing without end."""
        if name in ("connection.connect_tcp.complete", "connection.start_tls.complete"):
            stream = details["return_value"]
            self._opened.push_async_callback(stream.aclose)
            stream.read = partial(self._read, stream.read)

    async def _read(self, read: Callable[..., Awaitable[bytes]], size: int, timeout: float | None) -> bytes:
        """Interim responses, trailers and the sizes of chunks count as headers, beyond the file's size."""
        if (room := 2 * len(self._file) + _MAX_HEADER_BYTES - self._received) <= 0:
            raise FetchError(f"its host sends more than {_MAX_HEADER_BYTES} bytes of headers")
        data = await read(min(size, room), timeout)
        self._received += len(data)
        return data


def _reason(error: BaseException) -> str:
    """The system's own words, which httpx wraps several times."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OSError) and cause.strerror:
            return cause.strerror
        cause = cause.__cause__ or cause.__context__
    return type(error).__name__
