"""Has transformers load a checkpoint, with neither pickles nor downloaded code."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers.utils import logging as transformers_logging

from text_generation_proto.launch import StartupError


def from_pretrained(auto_class: Any, folder: Path | None, **options: Any) -> tuple[Any, dict[str, Any]]:
    """The model and transformers' report. Its `missing_keys` and `mismatched_keys` hold random numbers."""
    transformers_logging.disable_progress_bar()
    try:
        model, report = auto_class.from_pretrained(
            folder,
            use_safetensors=True,
            use_kernels=False,
            ignore_mismatched_sizes=True,  # so that they are reported
            output_loading_info=True,
            **options,
        )
    except (OSError, SafetensorError) as error:
        raise StartupError(f"its weights can't be read: {error}") from error
    return model, report
