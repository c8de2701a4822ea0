"""Requests of every kind for one batch, and ways to disturb the server under them."""

import random
import re
import time

import psutil

SCHEMA = {
    "type": "object",
    "properties": {
        "full name": {"type": "string", "maxLength": 30},
        "scores": {"type": "array", "items": {"type": "integer"}, "minItems": 20},
        "remarks": {"type": "string"},
    },
    "required": ["full name", "scores", "remarks"],
    "additionalProperties": False,
}
KINDS = [
    {"ignore_eos": True},
    {"ignore_eos": True, "temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.2, "top_n_tokens": 2},
    {"ignore_eos": True, "do_sample": True, "watermark": True, "frequency_penalty": 0.5},
    {"do_sample": True, "grammar": {"type": "json", "value": SCHEMA}, "on_length": "close"},
    {"grammar": {"type": "json", "value": SCHEMA}},
    {
        "do_sample": True,
        "grammar": {"type": "regex", "value": r"([a-zé]{2,6}, and then ){25,}end"},
        "on_length": "close",
    },
    {"do_sample": True, "grammar": {"type": "ebnf", "value": 'root ::= x{30}\nx ::= "(" x ")" | [0-9] ";"'}},
    {"ignore_eos": True, "do_sample": True, "warpers": [{"name": "dry"}]},
]
# These fall behind the steps. They need a server with the `FLAGS` of benchmarks/slow_warpers.py.
SLOW_KINDS = [
    {"warpers": [{"name": "slow", "params": {"seconds": 0.05}}]},
    {"warpers": [{"name": "slow_batch", "params": {"seconds": 0.05}}], "watermark": True},
    {"warpers": [{"name": "slow", "params": {"seconds": 0.3, "where": "close"}}, {"name": "dry"}]},
    {"grammar": {"type": "ebnf", "value": 's ::= s s | s s s | [a-z ] | "(" s ")"'}, "on_length": "close"},
]


def slow_requests(tokens):
    sampled = {"inputs": "a quiet river", "do_sample": True, "ignore_eos": True, "details": True}
    return [sampled | {"seed": seed, "max_new_tokens": tokens} | kind for seed, kind in enumerate(SLOW_KINDS)]


def mixed_requests(count, tokens):
    rng = random.Random(0)
    words = ["harbour", "light", "seven", "window", "under", "quiet", "river", "stone"]
    return [
        {"inputs": " ".join(rng.choices(words, k=rng.randint(2, 40))), "seed": number, "details": True}
        | {"max_new_tokens": tokens}
        | KINDS[number % len(KINDS)]
        for number in range(count)
    ]


def shards_of(server):
    """In the order of their ranks."""
    children = sorted(psutil.Process(server.process.pid).children(), key=lambda child: child.pid)
    return [child for child in children if "text_generation_server" in child.cmdline()]


def metric(server, name):
    return float(re.search(rf"^{name}\S* (\S+)$", server.http.get("/metrics").text, re.M)[1])


def wait_for_health(server, status, seconds=120):
    """Returns how long it took."""
    start = time.monotonic()
    while server.http.get("/health").status_code != status:
        assert time.monotonic() < start + seconds, server.log
        time.sleep(0.02)
    return time.monotonic() - start
