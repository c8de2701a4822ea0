"""Keeps other sites' pages from using the server through the browser of someone who can reach it.

A page can POST plain text anywhere without asking, but its browser then names it in `Origin`. A page whose
own name is made to resolve to us (DNS rebinding) counts as our origin, but has that name in `Host`.
"""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass

from text_generation_proto.asgi import Scope
from text_generation_proto.errors import Forbidden
from text_generation_proto.flags import AccessFlags

HEALTH_PATHS = ("/health", "/ping", "/")

_AUTHORITY = re.compile(r"(?:\[([\da-f:.]+)\]|([\w.-]+))(?::\d*)?", re.ASCII)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_SHOWN = 200  # characters of a header that a refusal repeats


@dataclass(frozen=True)
class BrowserGuard:
    origins: frozenset[str]  # beside our own
    hosts: frozenset[str]  # beside loopback's names

    @classmethod
    def of(cls, flags: AccessFlags, has_key: bool, address: str, hostname: str) -> "BrowserGuard":
        """For a server that was told to listen at `hostname`, and is bound to `address`."""
        checked = flags.allow_host or (_is_loopback(address) and not has_key)
        hosts = {*flags.allow_host, hostname.lower().removesuffix(".")} if checked else {"*"}
        return cls(frozenset(flags.cors_allow_origin), frozenset(hosts))

    def check(self, scope: Scope, path: str) -> None:
        """Raises Forbidden."""
        headers = dict(scope["headers"])
        # No browser leaves Host out. A probe may put anything there, and learns only that we are up.
        host = headers.get(b"host", b"").decode("latin-1").lower()
        if host and not self._answers_to(host) and not (scope["method"] != "POST" and path in HEALTH_PATHS):
            raise Forbidden(
                f"the Host {host[:_SHOWN]!r} is not a name of this server, and may be a web page's "
                "(DNS rebinding); call it as localhost, or start it with --allow-host and that name"
            )
        # The playground's scripts hold no data, and browsers load them with an Origin but without our header.
        is_script = scope["method"] == "GET" and path.startswith("/playground/") and path.endswith(".js")
        if b"origin" in headers and not is_script:
            origin = headers[b"origin"].decode("latin-1")
            if not (self.lists(origin) or _is_own(origin, host, headers)):
                which = "the origin of a web server that holds them" if origin == "null" else "that origin"
                raise Forbidden(
                    f"pages of the origin {origin[:_SHOWN]!r} may not call this server; "
                    f"to let them, start it with --cors-allow-origin and {which}"
                )

    def lists(self, origin: str) -> bool:
        return origin in self.origins or "*" in self.origins

    def _answers_to(self, host: str) -> bool:
        if "*" in self.hosts:
            return True
        if not (found := _AUTHORITY.fullmatch(host)):
            return False
        name = (found[1] or found[2]).removesuffix(".")
        # Linux takes a connection to 0.0.0.0 for one to loopback, and TGI's examples rely on it.
        return name in self.hosts or name == "0.0.0.0" or _is_loopback(name)


def _is_loopback(name: str) -> bool:
    """Whether this name or address means this machine, whatever a DNS server says."""
    if name == "localhost" or name.endswith(".localhost"):
        return True
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _is_own(origin: str, host: str, headers: Mapping[bytes, bytes]) -> bool:
    """A proxy may have changed the scheme and the Host, so the browser's own verdict comes first."""
    if site := headers.get(b"sec-fetch-site"):  # no page can set it; sent over TLS and to loopback
        return site == b"same-origin"
    if b"x-playground" in headers:  # another origin needs a preflight to add a header, and fails that
        return True
    scheme, _, authority = origin.lower().partition("://")
    port = _DEFAULT_PORTS.get(scheme)
    return bool(port and host and authority.removesuffix(port) == host.removesuffix(port))
