"""What the ingress and a replica send each other."""

from dataclasses import dataclass

Headers = list[tuple[bytes, bytes]]

_HOP_BY_HOP = frozenset({b"connection", b"date", b"expect", b"keep-alive", b"transfer-encoding", b"upgrade"})


@dataclass(frozen=True)
class ProxiedRequest:
    method: str
    target: str  # the path and the query, still quoted
    headers: Headers
    body: bytes
    prompt: str  # Ray's router looks for this name
    caller: bytes
    routing_scope: str  # a prompt is matched only against those with the same


@dataclass(frozen=True)
class ResponseChunk:
    """A whole answer, or whole events of a stream, so that nothing is ever left half said."""

    body: bytes
    last: bool
    head: tuple[int, Headers] | None  # the status and the headers, in the first chunk


def end_to_end(headers: Headers, *dropped: bytes) -> Headers:
    lowered = ((name.lower(), value) for name, value in headers)
    return [(name, value) for name, value in lowered if name not in _HOP_BY_HOP and name not in dropped]
