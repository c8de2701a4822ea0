"""A long run of mixed requests, a fifth of them troublesome, leaves nothing behind."""

import asyncio
import json
import os
import random
import re
import time
from collections import Counter

import aiohttp
import psutil
import pytest
from traffic import metric, mixed_requests, slow_requests
from wire import request
from worker_helpers import eventually

REQUESTS = int(os.environ.get("STRESS_REQUESTS", 5000))
CLIENTS, ROUNDS, WARM_ROUNDS = 32, 10, 3
MALFORMED = [
    b'{"inputs": "a", ',
    b'{"inputs": 7}',
    b'{"inputs": "a", "parameters": {"top_p": NaN}}',
    b'{"inputs": "a", "parameters": {"warpers": [{"name": "none%d"}]}}',
    b'{"inputs": "a", "parameters": {"grammar": {"type": "regex", "value": "(%d"}}}',
    b'{"inputs": "a", "parameters": {"grammar": {"type": "json", "value": {"$ref": "#/%d"}}}}',
    b"[" * 5000,
]


def new_schema(number):
    key = f"k{number}"
    return {"type": "object", "properties": {key: {"enum": [number, "none"]}}, "required": [key]}


async def usual(session, chosen, number, rng):
    parameters = dict(chosen, seed=number)
    text = f"{parameters.pop('inputs')} {number}"
    route = rng.choice(["/generate", "/generate_stream", "/v1/chat/completions", "/v1/completions"])
    body = {"inputs": text, "parameters": parameters}
    if route.startswith("/v1"):
        del parameters["details"]
        parameters["model"] = parameters.pop("adapter_id", None)
        top_n = parameters.pop("top_n_tokens", None)
        if "chat" in route:
            messages = [{"role": "user", "content": text}]
            body = parameters | {"messages": messages, "logprobs": bool(top_n), "top_logprobs": top_n}
        else:
            body = parameters | {"prompt": text, "logprobs": top_n}
        body["stream"] = rng.random() < 0.5
    async with session.post(route, json=body) as response:
        content = await response.text()
        assert response.status == 200 and '"error":' not in content, content


async def malformed(session, number, rng):
    async with session.post(
        "/generate", data=rng.choice(MALFORMED).replace(b"%d", b"%d" % number)
    ) as response:
        assert response.status in (400, 422), await response.text()


async def never_seen(session, number, rng):
    parameters = {
        "grammar": {"type": "json", "value": new_schema(number)},
        "max_new_tokens": 40,
        "on_length": "close",
    }
    async with session.post("/generate", json={"inputs": "a", "parameters": parameters}) as response:
        assert response.status == 200, await response.text()
        assert json.loads((await response.json())["generated_text"])[f"k{number}"] in (number, "none")


async def abandoned(port, number, rng):
    """In the middle of its body, or while it compiles, waits or runs."""
    grammar = rng.choice([None, {"type": "regex", "value": f"{number}[a-z]{{3000}}"}])
    sent = request(rng.choice(["/generate", "/generate_stream"]), ignore_eos=True, grammar=grammar)
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(sent[:-5] if rng.random() < 0.2 else sent)
    await asyncio.sleep(rng.choice([0, 0.005, 0.05, 0.3]))
    writer.close()


async def slow(session, alone, rng):
    chosen, expected = rng.choice(alone)
    parameters = dict(chosen)
    body = {"inputs": parameters.pop("inputs"), "parameters": parameters}
    async with session.post("/generate", json=body) as response:
        assert await response.json() == expected, chosen


async def run_round(server, numbers, alone, done):
    requests = server.spread(mixed_requests(256, 8))

    async def client(session):
        for number in numbers:
            rng = random.Random(number)
            if number % 5:
                work = usual(session, rng.choice(requests), number, rng)
            elif number % 50:
                kind = rng.choice([malformed, never_seen, abandoned])
                work = kind(server.http.base_url.port if kind is abandoned else session, number, rng)
            else:
                work = slow(session, alone, rng)
            await work
            done[work.__name__] += 1

    async with aiohttp.ClientSession(server.url) as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))


@pytest.mark.parametrize("traits", ["plain", "quantized-hybrid-adapters"])
def test_no_request_fails_and_nothing_leaks(deploy, probing, traits):
    # The caches are small enough to fill during the warm-up.
    flags = ["--max-batch-total-tokens", 4096, "--grammar-cache-size", 16 << 20, "--grammar-workers", 1]
    done, sizes, start = Counter(), [], time.monotonic()
    with deploy(traits, *flags) as server, probing(server) as probes:
        alone = [(each, server.generate(**each)) for each in server.spread(slow_requests(6))]
        for first in range(ROUNDS):
            numbers = range(first * REQUESTS // ROUNDS, (first + 1) * REQUESTS // ROUNDS)
            asyncio.run(run_round(server, iter(numbers), alone, done))
            processes = psutil.Process(server.process.pid).children(recursive=True)
            sizes.append(sum(process.memory_info().rss for process in processes) / 2**20)
        eventually(lambda: metric(server, "vllm:kv_cache_usage_perc") == 0)
        assert metric(server, "tgi_request_missed_steps") > 0
        assert "Traceback" not in server.log
        assert "Restarting" not in server.log
        assert not re.search("status=5|error=generation", server.log)  # nor for those whose clients left
    print(f"\n{traits}: {done.total()} requests in {time.monotonic() - start:.0f} s: {dict(done)}.")
    print(f"No 5xx, and every KV block is free. /health answered within {max(probes):.2f} s.")
    print("Resident MiB after each tenth:", *(f"{size:.0f}" for size in sizes))
    assert done.total() == REQUESTS
    assert sizes[-1] < 1.05 * sizes[WARM_ROUNDS - 1]
