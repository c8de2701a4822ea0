"""Makes the tests fit to run side by side, under pytest-xdist."""

import gc
import os
from collections import Counter

import pytest

# Read when the libraries load. Their pools would spin on the cores that the other tests are using.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

_SESSION_SERVERS = {"server", "sharded", "tight"}  # the fixtures of integration-tests/conftest.py


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spares the garbage collector the million objects that the imports make."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Keeps each file on one worker, and the files that share the session's servers on the same one.

    Slow files are handed out first, which leaves short ones to even out the end.
    """
    if hasattr(config, "workerinput"):
        serving = {item.path for item in items if _uses_a_session_server(item)}
        slow = {item.path for item in items if _is_slow(item)}
        items.sort(key=lambda item: (item.path not in serving, item.path not in slow))
        for item in items:
            item.add_marker(pytest.mark.xdist_group("servers" if item.path in serving else item.path.stem))
    return (yield)


def _is_slow(item):
    return item.path.parent.name == "integration-tests" or "isa" in item.fixturenames


def _uses_a_session_server(item):
    """A file may have its own fixture of the same name."""
    return any(name in _SESSION_SERVERS and not hasattr(item.module, name) for name in item.fixturenames)


def pytest_terminal_summary(terminalreporter):
    """A line for each reason to leave tests out, such as the lack of a browser."""
    skipped = Counter(
        (report.nodeid.partition("::")[0], report.longrepr[2].removeprefix("Skipped: "))
        for report in terminalreporter.getreports("skipped")
    )
    for (path, reason), count in skipped.items():
        terminalreporter.write_line(f"Left out {count} test(s) of {path}: {reason}", yellow=True)


@pytest.hookimpl(wrapper=True)
def pytest_report_to_serializable():
    """Some tests log lone surrogates, and a worker dies of a report that it cannot send as UTF-8."""
    return _encodable((yield))


def _encodable(value):
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {key: _encodable(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_encodable, value))
    return value
