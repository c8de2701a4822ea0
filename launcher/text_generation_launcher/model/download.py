"""Finds a model's files, downloading those that aren't on disk."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import errors, hf_hub_download, snapshot_download

from text_generation_proto.launch import StartupError

_ALLOW_PATTERNS = ["*.json", "*.safetensors", "*.model", "*.txt", "*.jinja"]
# Other formats of the same weights. Of subfolders only templates are wanted: additional_chat_templates/.
_IGNORE_PATTERNS = ["*/*.json", "*/*.safetensors", "*/*.model", "*/*.txt", "*/*.py", "consolidated*"]
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class ModelSource:
    model_id: str
    revision: str | None
    cache: str | None
    with_code: bool

    @property
    def is_folder(self) -> bool:
        return Path(self.model_id).expanduser().is_dir()

    def config(self) -> dict[str, object]:
        """Fetches config.json alone, so that a mistake is found before the weights are downloaded."""
        path = self._fetch(config_only=True) / "config.json"
        self._refuse_adapter(path.parent)
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise StartupError(f"cannot read the config.json of {self.model_id!r}: {error}") from error

    def download(self) -> tuple[Path, str | None]:
        """The model's folder, and its commit if it is from the Hub."""
        folder = self._fetch(config_only=False)
        self._refuse_adapter(folder)
        return folder, None if self.is_folder else folder.name

    def _refuse_adapter(self, folder: Path) -> None:
        if found := [name for name in _ADAPTER_FILES if (folder / name).exists()]:
            raise StartupError(
                f"{self.model_id!r} holds a LoRA adapter ({found[0]}), and adapters are not served; "
                "merge it with PEFT's merge_and_unload(), or serve a folder without the adapter_* files"
            )

    def _fetch(self, config_only: bool) -> Path:
        name = self.model_id
        if self.is_folder:
            return Path(name).expanduser().resolve()
        token = None if os.environ.get("HF_TOKEN") else os.environ.get("HF_API_TOKEN")  # TGI's other name
        try:
            if config_only:
                path = hf_hub_download(
                    name, "config.json", revision=self.revision, cache_dir=self.cache, token=token
                )
                return Path(path).parent
            allowed = [*_ALLOW_PATTERNS, "*.py"] if self.with_code else _ALLOW_PATTERNS
            return Path(
                snapshot_download(
                    name,
                    revision=self.revision,
                    cache_dir=self.cache,
                    token=token,
                    allow_patterns=allowed,
                    ignore_patterns=_IGNORE_PATTERNS,
                )
            )
        except errors.HFValidationError as error:
            raise StartupError(
                f"--model-id {name!r} is neither a folder nor a Hub id like owner/name"
            ) from error
        except errors.GatedRepoError as error:
            raise StartupError(f"{name!r} is gated; accept its terms on the Hub and set HF_TOKEN") from error
        except errors.RevisionNotFoundError as error:
            raise StartupError(f"{name!r} has no revision {self.revision!r}; check --revision") from error
        except Exception as error:  # the Hub's own errors, those of its HTTP library, and a full disk
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise StartupError(
                f"cannot get the model {name!r}; check --model-id, the network, "
                f"and HF_TOKEN if it is private ({cause})"
            ) from error
