"""Keeps work that one request causes from taking the processor from the steps."""

import os

_NICENESS = 10  # beside a thread of the model, a tenth of a core and what that yields as it waits


def lower_priority(thread: int = 0) -> None:
    """Of the thread with this native id, or the caller's, and of those that it starts. It can't be undone."""
    os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, os.getpid()) + _NICENESS)
