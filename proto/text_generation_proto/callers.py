"""Tells callers apart, so that none can read from a cache what another has sent."""

import hashlib
import re

from text_generation_proto.asgi import Scope

FORWARDED_FOR = b"x-forwarded-for"

# Clients that insist on a key are given one like "EMPTY" or "sk-no-key-required", which anyone can send.
_LEAST_SECRET_TOKEN = 20
_WITH_PORT = re.compile(rb"([\d.]+|\[.*\]):\d+")


def key_of(scope: Scope) -> bytes:
    """The bearer token, or else `x-api-key`, which Anthropic's clients send."""
    headers = dict(reversed(scope["headers"]))  # of a repeated one, the first counts
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    key: bytes = token if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
    return key.strip(b" \t")


def forwarded_for(scope: Scope) -> bytes:
    return b",".join([value for name, value in scope["headers"] if name == FORWARDED_FOR])


def caller_of(scope: Scope, peer: str, has_key: bool) -> bytes:
    """A digest of the request's key, or else of `peer`, the address of the connection's other end.

    The last entry of X-Forwarded-For, which a proxy writes, only divides the callers at one address further.
    So it needs no trust: whatever a client claims, it stays among those at its own address.
    """
    token = key_of(scope)
    if has_key or len(token) >= _LEAST_SECRET_TOKEN:
        return hashlib.sha256(token).digest()
    behind = forwarded_for(scope).rpartition(b",")[2].strip()
    if found := _WITH_PORT.fullmatch(behind):
        behind = found[1]
    return hashlib.sha256(b"\n".join([token, peer.encode(), behind])).digest()  # no header holds a line break
