"""A name that a cleaner has freed may be anyone's."""

import os
import tempfile
from pathlib import Path

import pytest

from text_generation_proto.private_folder import is_ours, remove, scratch_folder

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")


def test_scratch_is_in_the_private_folder_or_as_near_as_it_can_be(tmp_path):
    (private := tmp_path / "parent" / "private").mkdir(0o700, parents=True)
    for expected in (private, private.parent, Path("/tmp")):
        with scratch_folder(str(private)) as folder:
            assert Path(folder).parent == expected and is_ours(folder)
        assert not os.path.exists(folder)
        if expected.is_relative_to(tmp_path):
            expected.rmdir()


@pytest.mark.parametrize(
    "planted", ["link", "open", *(pytest.param(each, marks=needs_root) for each in ("foreign", "parent"))]
)
def test_what_was_planted_is_neither_used_nor_removed(tmp_path, planted):
    (parent := tmp_path / "parent").mkdir()
    private = parent / "private"
    if planted == "link":
        private.symlink_to(tempfile.mkdtemp(dir=tmp_path))
    elif planted == "parent":
        os.chown(parent, NOBODY, NOBODY)
    else:
        private.mkdir(0o755 if planted == "open" else 0o700)
        os.chown(private, NOBODY if planted == "foreign" else -1, -1)
    with scratch_folder(str(private)) as folder:
        assert Path(folder).parent == (Path("/tmp") if planted == "parent" else parent)
    remove(str(private))
    assert private.exists() == (planted != "parent")
