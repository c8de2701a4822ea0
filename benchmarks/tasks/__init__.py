"""Generated tasks with known answers, for the accuracy benchmark."""

from benchmarks.tasks import extraction, routing, values
from benchmarks.tasks.task import Task, Writer

# In these, only the grammar says what is wanted.
UNPROMPTED = (
    values.dates,
    values.times,
    values.amounts,
    values.records,
    values.patterns,
    routing.routing,
    values.optional_keys,
)
KINDS = {kind.__name__: kind for kind in (*UNPROMPTED, values.misfits, extraction.extraction)}


def make_tasks(kind: str, count: int, seed: int) -> list[Task]:
    """A longer list begins with the shorter one."""
    return [KINDS[kind](Writer(f"{seed} {kind} {index}")) for index in range(count)]
