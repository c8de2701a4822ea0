"""The scheduler against a make-believe shard that remembers which token lies in which slot."""

import random

import pytest

from text_generation_router.blocks import BlockAllocator
from text_generation_router.scheduler import Scheduler, Sequence

BLOCK = 4


def make(blocks, step_tokens, max_running=None):
    allocator = BlockAllocator(blocks, BLOCK)
    return Scheduler(allocator, step_tokens, max_running), allocator


def step(scheduler, sequences):
    """Runs one step, and returns (id, start, length) for each slice."""
    slices = scheduler.schedule()
    for piece in slices:
        if piece.choose:
            sequences[piece.id].tokens.append(0)
    return [(piece.id, piece.start, len(piece.tokens)) for piece in slices]


def queued(scheduler, *lengths):
    sequences = [Sequence(i, [0] * length) for i, length in enumerate(lengths)]
    for sequence in sequences:
        scheduler.add(sequence)
    return sequences


def test_a_long_prompt_is_chunked_and_running_requests_keep_going():
    scheduler, _ = make(100, 8)
    sequences = queued(scheduler, 3, 16, 2)
    assert step(scheduler, sequences) == [(0, 0, 3), (1, 0, 5)]
    assert step(scheduler, sequences) == [(0, 3, 1), (1, 5, 7)]
    assert step(scheduler, sequences) == [(0, 4, 1), (1, 12, 4), (2, 0, 2)]


def test_the_batch_size_holds_until_a_request_leaves():
    scheduler, _ = make(100, 8, max_running=1)
    sequences = queued(scheduler, 1, 1)
    assert step(scheduler, sequences) == [(0, 0, 1)]
    assert step(scheduler, sequences) == [(0, 1, 1)]
    scheduler.remove(sequences[0])
    assert step(scheduler, sequences) == [(1, 0, 1)]


def test_the_newest_request_is_preempted_and_resumes_first():
    scheduler, _ = make(3, 100)
    sequences = queued(scheduler, 4, 4, 4)
    assert step(scheduler, sequences) == [(0, 0, 4), (1, 0, 4)]
    assert step(scheduler, sequences) == [(0, 4, 1)]
    assert scheduler.preemptions == 1
    scheduler.remove(sequences[0])
    assert step(scheduler, sequences) == [(1, 0, 5)]


@pytest.mark.parametrize("seed", range(60))
def test_random_traffic_sees_its_own_tokens_finishes_and_frees_every_block(seed):
    rng = random.Random(seed)
    blocks, budget = rng.randint(3, 30), rng.randint(1, 24)
    scheduler, allocator = make(blocks, budget, rng.choice([None, 3]))
    arrivals, live, slots, tables = list(range(40)), {}, {}, {}

    for _ in range(20_000):
        if arrivals and rng.random() < 0.4:
            total = rng.randint(2, blocks * BLOCK)
            prompt = [rng.random() for _ in range(rng.randint(1, total - 1))]
            sequence = Sequence(arrivals.pop(), prompt)
            live[sequence.id] = sequence, total
            scheduler.add(sequence)
        if live and rng.random() < 0.02:
            scheduler.remove(live.pop(rng.choice(list(live)))[0])

        slices = scheduler.schedule()
        assert bool(slices) == bool(live)
        assert sum(len(piece.tokens) for piece in slices) <= budget
        for piece in slices:
            table = tables.setdefault(piece.id, [])
            table[piece.kept_blocks :] = piece.new_blocks
            assert piece.tokens
            assert max(table) < scheduler.unused_from() <= blocks
            for position, token in enumerate(piece.tokens, piece.start):
                slots[table[position // BLOCK], position % BLOCK] = token
        for piece in slices:
            sequence, total = live[piece.id]
            end = piece.start + len(piece.tokens)
            assert [slots[tables[piece.id][i // BLOCK], i % BLOCK] for i in range(end)] == sequence.tokens[
                :end
            ]
            assert piece.choose == (end == len(sequence.tokens))
            if piece.choose:
                sequence.tokens.append(rng.random())
                if len(sequence.tokens) == total:
                    scheduler.remove(live.pop(piece.id)[0])
        if not arrivals and not live:
            break

    assert not arrivals and not live
    assert allocator.free == blocks
    assert scheduler.unused_from() == 0


def test_prompts_are_scored_in_bounded_steps_with_no_token_missed():
    scheduler, _ = make(1000, 512)
    sequences = [Sequence(i, list(range(n)), score_until=n) for i, n in enumerate([1, 300, 129, 100, 2])]
    scored = {sequence.id: [] for sequence in sequences}
    for sequence in sequences:
        scheduler.add(sequence)
    while slices := scheduler.schedule():
        assert sum(len(piece.scored) for piece in slices) <= 128
        for piece in slices:
            assert piece.scored == [token + 1 for token in piece.tokens[: len(piece.scored)]]
            scored[piece.id] += piece.scored
            if piece.choose:
                scheduler.remove(sequences[piece.id])
    assert list(scored.values()) == [sequence.tokens[1:] for sequence in sequences]
