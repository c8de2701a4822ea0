import subprocess
import sys
from pathlib import Path

PROTO = Path(__file__).parents[1]


def test_the_stubs_are_current(tmp_path):
    subprocess.run([sys.executable, PROTO / "make_stubs.py", tmp_path], check=True)
    fresh = list((tmp_path / "text_generation_proto").iterdir())
    assert len(fresh) == 4
    for path in fresh:
        assert (PROTO / "text_generation_proto" / path.name).read_text() == path.read_text(), (
            "run `make proto`"
        )
