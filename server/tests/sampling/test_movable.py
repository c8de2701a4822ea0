"""Guides that move to another process, against guides that stay."""

import gc
import json
import random
import signal
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from grammar_helpers import BYTES, EOS
from replies import FORMATS, guide_for, request_for, tool
from schema_helpers import record
from worker_helpers import eventually, is_running, long_grammar, workers_below

from text_generation_proto.formats.turns import THINKING_FORMATS
from text_generation_proto.generate_pb2 import PrepareRequest
from text_generation_server.grammar import GrammarError, Vocabulary
from text_generation_server.grammar._compiler_pool import compiled
from text_generation_server.grammar._compiler_pool.worker_process import Usage
from text_generation_server.grammar._engines import llguidance
from text_generation_server.grammar.internal import CompilerFailed, CompilerPool, PoolLimits, tokens_in
from text_generation_server.sampling.guides import hosts, movable
from text_generation_server.sampling.guides.movable import Guides

# Its `encode` splits text into bytes, where a process without it would take the longest tokens.
WORDS = Vocabulary(
    BYTES.token_bytes,
    eos_token_ids=EOS,
    special_token_ids=BYTES.special_token_ids,
    encode=lambda text: list(text.encode()),
)
LIMITS = PoolLimits(seconds=600, memory=2**31, workers=2, cache_bytes=2**29, refusal_seconds=600)
TAGS = record(
    aab={"type": "integer"},
    tags={"type": "array", "items": {"enum": ["a", "ab", 1, 12]}, "uniqueItems": True, "minItems": 2},
    more={"type": "object", "additionalProperties": {"type": "boolean"}},
)
TOOLS = [tool("tags", TAGS), tool("now", record())]
_groups = count(1)


def answer(kind, value, **wanted):
    return request_for(grammar={"type": kind, "value": value, "on_length": "close"}, **wanted)


REQUESTS = [
    answer("json", TAGS),
    answer("json", TAGS, thinking=THINKING_FORMATS[0], opened=True),
    answer("regex", "(aab|ba){3,9}"),
    answer("ebnf", 'root ::= "(" root* ")" | "a b"'),
    request_for(FORMATS["hermes"], tools=TOOLS, must_call=True),
    answer("json", TAGS, form=FORMATS["hermes"], tools=TOOLS, thinking=THINKING_FORMATS[0]),
]


@pytest.fixture(scope="module")
def guides():
    with closing(Guides(CompilerPool(WORDS, LIMITS))) as guides:
        yield guides


@pytest.fixture
def patient(monkeypatch):
    """Only the engine's limits make a guide move, and not the clock."""
    monkeypatch.setattr(movable, "_SAVED", 1000)


def build(guides, request, budget=100, group=None, scope=b"", gone=None):
    asked = PrepareRequest(
        structure=request.structure, max_new_tokens=budget, group=group or next(_groups), cache_scope=scope
    )
    return guides.build(asked, gone or Future())


def moved(guides, request, **options):
    (guide := build(guides, request, **options)).move()
    return guide


def process_of(guide):
    pid = guide._record._host._process._process.pid
    return next(each for each in workers_below(program="host_main") if each.pid == pid)


def mask(guide):
    if not guide.fill(row := np.zeros(WORDS._tokens.words, np.int32)):
        row[:] = WORDS._tokens.mask_of(range(WORDS.size))
    return row


def trace(guide, seed, budget, between=lambda guide: None):
    """All that a guide says along a random text, when it is asked as the chooser asks."""
    rng, said = random.Random(seed), []

    def note(value):
        said.append(value)
        between(guide)
        return value

    for _ in range(budget):
        certain, _ = note(guide.forced())
        row = mask(guide)
        if note(guide.heeds()):
            guide.heed_ranking(rng.choices(b"a\n.{<", k=guide.ranks), row)
        options = [token for token in note(tokens_in(row).tolist()) if token < WORDS.size]
        note(guide.count_allowed([*certain, *rng.choices(options, k=2)]))
        liked = [token for token in options if token > EOS + 2 or chr(token) in '"]}<,\n']
        token = certain[0] if certain else rng.choice(liked if liked and rng.random() < 0.6 else options)
        if not note(guide.fits(token)) and (way_out := note(guide.way_out())) is not None:
            token = way_out
        note((token, guide.demands(token), guide.allows(token)))
        before, guide = guide, guide.advance(token)
        note((guide is before, before.overruled, guide.overruled, guide.steers, guide.bound, guide.ranks))
        note((guide.is_complete(), guide.effort()))
        if token == EOS:
            break
    return said


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
@pytest.mark.parametrize("asked", REQUESTS, ids=range(len(REQUESTS)))
def test_a_guide_says_the_same_wherever_it_moves(guides, patient, asked, seed):
    budget = 300 if seed % 3 == 2 else 64
    wanted = trace(guide_for(asked, WORDS, budget), seed, budget)
    assert trace(stays := build(guides, asked, budget), seed, budget) == wanted
    assert stays._record._host is None
    for moves_at in random.Random(seed).sample(range(len(wanted) - 9), 3 if seed else 1):
        guide, calls = build(guides, asked, budget), count()

        def between(guide):
            if next(calls) == moves_at:  # noqa: B023
                guide._allowance.revoke()

        assert trace(guide, seed, budget, between) == wanted
        assert guide._record._host


@pytest.mark.slow
@pytest.mark.parametrize("asked", REQUESTS[::4], ids=["answer", "calls"])
def test_a_call_that_is_cut_short_anywhere_spoils_nothing(guides, patient, monkeypatch, asked):
    wanted = trace(guide_for(asked, WORDS, 60), 0, 60)
    monkeypatch.setattr("text_generation_server.grammar._allowance._SHORT", -1)
    for checks in random.Random(0).sample(range(1500), 4):
        monkeypatch.setattr("text_generation_server.grammar._allowance.thread_time", count().__next__)
        monkeypatch.setattr(movable, "_SAVED", checks)
        assert trace(guide := build(guides, asked, 60), 0, 60) == wanted
        assert guide._record._host


def test_the_lower_limits_of_rank_0_never_show(guides, patient, monkeypatch):
    """The lexer's fuel runs out while it lists forced text, which llguidance doesn't report."""
    monkeypatch.setattr(llguidance, "_PACED_LIMITS", llguidance._PACED_LIMITS._replace(fuel=1000))
    asked = request_for(grammar={"type": "regex", "value": "a{3000}"})
    wanted = trace(guide_for(asked, WORDS, 4), 0, 4)
    both = [build(guides, asked, 4) for _ in range(2)]  # which share a lexer
    assert not any(guide._record._host for guide in both)
    assert [trace(guide, 0, 4) for guide in both] == [wanted, wanted]
    assert all(guide._record._host for guide in both)


def test_an_ambiguous_grammar_takes_its_requests_other_choices_along(guides, monkeypatch):
    monkeypatch.setattr(movable, "_SAVED", 0.03)
    asked = request_for(grammar={"type": "ebnf", "value": 'root ::= root root | "a" | "(" root ")"'})
    slow, sibling, stranger = (build(guides, asked, 5000, group) for group in (2**40, 2**40, None))
    for _ in range(5000):
        if slow.advance(ord("a"))._record._host:
            break
    assert mask(sibling).tolist() == mask(stranger).tolist()
    assert process_of(sibling) == process_of(slow) and stranger._record._host is None
    assert not slow.fork().fill(mask(slow)) and stranger.fork().fill(mask(slow))


def test_rank_0_never_loads_a_heavy_grammar(guides, monkeypatch):
    monkeypatch.setattr(compiled, "_contents", None)
    guide = build(guides, answer("choice", [f"{n:03}" + "0" * 999 for n in range(150)]), 2000)
    assert guide.steers and tokens_in(mask(guide)).tolist() == [*b"01", WORDS.token_bytes.index(b"12")]
    assert not [part.path for part in process_of(guide).memory_maps() if "torch" in part.path]
    assert process_of(guide).nice() >= 10


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_host_is_replaced(guides, monkeypatch, number):
    monkeypatch.setattr(PoolLimits, "stopped_seconds", 0.1)
    calls, lost = count(), []

    def between(guide):
        if next(calls) in (20, 90):
            lost.append(process_of(guide))
            lost[-1].send_signal(number)

    wanted = trace(guide_for(REQUESTS[0], WORDS, 100), 0, 100)
    assert trace(moved(guides, REQUESTS[0]), 0, 100, between) == wanted
    assert len(set(lost)) == 2 and not any(map(is_running, lost))


@pytest.mark.slow
def test_a_guide_that_keeps_losing_its_host_fails_alone(guides, monkeypatch):
    doomed, other = moved(guides, REQUESTS[0]), moved(guides, REQUESTS[0])
    assert process_of(doomed) == process_of(other)
    with monkeypatch.context() as patch, pytest.raises(CompilerFailed, match="kept ending"):
        patch.setattr(hosts.Host, "_answer", lambda host, *_: host._process.kill() and b"")
        doomed.forced()
    assert other.forced() == guide_for(REQUESTS[0], WORDS, 100).forced()


@pytest.mark.slow
def test_hosts_are_bounded_and_go_when_they_are_idle(monkeypatch):
    with closing(Guides(CompilerPool(WORDS, LIMITS))) as guides:
        running = [moved(guides, REQUESTS[2], scope=bytes([scope])) for scope in range(3)]
        first, second, third = map(process_of, running)
        assert first != second and third in (first, second)
        monkeypatch.setattr(hosts, "IDLE_SECONDS", 0)
        del running[1]
        eventually(lambda: not is_running(second))
        assert is_running(first)
        running.clear()
        gc.collect()
        (host,) = guides._hosts._hosts
        eventually(lambda: time.monotonic() - host._busy_at > 0.5)
        assert process_of(moved(guides, REQUESTS[0])) == first  # the last one stays
    assert not is_running(first)


@pytest.mark.slow
def test_a_host_stops_in_the_middle_of_a_call_that_nobody_wants(guides):
    guide = moved(guides, REQUESTS[3], scope=b"left")
    process = process_of(guide)
    process.suspend()
    with ThreadPoolExecutor() as threads:
        call = threads.submit(guide.forced)
        eventually(lambda: guide._record._host._call)
        guide.abandon()
        with pytest.raises(GrammarError, match="has ended"):
            call.result(30)
    assert not is_running(process)


@pytest.mark.slow
def test_a_host_has_the_memory_cap_of_a_compile():
    with closing(Guides(pool := CompilerPool(WORDS, LIMITS))) as guides:
        asked = request_for(grammar=long_grammar("fat") | {"on_length": "close"})
        pool.compile(asked.structure.grammar, Future())
        pool.limits = replace(LIMITS, memory=2**20)
        with pytest.raises(GrammarError, match="--grammar-compile-memory"):
            guide = build(guides, asked)
            eventually(lambda: guide.way_out() is None)


@pytest.mark.slow
def test_a_long_call_is_sent_away_from_other_grammars(monkeypatch):
    monkeypatch.setattr(hosts, "_SHARED_CALL_SECONDS", 0.05)
    asked = request_for(grammar={"type": "ebnf", "value": 'root ::= root root | [a-z] | "(" root ")"'})
    with closing(Guides(CompilerPool(WORDS, replace(LIMITS, workers=1)))) as guides:
        slow, other = moved(guides, asked, budget=5000), moved(guides, REQUESTS[2])
        assert process_of(slow) == process_of(other)
        assert slow.count_allowed([ord("a")] * 250) == 250
        assert mask(other).tolist() == mask(guide_for(REQUESTS[2], WORDS, 100)).tolist()
        assert process_of(slow) != process_of(other) == process_of(moved(guides, REQUESTS[0]))


@pytest.mark.parametrize(
    ("added", "culprit", "error"),
    [({1: 95, 2: 20}, 1, GrammarError), ({1: 30, 2: 40, 3: 35}, 2, CompilerFailed)],
)
def test_memory_is_laid_to_the_guide_that_took_most(added, culprit, error):
    host = hosts.Host(SimpleNamespace(limits=replace(LIMITS, memory=100)))
    host.guides, usage = {number: {str(number)} for number in added}, Usage(0, 0, False)
    host._process = SimpleNamespace(resident_at_start=0, usage=lambda: usage, kill=lambda: None)
    for host._caller, size in added.items():
        usage = usage._replace(resident=usage.resident + size)
        host.watch(last=False)
    for number in added:
        with pytest.raises(hosts.HostLost) as lost:
            host.ask("replay", number, grammars={})
        assert type(lost.value.blame) is (error if number == culprit else type(None))


def test_a_shard_that_stops_blames_no_grammar():
    (closed := hosts.Hosts(None)).close()
    with pytest.raises(CompilerFailed, match="stopping"):
        closed.place(0, set(), suspect=False)


def test_a_long_collection_takes_the_parsers_from_the_cache(guides, monkeypatch):
    kept = guides._compilers.compile(json.dumps({"type": "json", "value": TAGS}), Future())
    monkeypatch.setattr(compiled, "_LONGEST_COLLECTION", 1000)
    grammar = kept.paced()
    gc.collect()
    assert kept.paced() is grammar
    monkeypatch.setattr(compiled, "_LONGEST_COLLECTION", 0)
    gc.collect()
    assert kept.paced() is not grammar
