"""The launcher's private folder. A cleaner may remove it at any time, and anyone may then take its name."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_OTHER_PLACES = (Path("/tmp"), Path("/dev/shm"))


def is_ours(folder: str) -> bool:
    try:
        found = os.lstat(folder)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o077


def remove(folder: str) -> None:
    if is_ours(folder):
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def scratch_folder(private: str) -> Iterator[str]:
    """A new folder: in the private one, or else beside where that was, or else in the system's places."""
    places = [Path(private)] if is_ours(private) else []
    with suppress(OSError):
        if all(each.lstat().st_uid in (0, os.geteuid()) for each in Path(private).parents):
            places.append(Path(private).parent)
    for place in (*places, *_OTHER_PLACES):
        with suppress(OSError):
            folder = tempfile.mkdtemp(prefix="tgs-", dir=place)
            break
    else:
        raise OSError(f"{private} is gone, and no other folder can be made")
    try:
        yield folder
    finally:
        remove(folder)
