"""Jobs on real threads. One that is slow waits for an event, so no result depends on a clock."""

import os
import threading
import time
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from text_generation_proto.generate_pb2 import Sampling
from text_generation_server.sampling.jobs import Job
from text_generation_server.sampling.lanes import Lanes
from text_generation_server.sampling.state import SamplingState
from text_generation_server.sampling.user_warpers import HeterogeneousProcessorWrapper
from text_generation_server.warpers.plugin import Plugin


def niceness():
    return os.getpriority(os.PRIO_PROCESS, 0)


@pytest.fixture
def gate():
    yield (event := threading.Event())
    event.set()


def joined(*groups, hung_seconds=60):
    lanes, states = Lanes(hung_seconds), [SamplingState([1], Sampling()) for _ in groups]
    for state, group in zip(states, groups, strict=True):
        state.group = group
        lanes.join(state)
    return lanes, *states


def ended(state):
    """A busy machine may make any job late."""
    return state.late is None or state.late.result(30) is None


def test_a_slow_job_holds_up_only_its_own_lane_which_goes_on_in_order_at_low_priority(gate):
    lanes, slow, sibling, other = joined(1, 1, 2)
    seen = []

    def note(name):
        seen.append((name, niceness()))

    jobs = [(gate.wait, slow), (partial(note, "a"), sibling), (partial(note, "b"), other)]
    lanes.run([Job(work, [state]) for work, state in jobs])
    assert ended(other) and [name for name, _ in seen] == ["b"]
    assert not slow.late.done() and not sibling.late.done()
    with pytest.raises(TimeoutError):
        lanes.attempt([(sibling, partial(note, "c"))])[0].result(0)
    lanes.run([Job(partial(note, "d"), [slow])])
    gate.set()
    assert ended(slow) and seen[1:] == [(name, min(niceness() + 10, 19)) for name in "acd"]


def test_a_job_of_several_lanes_leaves_their_other_jobs_free(gate):
    lanes, first, second, sibling = joined(1, 2, 1)
    lanes.run([Job(gate.wait, [first, second]), Job(work := Mock(), [sibling])])
    assert ended(sibling) and work.called and first.late is second.late and not first.late.done()


def test_warpers_are_closed_after_their_last_call_and_hold_nobody_up(gate):
    lanes, leaving, queued, other = joined(1, 1, 2)
    leaving.warpers = [warper := Mock()]
    lanes.run([Job(gate.wait, [leaving]), Job(skipped := Mock(), [queued])])
    lanes.leave(leaving)
    lanes.leave(queued)
    lanes.run([Job(work := Mock(), [other])])
    assert ended(other) and work.called and not warper.close.called
    gate.set()
    assert ended(queued) and not skipped.called
    lanes.close()
    warper.close.assert_called_once()


def test_a_call_that_never_returns_fails_its_request_and_is_interrupted(gate):
    lanes, stuck, _ = joined(1, 2, hung_seconds=0)
    began, stopped = threading.Event(), threading.Event()

    def spin():
        try:
            while not gate.is_set():
                began.set()
        finally:
            stopped.set()

    lanes.run([Job(spin, [stuck])])
    began.wait()
    lanes.end_hung()
    assert stuck.late.done() and "--step-timeout" in stuck.error and stopped.wait(30)


def test_warpers_are_closed_even_behind_a_call_that_cannot_be_interrupted(gate):
    lanes, stuck, sibling, _ = joined(1, 1, 2, hung_seconds=0)
    began, closed = threading.Event(), threading.Semaphore(0)
    stuck.warpers = sibling.warpers = [Mock(close=closed.release)]
    lanes.run([Job(lambda: (began.set(), gate.wait()), [stuck]), Job(Mock(), [sibling])])
    began.wait()
    lanes.leave(stuck)
    lanes.leave(sibling)
    lanes.end_hung()
    assert closed.acquire(timeout=10) and closed.acquire(timeout=10)


def test_a_call_of_several_requests_that_hangs_fails_only_the_one_at_fault(gate):
    lanes, guilty, innocent = joined(1, 2, hung_seconds=0)
    began = threading.Semaphore(0)

    class Spinning:
        def __init__(self, spins: bool):
            self.spins = spins

        @staticmethod
        def call_batch(warpers, input_ids, scores):
            if any(warper.spins for warper in warpers):
                began.release()
                while not gate.is_set():
                    time.sleep(0.001)
            return scores + 1

    plugin, stage = Plugin("spinning", Spinning), HeterogeneousProcessorWrapper(Mock(), lanes)
    guilty.warpers = [plugin.build('{"spins": true}', None)]
    innocent.warpers = [plugin.build('{"spins": false}', None)]
    stage([guilty, innocent], scores := torch.zeros(2, 3))
    began.acquire()
    lanes.end_hung()
    while innocent.late and ended(innocent):
        innocent.late = None
        stage([guilty, innocent], scores)
    assert not innocent.error and scores[1].tolist() == [1, 1, 1]

    guilty.late = None
    stage([guilty], scores[:1])
    began.acquire()
    lanes.end_hung()
    assert "--step-timeout" in guilty.error
