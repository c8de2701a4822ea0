"""Lets the bundled warpers of a request's choices, and of its caller's other requests, share their set-up."""

import threading
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

_T = TypeVar("_T")

# Of the request whose warpers are being built. A quick set-up would give away what another caller has sent.
CACHE_SCOPE: ContextVar[bytes] = ContextVar("cache_scope", default=b"")


class Shared(Generic[_T]):
    """It is found again for as long as some warper keeps it."""

    value: _T

    def __init__(self) -> None:
        self.building = threading.Lock()


_kept: WeakValueDictionary[Hashable, Shared[Any]] = WeakValueDictionary()
_looking = threading.Lock()


def share(build: Callable[..., _T], *arguments: Hashable) -> Shared[_T]:
    with _looking:
        shared = _kept.setdefault((CACHE_SCOPE.get(), build, arguments), Shared())
    with shared.building:
        if not hasattr(shared, "value"):
            shared.value = build(*arguments)
    return shared
