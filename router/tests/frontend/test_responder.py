import asyncio
from types import SimpleNamespace

from text_generation_router.engine.places import Places
from text_generation_router.frontend import responder
from text_generation_router.telemetry.request_stats import RequestStats


def test_a_silent_stream_gets_comments_but_none_before_it_opens_or_after_it_ends(monkeypatch):
    monkeypatch.setattr(responder, "_KEEP_ALIVE_SECONDS", 0.001)
    context = SimpleNamespace(
        engine=SimpleNamespace(places=Places(1, fail=None)),
        caller=lambda scope: b"",
        reporter=SimpleNamespace(begin=RequestStats.of, end=lambda stats: None),
    )
    sent = []

    async def send(message):
        sent.append(message.get("body"))

    async def handler(body, opened):
        await asyncio.sleep(0.02)
        await opened.open_events()
        while len(sent) < 3:
            await asyncio.sleep(0.001)
        await opened.send_events([1], last=True)
        await asyncio.sleep(0.02)

    async def run():
        received = asyncio.Queue()
        received.put_nowait({"type": "http.request"})
        scope = {"path": "/generate_stream", "headers": []}
        await asyncio.wait_for(responder.Responder(context, handler)(scope, received.get, send), 10)

    asyncio.run(run())
    start, *comments, last = sent
    assert (start, set(comments), last) == (None, {b":\n\n"}, b"data: 1\n\n")
