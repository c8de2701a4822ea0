"""Puts models into a repository that may hold other people's files."""

import hashlib
import secrets
from collections.abc import Mapping
from pathlib import Path


def write_models(folder: Path, models: Mapping[str, Mapping[str, str]]) -> None:
    """Takes the text of each file of each model. If anything is in the way, no file is written."""
    for name, files in models.items():
        _check(folder / name, [folder / name / path for path in files])
    for name, files in models.items():
        for path, text in files.items():
            _replace(folder / name / path, _stamped(text.encode()))


def _stamped(content: bytes) -> bytes:
    """The first line lets a later run tell its own files from edited ones. Both formats take `#` comments."""
    digest = hashlib.sha256(content).hexdigest()[:16]
    return f"# Written by `text-generation-server triton` ({digest})\n".encode() + content


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    content = path.read_bytes()
    return content == _stamped(content.partition(b"\n")[2])


def _check(model: Path, paths: list[Path]) -> None:
    present = [path for path in paths if _is_taken(path)]
    obstacles = [path for path in present if not _is_ours(path)]
    obstacles += [path.parent for path in paths if _is_taken(path.parent) and not path.parent.is_dir()]
    if not present and model.is_dir() and any(path.is_file() for path in model.rglob("*")):
        obstacles.append(model)  # another model, which needs no configuration
    if obstacles:
        raise FileExistsError(
            f"{obstacles[0]} was not written by this command, or was edited since; "
            "move it away, or choose another --name"
        )


def _is_taken(path: Path) -> bool:
    return path.exists() or path.is_symlink()


def _replace(path: Path, content: bytes) -> None:
    """A Triton that polls the repository never sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
