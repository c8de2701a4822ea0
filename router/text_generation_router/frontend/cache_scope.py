"""Decides which requests may reuse each other's work: those of one caller that have the same salt."""

import hashlib
import secrets
from dataclasses import replace

from text_generation_router.generation.request import GenerateRequest
from text_generation_router.images.image import ImagePlaceholder

_KEY = secrets.token_bytes(32)  # so that a scope, which the shards are told, is no way to guess a token


def salted(salt: str | None) -> int:
    """The scope of a request whose caller is not yet known."""
    return 0 if salt is None else _digest(salt.encode(errors="surrogatepass"))


def for_caller(request: GenerateRequest, caller: bytes) -> GenerateRequest:
    scope = _digest(request.cache_scope.to_bytes(32) + caller)
    images = tuple(
        ImagePlaceholder(replace(image, digest=image.digest ^ scope), positions)
        for image, positions in request.images
    )
    return replace(request, cache_scope=scope, images=images)


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2s(data, key=_KEY).digest())
