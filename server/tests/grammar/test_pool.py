"""Compiling in other processes."""

import json
import signal
import sys
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest
from grammar_helpers import BYTES, allowed, build
from grammar_helpers import accepts as loaded_accepts
from worker_helpers import (
    eventually,
    freeze_when_busy,
    is_running,
    long_grammar,
    signal_each_worker,
    workers_below,
)

from text_generation_server.grammar import GrammarError
from text_generation_server.grammar._compiler_pool.compiled import load_grammar
from text_generation_server.grammar._compiler_pool.pickling import pack, unpack
from text_generation_server.grammar._compiler_pool.pool import CompilerPool, PoolLimits
from text_generation_server.grammar._compiler_pool.worker_process import WorkerProcess
from text_generation_server.grammar._compiler_pool.workers import Workers
from text_generation_server.grammar._errors import CompilerFailed
from text_generation_server.grammar._ir.expr import (
    EMPTY,
    NOTHING,
    Alt,
    Chars,
    Intersection,
    Ref,
    Repeat,
    Seq,
    Text,
)
from text_generation_server.grammar._runtime.cache import CompileJob

LIMITS = PoolLimits(seconds=600, memory=2**31, workers=2, cache_bytes=2**29, refusal_seconds=600)
QUICK = {"type": "regex", "value": "quick"}


def accepts(compiled, text):
    return loaded_accepts(load_grammar(compiled.packed, BYTES), text)


class Clients:
    def __init__(self, pool, threads):
        self.pool, self._threads = pool, threads

    def send(self, grammar, gone=None):
        return self._threads.submit(self.pool.compile, json.dumps(grammar), gone or Future())

    def compile(self, grammar):
        return self.send(grammar).result(120)


@pytest.fixture
def start():
    with ExitStack() as cleanup:

        def start(**limits):
            threads = cleanup.enter_context(ThreadPoolExecutor(8))
            pool = CompilerPool(BYTES, replace(LIMITS, **limits))
            cleanup.callback(pool.close)
            (worker,) = eventually(workers_below)
            return Clients(pool, threads), worker

        yield start
    eventually(lambda: not workers_below())


def test_scopes_share_neither_a_grammar_nor_a_refusal(start):
    clients, worker = start()

    def compile(pattern, scope):
        return clients.pool.compile(json.dumps({"type": "regex", "value": pattern}), Future(), scope)

    assert compile("a", b"1") is compile("a", b"1") is not compile("a", b"2")
    with pytest.raises(GrammarError):
        compile("(", b"1")
    for scope, asks_the_worker in ((b"1", False), (b"2", True)):
        before = worker.io_counters().read_chars
        with pytest.raises(GrammarError):
            compile("(", scope)
        assert (worker.io_counters().read_chars > before) == asks_the_worker


def test_a_worker_gives_what_this_process_would(start):
    clients, worker = start()
    for grammar in [
        {"type": "regex", "value": "ab|ba?"},
        {"type": "regex", "value": r"\w{2,900}"},
        {"type": "ebnf", "value": 'root ::= "(" root ")" | ""'},
        {"type": "json", "value": {"type": "array", "items": {"enum": [1, "a"]}}},
        long_grammar("large costs", rules=400),
    ]:
        compiled = clients.compile(grammar)
        wanted = allowed(build(grammar["type"], grammar["value"]).matcher())
        assert allowed(load_grammar(compiled.packed, BYTES).matcher()) == wanted
        assert clients.compile(grammar) is compiled
    for grammar, named in [({"type": "regex", "value": r"(a+)\1"}, "reference"), ({"type": "yaml"}, "value")]:
        with pytest.raises(GrammarError, match=named):
            clients.compile(grammar)
    assert is_running(worker)
    assert not [part.path for part in worker.memory_maps() if "torch" in part.path]


def test_the_deadline_kills_the_worker_and_the_refusal_is_remembered(start):
    clients, worker = start(seconds=0.01, workers=1)
    with pytest.raises(GrammarError, match=r"0\.01 s \(--grammar-compile-timeout\)"):
        clients.compile(long_grammar("late"))
    assert not is_running(worker)
    (successor,) = eventually(workers_below)
    with pytest.raises(GrammarError, match="--grammar-compile-timeout"):
        clients.compile(long_grammar("late"))
    assert is_running(successor)


def test_the_memory_cap(start):
    clients, worker = start(memory=8 * 2**20)
    with pytest.raises(GrammarError, match=r"8388608 bytes of memory \(--grammar-compile-memory\)"):
        clients.compile(long_grammar("fat"))
    assert not is_running(worker)
    assert accepts(clients.compile(QUICK), "quick")


def test_a_grammar_that_crashes_twice_is_refused_alone(start):
    clients, _ = start(workers=1)
    doomed = clients.send(long_grammar("doomed"))
    assert signal_each_worker(doomed, signal.SIGSEGV) == 2
    for call in (doomed, clients.send(long_grammar("doomed"))):
        with pytest.raises(GrammarError, match=r"crashes the compiler.*signal 11"):
            call.result(60)
    assert accepts(clients.compile(QUICK), "quick")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_losing_every_worker_is_our_failure_and_is_not_remembered(start, number):
    clients, _ = start(workers=1, seconds=10)
    grammar = long_grammar("unlucky", rules=1000)
    call = clients.send(grammar)
    assert signal_each_worker(call, number) == 3
    assert isinstance(call.exception(), CompilerFailed)
    assert accepts(clients.compile(grammar), "a0")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_worker_that_is_lost_as_it_takes_a_job_costs_no_request(start, monkeypatch, number):
    clients, worker = start()
    assert accepts(clients.compile({"type": "regex", "value": "a"}), "a")
    monkeypatch.setattr(WorkerProcess, "is_ready", lambda self: True)  # as if it had just been asked
    monkeypatch.setattr(PoolLimits, "stopped_seconds", 0.1)
    worker.send_signal(number)
    more_than_a_socket_holds = json.dumps(QUICK) + " " * 2**20
    assert accepts(clients.pool.compile(more_than_a_socket_holds, Future()), "quick")
    assert not is_running(worker)


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)])
def test_a_worker_that_is_lost_idle_costs_no_request(start, number):
    clients, worker = start()
    assert accepts(clients.compile({"type": "regex", "value": "a"}), "a")
    worker.send_signal(number)
    eventually(lambda: not is_running(worker))
    assert accepts(clients.compile(QUICK), "quick")


def test_time_without_a_processor_is_not_laid_to_the_grammar(start, monkeypatch):
    clients, worker = start(seconds=0.2, workers=1)
    assert accepts(clients.compile({"type": "regex", "value": "a"}), "a")
    monkeypatch.setattr(WorkerProcess, "is_ready", lambda self: True)
    worker.suspend()
    call = clients.send(QUICK)
    assert not wait([call], 0.3).done
    worker.resume()
    assert accepts(call.result(60), "quick")
    with monkeypatch.context() as patch, pytest.raises(CompilerFailed, match="too busy"):
        patch.setattr(PoolLimits, "wall_seconds", 0)
        worker.suspend()
        clients.compile({"type": "regex", "value": "b"})
    assert accepts(clients.compile({"type": "regex", "value": "b"}), "b")


def test_a_job_is_killed_when_its_last_client_leaves(start):
    clients, worker = start()
    grammar, first, second = long_grammar("shared"), Future(), Future()
    calls = freeze_when_busy(worker, lambda: [clients.send(grammar, first), clients.send(grammar, second)])
    first.set_result(None)
    assert isinstance(calls[0].exception(60), CancelledError)
    assert accepts(clients.compile(QUICK), "quick")
    assert is_running(worker) and not calls[1].done()
    second.set_result(None)
    assert isinstance(calls[1].exception(60), CancelledError)
    eventually(lambda: not is_running(worker))


def test_large_jobs_leave_a_worker_for_the_others_and_spares_are_stopped(start, monkeypatch):
    clients, worker = start()
    gone = Future()
    slow = [freeze_when_busy(worker, lambda: clients.send(long_grammar("first"), gone))]
    slow.append(clients.send(long_grammar("second"), gone))
    eventually(lambda: len(workers_below()) == 2)
    assert accepts(clients.compile(QUICK), "quick")
    assert not any(call.done() for call in slow)
    worker.resume()
    gone.set_result(None)
    monkeypatch.setattr("text_generation_server.grammar._compiler_pool.workers.IDLE_SECONDS", 0)
    eventually(lambda: len(workers_below()) == 1)


def test_scopes_take_turns_at_a_worker():
    process = SimpleNamespace(is_ready=lambda: True, is_lean=lambda: True, kill=list)
    workers, served = Workers(lambda: process, limit=1), []

    def run(job):
        with workers.lend(job, large=False):
            served.append(job.scope)

    with ThreadPoolExecutor(4) as threads, workers.lend(CompileJob(None, b"a"), large=False):
        for scope in b"a", b"a", b"a", b"b":
            threads.submit(run, job := CompileJob(None, scope))
            eventually(lambda job=job: job in workers._waiting)
    workers.close()
    assert served == [b"b", b"a", b"a", b"a"]


def test_a_worker_that_cannot_start_is_no_refusal(monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(sys, "executable", "/no/such/python")
        pool = CompilerPool(BYTES, LIMITS)
        with pytest.raises(CompilerFailed, match="could be started"):
            pool.compile(json.dumps(QUICK), Future())
    try:
        assert accepts(pool.compile(json.dumps(QUICK), Future()), "quick")
    finally:
        pool.close()


def test_expressions_keep_their_identities_at_any_depth():
    shared = Intersection((Chars(((97, 99),)), Ref("r")), (Text("b" * 100_000), NOTHING))
    deep = shared
    for _ in range(20_000):
        deep = Alt((Seq((Repeat(deep, 0, None), shared)), EMPTY))
    deep, by_node = unpack(pack((deep, {shared: 1})))
    (shared,) = by_node
    for _ in range(20_000):
        sequence, empty = deep.items
        assert empty is EMPTY and sequence.items[1] is shared
        deep = sequence.items[0].item
    assert deep is shared and shared.drop[1] is NOTHING and shared.keep[0].ranges == ((97, 99),)
