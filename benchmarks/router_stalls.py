"""How long the heaviest requests hold up the router's event loop, beside a plain stream.

The router runs in this process, against a shard that only sleeps. A stall is the processor time that the
process used between two turns of the loop, so other programs hardly change it.
"""

import argparse
import asyncio
import gc
import json
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import DEFAULT, patch

import uvloop
from huggingface_hub import hf_hub_download
from starlette.types import ASGIApp, Message
from tokenizers import Tokenizer

from text_generation_proto import generate_pb2 as pb
from text_generation_proto.launch import RouterSettings
from text_generation_router import serve
from text_generation_router.app import create_app

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEP_SECONDS = 0.01
CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
Case = tuple[str, dict[str, Any]]


def chat(**fields: Any) -> Case:
    return CHAT, {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4, "truncate": 999} | fields


def said(content: Any, times: int = 1) -> Case:
    return chat(messages=[{"role": "user", "content": content}] * times)


def under(kind: str, value: Any, **fields: Any) -> Case:
    return chat(grammar={"type": kind, "value": value}, **fields)


def properties(count: int) -> dict[str, Any]:
    return {"type": "object", "properties": {f"key{i}": {"type": "integer"} for i in range(count)}}


def generate(**parameters: Any) -> Case:
    return "/generate", {"inputs": "a " * 500, "parameters": {"max_new_tokens": 4} | parameters}


TOOLS = [{"name": f"f{i}", "input_schema": properties(100)} for i in range(1024)]
STOPS = ["a" * 1023 + "b", *(f"a{i}".ljust(1024, "b") for i in range(63))]
FEW = {"max_output_tokens": 4}
ECHO = {"echo": True, "logprobs": 64, "max_tokens": 1}
TOP = {"logprobs": True, "top_logprobs": 64}
CASES: dict[str, Callable[[], Case]] = {
    "small": chat,
    "agent-1MB": lambda: chat(messages=said("def f(): {}\n" * 180, 400)[1]["messages"], tools=TOOLS[:8]),
    "properties": lambda: under("json", properties(50_000)),
    "schema-as-text": lambda: under("json", json.dumps(properties(50_000))),
    "enum": lambda: under("json", {"enum": [f"value {i:030}" for i in range(100_000)]}),
    "choices-n128": lambda: under("choice", [f"{i:076}" for i in range(100_000)], n=128),
    "ebnf-n128": lambda: under("ebnf", "a" * 2**20, n=128),
    "tools": lambda: chat(tools=TOOLS),
    "anthropic-tools": lambda: ("/v1/messages", chat(tools=TOOLS)[1]),
    "messages": lambda: said("word " * 50, 16_384),
    "too-many-messages": lambda: said("a", 170_000),
    "parts": lambda: said([{"type": "text", "text": "a"}] * 170_000),
    "64KiB": lambda: said("", 1900),
    "arrays": lambda: chat(unknown=[[]] * 260_000),
    "keys": lambda: chat(**{f"k{i}": "" for i in range(520_000)}),
    "ascii-32MiB": lambda: said("a line\n" * 4_100_000),
    "emoji-32MiB": lambda: said("слово🦔" * 790_000),
    "responses": lambda: (RESPONSES, {"input": said("a" * 99, 16_000)[1]["messages"], "truncate": 9} | FEW),
    "prompts": lambda: (TEXT, {"prompt": ["word " * 399] * 1000, "max_tokens": 1}),
    "token-ids": lambda: (TEXT, {"prompt": [[500] * 8000] * 64, "max_tokens": 1}),
    "vertex": lambda: ("/vertex", {"instances": [chat()[1]] * 1000}),
    "tokenize": lambda: ("/tokenize", {"inputs": "1" * 2**18}),
    "detokenize": lambda: ("/detokenize", {"tokens": [500] * 520_000}),
    "bias-n128": lambda: chat(logit_bias=dict.fromkeys(map(str, range(8192)), 1), n=128),
    "stops": lambda: chat(stop=STOPS, max_tokens=1100, n=2, stream=True, logprobs=True),
    "logprobs-n128": lambda: chat(n=128, max_tokens=30, **TOP),
    "logprobs-n128-stream": lambda: chat(n=128, max_tokens=10, stream=True, **TOP),
    "responses-logprobs": lambda: (RESPONSES, {"input": "a", "max_output_tokens": 500, "top_logprobs": 20}),
    "details": lambda: generate(best_of=32, do_sample=True, decoder_input_details=True, top_n_tokens=64),
    "echo": lambda: (TEXT, {"prompt": [500] * 2000} | ECHO),
    "echo-stream": lambda: (TEXT, {"prompt": [500] * 2000, "stream": True} | ECHO),
}


class SleepingShard:
    """It always chooses "a"."""

    up = True

    def __init__(self, *_: object) -> None:
        self.channels, self.lost = self, asyncio.Future[None]()
        self._tokens: dict[int, pb.Token] = {}

    async def connect(self) -> pb.InfoResponse:
        tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        with open(hf_hub_download(MODEL, "tokenizer_config.json")) as file:
            template = json.load(file)["chat_template"]
        (self._a,) = tokenizer.encode("a").ids
        described = pb.Tokenizer(
            json=tokenizer.to_str(),
            token_bytes=[tokenizer.decode([i], False).encode() for i in range(tokenizer.get_vocab_size())],
            special_ids=tokenizer.get_added_tokens_decoder(),
            eos_ids=[2],
            chat_templates={"default": template},
        )
        return pb.InfoResponse(block_tokens=16, blocks=2**14, max_positions=8192, tokenizer=described)

    def give_up(self, reason: str) -> None:
        pass

    async def prepare(self, request: pb.PrepareRequest) -> None:
        request.SerializeToString()
        top = range(300, 300 + request.sampling.top_n_tokens)
        self._tokens[request.id] = pb.Token(id=self._a, top_ids=top, top_logprobs=[-i / 7 for i in top])
        await asyncio.sleep(0.001)

    async def send(self, step: pb.Step) -> None:
        self._step = step

    async def receive(self) -> pb.StepResult:
        await asyncio.sleep(STEP_SECONDS)
        result = pb.StepResult()
        for each in self._step.slices:
            token = self._tokens[each.id]
            scored = {"scored": [token] * len(each.scored), "prompt_position": each.start + 1}
            result.generations.add(id=each.id, tokens=[token] * each.choose, **scored)
        return result


async def post(app: ASGIApp, route: str, body: bytes) -> int:
    status, starts = 0, iter(range(0, len(body), 2**17))

    async def receive() -> Message:
        await asyncio.sleep(0)
        if (at := next(starts, None)) is None:
            return await asyncio.Future()
        return {"type": "http.request", "body": body[at : at + 2**17], "more_body": at + 2**17 < len(body)}

    async def send(message: Message) -> None:
        nonlocal status
        status = message.get("status", status)

    scope = {"type": "http", "method": "POST", "path": route, "headers": [], "query_string": b"", "peer": ""}
    await app(scope, receive, send)
    return status


async def measure(names: list[str]) -> None:
    unused: Any = None
    blanks = dict.fromkeys(("private_folder", "log_level", "json_logs", "listener", "model_sha"), unused)
    settings = RouterSettings(model_id=MODEL, max_batch_prefill_tokens=4096, compute_type=None, **blanks)
    with patch.multiple(serve, ShardClient=SleepingShard, follow_shards=DEFAULT):
        context = await serve._connect(settings, None)
    app = create_app(context)
    engine = asyncio.create_task(context.engine.run(unused, unused))
    gc.freeze()
    print("| Request | Status | Longest stall, ms | Seconds | Share of a core |\n|---|---|---|---|---|")
    for name in names:
        route, fields = CASES[name]()
        body, fields = json.dumps(fields).encode(), {}
        gc.collect()
        plain = asyncio.create_task(post(app, "/generate_stream", b'{"inputs": "a"}'))
        await asyncio.sleep(0.05)
        began, first = time.monotonic(), time.process_time()
        heavy, last, longest = asyncio.create_task(post(app, route, body)), first, 0.0
        while not heavy.done():
            await asyncio.sleep(0.002)
            longest, last = max(longest, (now := time.process_time()) - last), now
        seconds = time.monotonic() - began
        figures = f"{1000 * longest:.0f} | {seconds:.1f} | {(last - first) / seconds:.0%}"
        print(f"| {name} | {heavy.result()} | {figures} |", flush=True)
        plain.cancel()
    engine.cancel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all: {', '.join(CASES)}")
    uvloop.run(measure(parser.parse_args().cases or list(CASES)))
