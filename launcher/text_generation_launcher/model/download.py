"""Finds a model's files, downloading those that aren't on disk."""

import glob
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import (
    RepoFile,
    constants,
    errors,
    hf_hub_url,
    list_repo_tree,
    model_info,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import filter_repo_objects

from text_generation_launcher.model.gguf_choice import advice, choose, gguf_models, tag_of
from text_generation_launcher.model.gguf_header import copy_header
from text_generation_proto.gguf_parts import parts_of
from text_generation_proto.launch import StartupError

logger = logging.getLogger(__name__)
# It would warn whenever we look for a file that most repositories don't have.
logging.getLogger(snapshot_download.__module__).addFilter(lambda line: "No files matched" not in line.msg)

_WEIGHTS = "*.safetensors"
_SMALL_PATTERNS = ["*.json", "*.model", "*.txt", "*.jinja"]
# Other formats of the same weights. Of subfolders only templates are wanted: additional_chat_templates/.
_IGNORE_PATTERNS = ["*/*.json", "*/*.safetensors", "*/*.model", "*/*.txt", "*/*.py", "consolidated*"]
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


@dataclass(frozen=True)
class ModelSource:
    model_id: str
    revision: str | None
    cache: str | None
    with_code: bool
    flag: str = "--model-id"  # that names it

    @property
    def is_folder(self) -> bool:
        return Path(self.name).expanduser().is_dir()

    @property
    def is_file(self) -> bool:
        return Path(self.model_id).expanduser().is_file()

    @property
    def is_gguf(self) -> bool:
        return bool(self.is_file or self.tag or (self.model_id.endswith(".gguf") and not self.is_folder))

    @property
    def name(self) -> str:
        """The model's id without the tag that chooses a GGUF file."""
        name, _, tag = self.model_id.rpartition(":")
        return name if name and tag and not Path(self.model_id).expanduser().exists() else self.model_id

    @property
    def tag(self) -> str:
        return self.model_id[len(self.name) + 1 :]

    def missing(self) -> dict[str, int]:
        """The sizes of the files of weights that `download` would fetch, as far as the Hub tells."""
        if self.is_file or self.is_folder:
            return {}
        if self.is_gguf and not self.tag and not _HUB_ID.fullmatch(self.model_id):
            raise StartupError(f"there is no file {self.model_id!r}; for one on the Hub, use REPO:Q4_K_M")
        try:
            listed = self._listed
        except Exception:  # `download` says why, or makes do with the cache
            return {}
        if not self.tag:
            self._check_names(list(listed))
        return {file.path: file.size for file in self._weights() if not self._is_cached(file)}

    def preview(self, folder: Path) -> Path | None:
        """As `download`, but if weights are missing, all their files are sparse, and hold at most a header.

        That is a GGUF file's. None if the Hub doesn't give it.
        """
        if not self.missing():
            return self.download()[0]
        folder.mkdir()
        if not self.tag:
            for path in self._snapshot(_SMALL_PATTERNS).iterdir():
                if not path.match(_WEIGHTS):
                    (folder / path.name).symlink_to(path)
            for file in self._weights():  # those that an earlier commit brought aren't in the snapshot yet
                with (folder / file.path).open("xb") as sparse:
                    sparse.truncate(file.size)
            return folder
        try:
            for part in (parts := parts_of(self._chosen())):
                url = hf_hub_url(self.name, part, revision=self.revision)
                copy_header(url, _token(), self._listed[part].size, folder / Path(part).name)
        except Exception as error:
            logger.warning("%s can't be checked before its download: %s", self.model_id, _first_line(error))
            return None
        return folder / Path(parts[0]).name

    def gguf_sizes(self) -> dict[str, int]:
        """Of the other GGUF files beside one that is missing, by tag."""
        if not (self.tag and self.missing()):
            return {}
        listed, models = self._listed, gguf_models(self._listed)
        return {
            tag_of(model, models): sum(listed[part].size for part in parts_of(model) if part in listed)
            for model in models
            if model != self._chosen()
        }

    def bytes_to_download(self) -> int:
        """Less what another launcher on this host has begun to write."""
        if not (missing := self.missing()):
            return 0
        left = sum(missing.values())
        for path in self._blobs.glob("*.incomplete"):
            with suppress(FileNotFoundError):  # it has just been completed
                left -= path.stat().st_size
        return max(left, 0)

    @property
    def cache_folder(self) -> Path:
        return Path(self.cache or constants.HF_HUB_CACHE).expanduser()

    def download(self) -> tuple[Path, str | None]:
        """The model's folder or GGUF file, and its commit if it is from the Hub."""
        if self.is_file:  # a link is not followed, as the parts of a split file are found by their names
            return Path(self.model_id).expanduser().absolute(), None
        if self.tag:
            return self._download_gguf()
        folder = self._snapshot([*_SMALL_PATTERNS, _WEIGHTS])
        self._check_names(_files_under(folder))
        return folder, None if self.is_folder else folder.name

    def _download_gguf(self) -> tuple[Path, str | None]:
        model = self._chosen()
        if self.is_folder:
            return Path(self.name).expanduser().resolve() / model, None
        with self._hub() as options:
            patterns = [glob.escape(part) for part in parts_of(model)]
            folder = Path(snapshot_download(self.name, allow_patterns=patterns, **options))
        return folder / model, folder.name

    def fetch_only(self, patterns: list[str]) -> Path:
        """A folder with those of its files that match, if any do."""
        if self.is_folder:
            return Path(self.name).expanduser().resolve()
        with self._hub() as options:
            return Path(snapshot_download(self.name, allow_patterns=patterns, **options))

    def files(self) -> list[str]:
        if self.is_folder:
            return _files_under(Path(self.name).expanduser())
        with self._hub() as options:
            try:
                return list(self._listed)
            except Exception as error:  # as with other models, what is in the cache serves without the Hub
                with suppress(errors.LocalEntryNotFoundError):
                    cached = snapshot_download(self.name, allow_patterns=[], local_files_only=True, **options)
                    logger.warning("Only the files in the cache can be chosen: %s", _first_line(error))
                    return _files_under(Path(cached))
                raise

    @cached_property
    def _listed(self) -> dict[str, RepoFile]:
        # Where the Hub can't be reached this fails at once. The listing would keep trying for 23 s.
        commit = model_info(self.name, revision=self.revision or "main", token=_token()).sha
        tree = list_repo_tree(self.name, recursive=True, revision=commit, token=_token())
        return {each.path: each for each in tree if isinstance(each, RepoFile)}

    def _weights(self) -> list[RepoFile]:
        listed = self._listed
        if self.tag:
            return [listed[part] for part in parts_of(self._chosen()) if part in listed]
        names = filter_repo_objects(listed, allow_patterns=_WEIGHTS, ignore_patterns=_IGNORE_PATTERNS)
        return [listed[name] for name in names]

    @property
    def _blobs(self) -> Path:
        return self.cache_folder / f"models--{self.name.replace('/', '--')}" / "blobs"

    def _is_cached(self, file: RepoFile) -> bool:
        """It may be so from another commit, or in a cache without links."""
        found = try_to_load_from_cache(self.name, file.path, self.cache_folder, self.revision)
        return (
            isinstance(found, str) or (self._blobs / (file.lfs.sha256 if file.lfs else file.blob_id)).exists()
        )

    def _chosen(self) -> str:
        return choose(self.flag, self.name, self.tag, gguf_models(self.files()))

    def _check_names(self, files: list[str]) -> None:
        has_safetensors = any(name.endswith(".safetensors") and "/" not in name for name in files)
        if (models := gguf_models(files)) and not has_safetensors:
            raise StartupError(f"{self.name!r} holds GGUF files; {advice(self.flag, self.name, models)}")
        if "config.json" not in files:
            no_file = f"there is no file {self.name!r}, and " if self.is_gguf else ""
            raise StartupError(
                f"{no_file}{self.name!r} has no config.json; "
                f"give {self.flag} a model in transformers' format, or a GGUF file"
            )

    def _snapshot(self, patterns: list[str]) -> Path:
        if self.is_folder:
            return Path(self.name).expanduser().resolve()
        allowed = [*patterns, "*.py"] if self.with_code else patterns
        with self._hub() as options:
            return Path(
                snapshot_download(
                    self.name, allow_patterns=allowed, ignore_patterns=_IGNORE_PATTERNS, **options
                )
            )

    @contextmanager
    def _hub(self) -> Iterator[dict[str, Any]]:
        """Gives the options of a download, and turns its errors into advice."""
        name = self.name
        try:
            yield {"revision": self.revision, "cache_dir": self.cache, "token": _token()}
        except StartupError:
            raise
        except errors.HFValidationError as error:
            raise StartupError(
                f"{self.flag} {name!r} is neither a folder, a file nor a Hub id like owner/name"
            ) from error
        except errors.GatedRepoError as error:
            raise StartupError(f"{name!r} is gated; accept its terms on the Hub and set HF_TOKEN") from error
        except errors.RevisionNotFoundError as error:
            flag = "--revision" if self.flag == "--model-id" else self.flag
            raise StartupError(f"{name!r} has no revision {self.revision!r}; check {flag}") from error
        except Exception as error:  # the Hub's own errors, those of its HTTP library, and a full disk
            no_file = f"there is no file {name!r}, and " if name.endswith(".gguf") else ""
            raise StartupError(
                f"{no_file}cannot get the model {name!r}; check {self.flag}, the network, "
                f"and HF_TOKEN if it is private ({_first_line(error)})"
            ) from error


def _token() -> str | None:
    return None if os.environ.get("HF_TOKEN") else os.environ.get("HF_API_TOKEN")  # TGI's other name


def _files_under(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for pattern in ("*", "*/*") for path in folder.glob(pattern)]


def _first_line(error: Exception) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0]
