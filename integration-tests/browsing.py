"""Headless Chromium, and a proxy that puts a running server behind a path prefix and an API key."""

import os
import socket
import threading
from contextlib import contextmanager

import httpx
import pytest
import uvicorn
from get_browser import HOW_TO_GET, launch
from playwright.sync_api import sync_playwright
from starlette.requests import Request
from starlette.responses import Response

from text_generation_proto.browser_guard import BrowserGuard
from text_generation_proto.flags import AccessFlags
from text_generation_router.http.access import with_access_control
from text_generation_router.playground.page import PATHS


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        if (browser := launch(playwright)) is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no browser starts; {HOW_TO_GET}")
        yield browser


@contextmanager
def behind_proxy(url, prefix, key):
    """Yields the new URL. The router's own code checks the key, which spares the start of a second model."""

    async def relay(scope, receive, send):
        body = await Request(scope, receive).body()
        async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False, verify=False) as client:
            answer = await client.request(scope["method"], scope["path"], content=body)
        headers = {name: value for name, value in answer.headers.items() if name != "transfer-encoding"}
        await Response(answer.content, answer.status_code, headers)(scope, receive, send)

    guarded = with_access_control(
        relay, AccessFlags(api_key=key), BrowserGuard(frozenset(), frozenset()), PATHS
    )

    async def app(scope, receive, send):
        inner = guarded if scope["path"].startswith(f"{prefix}/") else Response(status_code=404)
        await inner(scope | {"path": scope["path"].removeprefix(prefix)}, receive, send)

    proxy = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", loop="asyncio", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=proxy.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}{prefix}"
        finally:
            proxy.should_exit = True
            thread.join()
