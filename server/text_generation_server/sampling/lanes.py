"""Runs jobs beside the steps, which wait for each HTTP request only as long as its allowance lasts.

One quick thread takes the jobs in turn. When a lane has used up its allowance, its jobs go on in a thread of
its own at low priority: if one is under way, the quick thread becomes that, and another replaces it.
"""

import ctypes
import logging
import math
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from time import perf_counter, sleep
from typing import TypeVar

from text_generation_proto.priority import lower_priority
from text_generation_server.sampling.jobs import Executor, Job
from text_generation_server.sampling.state import SamplingState

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

_SHARE = 0.1  # of a step's own time, that it adds to each lane's allowance
_LEAST_SHARE = 0.001  # seconds
_SAVED_STEPS, _LEAST_SAVED = 3, 0.02  # the allowance that a lane can save up, in steps and in seconds
_ALONE = 0.25  # seconds for each step, while nobody else is there to be held up
_LONGEST_TICK = 0.005  # seconds between looks at the job under way
_MOST_THREADS = 2**16  # in effect none: a lane has one, and the router bounds the requests
_CLOSING_SECONDS = 2
_WATCH_SECONDS = 1  # between looks for calls that hang


@dataclass(eq=False, slots=True)
class _Lane:
    """The choices of one HTTP request."""

    members: int = 0
    spent: float = -math.inf  # its allowance is what `Lanes` has earned beyond this
    backlog: deque["_Task"] = field(default_factory=deque)
    closing: "_Lane | None" = None  # where warpers are closed, as other choices may go on


@dataclass(eq=False, slots=True)
class _Task:
    run: Callable[[], None]
    states: Sequence[SamplingState]
    lanes: list[_Lane]
    since: float = 0
    thread: int = 0
    interrupted: bool = False
    done: bool = False
    late: Future[None] | None = None

    def finish(self) -> None:
        if self.late and not self.done:
            self.late.set_result(None)
        self.done = True


class _Overdue(BaseException):
    """The call has run for longer than --step-timeout."""


class Lanes(Executor):
    """Only the thread of the steps starts jobs and waits for them."""

    def __init__(self, hung_seconds: float) -> None:
        self.waited = 0.0  # seconds, in all
        self._hung_seconds = hung_seconds
        self._lock = threading.Lock()
        self._queued, self._changed = threading.Condition(self._lock), threading.Condition(self._lock)
        self._lanes: dict[int, _Lane] = {}  # by group
        self._queue: deque[_Task] = deque()
        self._quick: threading.Thread | None = None
        self._current: _Task | None = None  # of the quick thread
        self._behind: dict[_Lane, _Task | None] = {}  # those that have a thread, and what it is running
        self._slow = ThreadPoolExecutor(_MOST_THREADS, "lane", initializer=lower_priority)
        self._earned, self._share = 0.0, _LEAST_SHARE
        self._steps: deque[float] = deque([0], maxlen=8)
        self._saved = _LEAST_SAVED

    def set_up(self, work: Callable[[], _T]) -> _T:
        """Runs it at low priority, for a thread that is not that of the steps."""
        return self._slow.submit(work).result()

    def join(self, state: SamplingState) -> None:
        with self._lock:
            self._lanes.setdefault(state.group, _Lane()).members += 1

    def leave(self, state: SamplingState) -> None:
        """Skips its jobs that have not begun, and closes its warpers after the last."""
        state.fail("the request has ended")
        if state.guide:
            state.guide.abandon()
        with self._lock:
            lane = self._lanes[state.group]
            lane.members -= 1
            if not lane.members:
                del self._lanes[state.group]
            if state.warpers:
                lane.closing = lane.closing or _Lane()
                closing = _Task(state.close, (), [lane.closing])
                if state.late:  # which also ends under the lock
                    state.late.add_done_callback(lambda _: self._put_off(closing))
                    state.late = None  # or they would form a cycle
                else:
                    self._put_off(closing)

    def earn(self, seconds: float) -> None:
        """A step has taken this long, apart from its waits; 0 if it had no tokens."""
        if seconds:
            self._steps.append(seconds)
        with self._lock:
            self._share = max(_SHARE * seconds, _LEAST_SHARE)
            self._saved = max(_SAVED_STEPS * min(self._steps), _LEAST_SAVED)
            self._earned += self._share if len(self._lanes) > 1 else _ALONE

    def start(self, jobs: Sequence[Job]) -> None:
        self._submit(jobs)

    def wait(self) -> None:
        start = perf_counter()
        with self._lock:
            while self._queue or self._current:
                left = min(self._share, _LONGEST_TICK)
                if task := self._current:
                    left = min(left, task.since + self._allowance(task) - perf_counter())
                if task and left <= 0:
                    self._leave_behind(task)
                else:
                    self._changed.wait(left)
        self.waited += perf_counter() - start

    def run(self, jobs: Sequence[Job]) -> None:
        if tasks := self._submit(jobs):
            self.wait()
            with self._lock:
                for task in tasks:
                    if not task.done:
                        task.late = Future()
                        for state in task.states:
                            state.late = task.late

    def watch(self) -> None:
        """For a thread of its own, since there are no steps once a hung request's client has left."""
        while True:
            sleep(_WATCH_SECONDS)
            self.end_hung()

    def end_hung(self) -> None:
        """Fails the requests of a call that doesn't return, and interrupts it unless it is in native code."""
        with self._lock:
            for task in list(self._behind.values()):
                if task and perf_counter() - task.since > self._hung_seconds:
                    self._interrupt(task)

    def close(self) -> None:
        """Gives the warpers of those that have left some time to close."""
        with self._lock:
            self._changed.wait_for(lambda: not self._behind, _CLOSING_SECONDS)

    def _interrupt(self, task: _Task) -> None:
        limit = f"{self._hung_seconds:g} s (--step-timeout)"
        if not task.interrupted:
            stack = traceback.format_stack(sys._current_frames()[task.thread], limit=8)
            logger.error("A warper or grammar has run for over %s:\n%s", limit, "".join(stack))
        # A call of several requests is tried again for each, if it does end now.
        if not task.done and (task.interrupted or len({state.group for state in task.states}) < 2):
            for state in task.states:
                state.fail(f"its {'warpers' if state.warpers else 'grammar'} took over {limit}")
            task.finish()
            lane, task.lanes = task.lanes[0], [_Lane()]  # its thread may never get to the other jobs
            self._behind[task.lanes[0]] = task
            self._start_slow(lane)
        task.since, task.interrupted = perf_counter(), True
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(task.thread), ctypes.py_object(_Overdue))

    def _submit(self, jobs: Sequence[Job]) -> list[_Task]:
        if not jobs:
            return []
        with self._lock:
            tasks = [_Task(job.run, job.states, self._lanes_of(job.states)) for job in jobs]
            self._queue += tasks
            if self._quick is None:
                self._start_quick()
            self._queued.notify()
        return tasks

    def _lanes_of(self, states: Sequence[SamplingState]) -> list[_Lane]:
        if len(states) == 1:
            return [self._lanes[states[0].group]]
        return list({self._lanes[state.group] for state in states})

    def _allowance(self, task: _Task) -> float:
        most = self._saved if len(self._lanes) > 1 else _ALONE
        return min(sum([self._earned - lane.spent for lane in task.lanes]), most)

    def _charge(self, task: _Task, seconds: float) -> None:
        least = self._earned - (self._saved if len(self._lanes) > 1 else _ALONE)
        for lane in task.lanes:
            lane.spent = min(max(lane.spent, least) + seconds / len(task.lanes), self._earned)

    def _start_quick(self) -> None:
        self._quick = threading.Thread(target=self._run_quickly, name="jobs", daemon=True)
        self._quick.start()

    def _run_quickly(self) -> None:
        thread = threading.current_thread()
        with self._lock:
            while True:
                if not self._queue:
                    self._changed.notify_all()
                    self._queued.wait()
                    continue
                task = self._queue.popleft()
                lane = task.lanes[0]
                if len(task.lanes) == 1 and (lane in self._behind or lane.spent >= self._earned):
                    self._put_off(task)
                else:
                    self._current = task
                    self._run(task)
                    if self._quick is not thread:
                        break
                    self._charge(task, perf_counter() - task.since)
                    self._current = None
                del task  # or an idle server would keep the last request
            self._drain(task.lanes[0])

    def _leave_behind(self, task: _Task) -> None:
        assert self._quick and self._quick.native_id
        lower_priority(self._quick.native_id)
        self._charge(task, math.inf)
        if len(task.lanes) > 1:  # it is not known whose fault that was
            task.lanes = [_Lane()]
        self._behind[task.lanes[0]], self._current = task, None
        self._start_quick()

    def _put_off(self, task: _Task) -> None:
        lane = task.lanes[0]
        lane.backlog.append(task)
        if lane not in self._behind:
            self._start_slow(lane)

    def _start_slow(self, lane: _Lane) -> None:
        self._behind[lane] = None
        self._slow.submit(self._catch_up, lane)

    def _catch_up(self, lane: _Lane) -> None:
        with self._lock:
            self._drain(lane)

    def _drain(self, lane: _Lane) -> None:
        while lane.backlog:
            self._behind[lane] = task = lane.backlog.popleft()
            self._run(task)
            lane = task.lanes[0]  # another, if it has hung
        del self._behind[lane]
        lane.spent = self._earned - self._share  # it has saved nothing meanwhile
        self._changed.notify_all()

    def _run(self, task: _Task) -> None:
        """Lets go of the lock meanwhile."""
        task.since, task.thread = perf_counter(), threading.get_ident()
        try:
            self._lock.release()
            try:
                task.run()
            finally:
                self._lock.acquire()
        except _Overdue:
            pass
        except BaseException as error:  # such as a panic in Rust, which must not end this thread
            for state in task.states:
                state.fail_in_grammar(error)
        task.finish()
