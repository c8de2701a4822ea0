"""For `vllm serve --middleware`: refuses the requests whose grammar would never reach a logits processor."""

import json
from typing import Any

from fastapi import HTTPException
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

__all__ = ["RefuseBeamSearch"]


class RefuseBeamSearch:
    """vLLM's beam search drops `vllm_xargs`, so a request with both that and a grammar gets a 400.

    It looks at a body only as the route reads it, which is after vLLM has checked the API key.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = bytearray()

        async def checked() -> Message:
            message = await receive()
            body.extend(message.get("body", b""))
            if not message.get("more_body"):
                if _loses_its_grammar(body):
                    raise HTTPException(
                        400, "a grammar can't be combined with use_beam_search; leave one of them out"
                    )
                body.clear()
            return message

        is_json = scope["type"] == "http" and "json" in Headers(scope=scope).get("content-type", "").lower()
        await self._app(scope, checked if is_json else receive, send)


class _Fields(BaseModel):
    """Read as leniently as vLLM reads them, for which 1 and "yes" are true too."""

    use_beam_search: bool
    vllm_xargs: dict[str, Any]


def _loses_its_grammar(body: bytearray) -> bool:
    try:
        fields = _Fields.model_validate(json.loads(body))
    except (ValueError, RecursionError):  # it lacks a field, or vLLM will refuse it
        return False
    return fields.use_beam_search and "grammar" in fields.vllm_xargs
