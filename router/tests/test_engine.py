"""The engine against a shard that gives a prepared answer."""

import asyncio
from types import SimpleNamespace

import pytest

from text_generation_proto import generate_pb2 as pb
from text_generation_router.engine import Engine
from text_generation_router.errors import GenerationFailed
from text_generation_router.limits import TokenLimits
from text_generation_router.prefix_cache import PrefixCache
from text_generation_router.request import GenerateRequest
from text_generation_router.scheduler import Scheduler
from text_generation_router.telemetry.metrics import Metrics

TOKENIZER = SimpleNamespace(token_bytes=[b"</s>", b"a", b"b"], special_ids={0}, eos_ids={0})


class FailingShard:
    """Chooses some tokens in one step, and then fails."""

    up = True

    def __init__(self, tokens):
        self.link, self.lost = self, asyncio.Future()
        self._output = pb.Generation(id=0, tokens=[pb.Token(id=token) for token in tokens], error="failed")

    def give_up(self, reason):
        pass

    async def prepare(self, request):
        pass

    async def send(self, step):
        await asyncio.sleep(0)

    async def receive(self):
        return pb.StepResult(generations=[self._output])


async def text_after(tokens, **settings):
    scheduler = Scheduler(PrefixCache(8, 4, 0), 8)
    engine = Engine(
        FailingShard(tokens), scheduler, TOKENIZER, None, Metrics("model", TokenLimits(9, 10)), 1, 60
    )
    loop = asyncio.create_task(engine.run(new_scheduler=None, report_hang=None))
    request = GenerateRequest(prompt=[1], max_new_tokens=9, sampling=pb.Sampling(), **settings)
    try:
        async with engine.generate([request]) as group:
            await group.finished()
            return group.generations[0].text
    finally:
        loop.cancel()


def test_an_error_counts_only_if_the_request_gets_that_far():
    """Drafts and jumps go past a stop string or EOS, where a request without them would have ended."""
    assert asyncio.run(text_after([1, 2, 1], stop=("b",))) == "ab"
    assert asyncio.run(text_after([1, 0, 1])) == "a"
    for tokens in ([], [1, 2]):
        with pytest.raises(GenerationFailed, match="failed"):
            asyncio.run(text_after(tokens))
