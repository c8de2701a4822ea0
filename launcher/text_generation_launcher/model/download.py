"""Finds a model's files, downloading those that aren't on disk."""

import glob
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, list_repo_files, snapshot_download

from text_generation_launcher.model.gguf_choice import advice, choose, gguf_models
from text_generation_proto.gguf_parts import parts_of
from text_generation_proto.launch import StartupError

logger = logging.getLogger(__name__)

_ALLOW_PATTERNS = ["*.json", "*.safetensors", "*.model", "*.txt", "*.jinja"]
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

    def config(self) -> dict[str, object]:
        """Fetches config.json alone, so that a mistake is found before the weights are downloaded."""
        if self.is_file or self.tag:
            return {}
        if self.model_id.endswith(".gguf") and not self.is_folder and not _HUB_ID.fullmatch(self.model_id):
            raise StartupError(f"there is no file {self.model_id!r}; for one on the Hub, use REPO:Q4_K_M")
        path = self._fetch(config_only=True) / "config.json"
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            self._refuse_only_gguf()
            raise StartupError(f"cannot read the config.json of {self.model_id!r}: {error}") from error

    def download(self) -> tuple[Path, str | None]:
        """The model's folder or GGUF file, and its commit if it is from the Hub."""
        if self.is_file:  # a link is not followed, as the parts of a split file are found by their names
            return Path(self.model_id).expanduser().absolute(), None
        if self.tag:
            return self._download_gguf()
        folder = self._fetch(config_only=False)
        if not any(folder.glob("*.safetensors")):
            self._refuse_only_gguf()
        return folder, None if self.is_folder else folder.name

    def _download_gguf(self) -> tuple[Path, str | None]:
        model = choose(self.flag, self.name, self.tag, gguf_models(self.files()))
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
                return list_repo_files(self.name, revision=self.revision, token=options["token"])
            except Exception as error:  # as with other models, what is in the cache serves without the Hub
                with suppress(errors.LocalEntryNotFoundError):
                    cached = snapshot_download(self.name, allow_patterns=[], local_files_only=True, **options)
                    logger.warning("Only the files in the cache can be chosen: %s", _first_line(error))
                    return _files_under(Path(cached))
                raise

    def _refuse_only_gguf(self) -> None:
        files = self.files()
        has_safetensors = any(name.endswith(".safetensors") and "/" not in name for name in files)
        if (models := gguf_models(files)) and not has_safetensors:
            raise StartupError(f"{self.name!r} holds GGUF files; {advice(self.flag, self.name, models)}")

    def _fetch(self, config_only: bool) -> Path:
        if self.is_folder:
            return Path(self.name).expanduser().resolve()
        with self._hub() as options:
            if not config_only:
                allowed = [*_ALLOW_PATTERNS, "*.py"] if self.with_code else _ALLOW_PATTERNS
                return Path(
                    snapshot_download(
                        self.name, allow_patterns=allowed, ignore_patterns=_IGNORE_PATTERNS, **options
                    )
                )
            try:
                return Path(hf_hub_download(self.name, "config.json", **options)).parent
            except errors.RemoteEntryNotFoundError:
                self._refuse_only_gguf()
                raise

    @contextmanager
    def _hub(self) -> Iterator[dict[str, Any]]:
        """Gives the options of a download, and turns its errors into advice."""
        name = self.name
        token = None if os.environ.get("HF_TOKEN") else os.environ.get("HF_API_TOKEN")  # TGI's other name
        try:
            yield {"revision": self.revision, "cache_dir": self.cache, "token": token}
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


def _files_under(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for pattern in ("*", "*/*") for path in folder.glob(pattern)]


def _first_line(error: Exception) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0]
