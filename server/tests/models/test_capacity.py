"""How the free memory is shared out, with the sizes of real models."""

import random
import re

import pytest

from text_generation_proto.launch import StartupError
from text_generation_server.distributed.group import RankGroup
from text_generation_server.models.capacity import idle_counts, plan_capacity
from text_generation_server.models.decoder import BLOCK_TOKENS, PerPool
from text_generation_server.models.kv_cache import CacheLayout, HostCache

KB, MB, GB = 1 << 10, 1 << 20, 1 << 30
QWEN = PerPool(192 * KB, 0, 20 * MB)


def counts(sizes, window=0, free=8 * GB, tokens=None):
    return plan_capacity(sizes, window, 8, free, 0.5, tokens).counts


def test_a_plain_model_gets_its_share_or_the_tokens_that_were_asked_for():
    assert counts(PerPool(MB)) == (4096, 0, 0)
    assert counts(PerPool(MB), tokens=100_001) == (6251, 0, 0)


def test_states_take_at_most_half_and_the_flag_bounds_them():
    assert counts(QWEN) == ((4 * GB - 102 * 20 * MB) // QWEN.blocks, 0, 102)
    assert counts(QWEN, tokens=8192) == (512, 0, 64)
    assert counts(QWEN, tokens=320) == (20, 0, 16)
    assert counts(PerPool(slots=20 * MB)).slots == 204
    assert idle_counts(plan_capacity(QWEN, 0, 8, 8 * GB, 0.5, None), 1600 * MB).slots == 40


@pytest.mark.parametrize(("sizes", "window"), [(PerPool(MB, 5 * MB), 1024), (PerPool(0, 2 * MB), 4096)])
def test_a_long_sequence_fits_where_its_whole_context_in_every_layer_would_not(sizes, window):
    whole = 4 * GB // sum(sizes)
    assert counts(sizes, window).blocks >= 3 * whole
    assert counts(sizes, window, tokens=5 * whole * BLOCK_TOKENS).blocks == 5 * whole


def test_free_slots_give_their_memory_back_and_the_others_keep_their_states(tmp_path):
    cache = HostCache(CacheLayout(states={"layer": 100 * MB}), RankGroup(0, 1, tmp_path), 16)
    states = cache.layer("layer")
    states[:8, [0, -1]] = 1
    cache.discard_from(PerPool(slots=7), [1, 4])  # the first few are never given back
    assert states[:8, [0, -1]].sum(1).tolist() == [2, 2, 2, 2, 0, 2, 2, 0]


def test_any_plan_fits_its_memory_and_one_longest_sequence():
    rng, plans = random.Random(0), 0
    for _ in range(3000):
        sizes = PerPool(
            *(rng.choice([0, rng.randint(1, 3000) * KB]) for _ in range(2)), rng.choice([0, KB, 150 * MB])
        )
        window = rng.choice([1, 21, 512, 4096]) if sizes.window_blocks else 0
        free, tokens = int(2 ** rng.uniform(18, 36)), rng.choice([None, int(2 ** rng.uniform(0, 22))])
        try:
            plan = counts(sizes, window, free, tokens)
        except StartupError as error:
            if not (fitting := re.search(r"(\d+) tokens would fit", str(error))):
                assert free < 4 * sum(sizes)
                continue
            plan = counts(sizes, window, free, tokens := int(fitting[1]))
        plans += 1
        assert sum(count * size for count, size in zip(plan, sizes, strict=True)) <= (
            free if tokens else free / 2
        )
        assert plan.blocks >= 1 and bool(plan.slots) == bool(sizes.slots)
        assert not window or plan.blocks >= plan.window_blocks >= min(plan.blocks, window // BLOCK_TOKENS + 2)
    assert plans > 1000
