"""Ten times --max-concurrent-requests arrive at once."""

import asyncio
import json
import time
from collections import Counter
from statistics import median

import uvloop
from serving import Server
from wire import request

TOKENS = 8


def test_each_request_is_served_or_promptly_refused(tiny_model, probing):
    sent = request(max_new_tokens=TOKENS, ignore_eos=True, details=True)

    async def ask(port):
        start = time.monotonic()
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(sent)
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines)
        body = json.loads(await reader.readexactly(int(headers["content-length"])))
        writer.close()
        return int(first.split()[1]), headers, body, time.monotonic() - start

    async def crowd(port, count):
        return await asyncio.wait_for(asyncio.gather(*(ask(port) for _ in range(count))), 300)

    with Server(tiny_model) as server:
        places = server.http.get("/info").json()["max_concurrent_requests"]
        with probing(server) as probes:
            answers = uvloop.run(crowd(server.http.base_url.port, 10 * places))
        assert server.generate("a", max_new_tokens=1)
        assert "Traceback" not in server.log

    statuses, waits = Counter(status for status, *_ in answers), []
    for status, headers, body, seconds in answers:
        if status == 200:
            assert body["details"]["generated_tokens"] == TOKENS
        else:
            assert (status, headers["retry-after"], body["error_type"]) == (429, "1", "overloaded")
            waits.append(seconds)
    print(f"\n{len(answers)} requests at once: {statuses[200]} served, {statuses[429]} refused with a 429.")
    print(f"A 429 took {median(waits):.2f} s at the median and {max(waits):.2f} s at most.")
    print(f"/health answered all {len(probes)} probes, within {max(probes):.2f} s.")
    assert statuses[200] >= places
    assert max(waits) < 10
    assert max(probes) < 5
