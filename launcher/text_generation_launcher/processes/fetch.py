"""Gets the files that the shards load. A shard's own checks come before any download of weights."""

import json
import logging
import select
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from huggingface_hub.utils.tqdm import disable_progress_bars

from text_generation_launcher.flags.resolve import Flags
from text_generation_launcher.model.adapters import Adapters, find_adapters
from text_generation_launcher.model.chat_template import ChatTemplates
from text_generation_launcher.model.download import ModelSource
from text_generation_launcher.processes.child import EXIT_SECONDS, Child
from text_generation_launcher.processes.settings import shard_settings
from text_generation_proto.launch import StartupError, gigabytes
from text_generation_proto.private_folder import is_ours, scratch_folder

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class ModelFiles:
    model: str  # a folder or a GGUF file; that of the base, if --model-id names an adapter
    sha: str | None
    draft: str | None
    adapters: Adapters


def fetch_files(flags: Flags, private: str, rank: int, templates: ChatTemplates) -> ModelFiles:
    """For this rank and, without torchrun, the later ones."""
    adapters = _call(partial(find_adapters, flags, with_weights=False))
    sources = [adapters.base]
    if adapters.base.model_id != flags.model_id:  # often a bitsandbytes copy, which is about to be refused
        logger.info(
            "The adapter's base model is %s; for another, use --model-id BASE --lora-adapters NAME=%s",
            *(adapters.base.model_id, flags.model_id),
        )
    if flags.draft_model and rank == 0:
        sources.append(
            replace(adapters.base, model_id=flags.draft_model, revision=None, flag="--draft-model")
        )
    if not adapters.are_on_disk:
        _check(flags, private, rank, templates, sources, adapters)
        adapters = _call(partial(find_adapters, flags))
    if any(_call(source.missing) for source in sources):
        _check(flags, private, rank, templates, sources, adapters)  # which now sees the adapters' tensors too
        _check_disk(sources)
    (model, sha), *drafts = (_call(source.download, shown=not flags.json_output) for source in sources)
    _check_heads(flags, model)
    draft = str(drafts[0][0]) if drafts else None
    return ModelFiles(str(model), sha, draft, adapters)


def _check(
    flags: Flags,
    private: str,
    rank: int,
    templates: ChatTemplates,
    sources: list[ModelSource],
    adapters: Adapters,
) -> None:
    logger.info("Checking %s before weights are downloaded", flags.model_id)
    with scratch_folder(private) as temporary:
        folders = [Path(temporary, name) for name in ("base", "draft")]
        base, *drafts = (
            _call(partial(each.preview, into)) for each, into in zip(sources, folders, strict=False)
        )
        if base is None:
            return
        _check_heads(flags, base)
        model, draft = adapters.model_folder(str(base), temporary), next(filter(None, drafts), None)
        settings = replace(
            shard_settings(flags, private, rank, "", model, str(draft) if draft else None, templates),
            check_only=True,
            adapter_folders=adapters.folders,
            gguf_sizes=sources[0].gguf_sizes(),
            log_level="DEBUG" if flags.log_level == "DEBUG" else "ERROR",  # the shards will say it all again
        )
        child = Child("the check of the model", "text_generation_server", settings)
        try:
            if select.select([child.answers], [], [], flags.start_timeout)[0]:
                child.read_answer()
        except StartupError as error:
            if not is_ours(temporary):
                return  # a cleaner took what it was checking, and the shards check it all again
            reason = str(error).replace(str(Path(temporary, "model")), flags.model_id)
            for source, folder in zip(sources, folders, strict=False):
                reason = reason.replace(str(folder), source.name)
            raise StartupError(reason) from None
        finally:
            child.close(EXIT_SECONDS)


def _check_heads(flags: Flags, model: Path) -> None:
    """The shards would refuse too, but only once that many processes had started."""
    with suppress(OSError, ValueError, TypeError, KeyError):  # which they report
        config = json.loads((model / "config.json").read_bytes())
        if flags.num_shard > (heads := config["num_attention_heads"]):
            raise StartupError(
                f"cannot split {flags.model_id} over {flags.num_shard} shards: "
                f"it has {heads} attention heads; use --num-shard {heads} or fewer"
            )


def _check_disk(sources: list[ModelSource]) -> None:
    """The Hub's client would only warn."""
    needed, cache = sum(source.bytes_to_download() for source in sources), sources[0].cache_folder.absolute()
    total, _, free = shutil.disk_usage(next(each for each in (cache, *cache.parents) if each.exists()))
    if total and needed > free:  # some mounts of object stores tell no sizes
        raise StartupError(
            f"the download needs {gigabytes(needed)}, and the disk of {cache} has {gigabytes(free)} free; "
            "make room, or change --huggingface-hub-cache"
        )


def _call(function: Callable[[], T], shown: bool = False) -> T:
    """The Hub's client finishes its downloads before it lets an interrupt through, so it gets a thread."""
    with nullcontext() if shown else disable_progress_bars():
        return ThreadPoolExecutor(1).submit(function).result()
