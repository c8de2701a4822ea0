"""The bytes that this process could still take, within its container's limits if it has any."""

from contextlib import suppress
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def available_memory() -> int:
    available = _meminfo("MemAvailable")
    for folder, limit_file, used_key in (
        (_CGROUP, "memory.max", "anon"),
        (_CGROUP / "memory", "memory.limit_in_bytes", "total_rss"),
    ):
        try:
            used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())[used_key]
            available = min(available, int((folder / limit_file).read_text()) - int(used))
        except (OSError, KeyError, ValueError):
            continue  # the other version of cgroups, or the limit is "max"
    return available


def available_swap() -> int:
    with suppress(OSError, ValueError):
        return min(_meminfo("SwapFree"), int((_CGROUP / "memory.swap.max").read_text()))
    return _meminfo("SwapFree")


def _meminfo(key: str) -> int:
    values = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(values[key].split()[0]) * 1024
