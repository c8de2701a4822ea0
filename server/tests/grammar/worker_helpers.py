"""Finds the compiling processes, and gives them work that lasts."""

import time
from concurrent.futures import wait

import psutil
import pytest


def eventually(condition):
    for _ in range(1200):
        if result := condition():
            return result
        time.sleep(0.05)
    pytest.fail("it never happened")


def is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def workers_below(pid: int | None = None, program: str = "worker_main") -> list[psutil.Process]:
    """Those that have started up, which is when they lower their priority.

    Without a launcher's `pid`, this process's own: not those of the servers that other tests keep running.
    """
    parent, found = psutil.Process(pid), []
    for child in parent.children(recursive=pid is not None):
        try:
            if any(word.endswith(f".{program}") for word in child.cmdline()) and child.nice() > parent.nice():
                found.append(child)
        except psutil.NoSuchProcess:
            pass
    return found


def long_grammar(label: str, rules: int = 3000) -> dict[str, str]:
    """Seconds of work, and tens of megabytes."""
    lines = [f'r{i} ::= "{label}{i}(" r{i + 1} ")" | [a-z]+ "{i}"' for i in range(rules)]
    return {"type": "ebnf", "value": "\n".join(["root ::= r0", *lines, f'r{rules} ::= "x" root?'])}


def freeze_when_busy(worker: psutil.Process, send):
    """Calls `send`, and suspends the worker in the middle of that job, which then lasts for ever."""
    before = worker.cpu_times().user
    result = send()
    eventually(lambda: worker.cpu_times().user > before + 0.05)
    worker.suspend()
    return result


def signal_each_worker(call, number, pid=None):
    """Once it is at work on the job, until the call ends. Returns how many got the signal."""
    began_with, hit = {}, set()
    while not wait([call], 0.01).done:
        for worker in set(workers_below(pid)) - hit:
            used = worker.cpu_times().user
            if used > began_with.setdefault(worker, used) + 0.05:
                worker.send_signal(number)
                hit.add(worker)
    return len(hit)
