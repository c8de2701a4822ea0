"""A model's config.json as transformers reads it, with the operator's changes to RoPE."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from text_generation_proto.launch import StartupError
from text_generation_server.models.gguf.config import model_settings
from text_generation_server.models.gguf.file import is_gguf, open_gguf
from text_generation_server.models.language_half import WRAPPERS, language_config
from text_generation_server.models.multimodal import why_no_images
from text_generation_server.models.quantization import CONFIG_KEYS, Scheme, read_scheme

logger = logging.getLogger(__name__)

_POSITION_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "seq_length")


@dataclass(frozen=True)
class ModelConfig:
    folder: Path  # or a GGUF file
    whole: Any
    remote_code: bool  # whether the model's own code runs it
    max_positions: int
    # Dynamic RoPE and LongRoPE choose their frequencies by the length of the sequence. Here they take those
    # of the longest that is admitted, so that neither a neighbour nor a cached prefix changes a result.
    longest: int
    scheme: Scheme | None = None  # of quantized safetensors

    @property
    def text(self) -> Any:
        """The part that describes the language model."""
        return self.whole.get_text_config(decoder=True)

    @property
    def takes_images(self) -> bool:
        return why_no_images(self.whole) is None

    @property
    def is_wrapped(self) -> bool:
        """Whether its language half is loaded alone."""
        return _is_wrapped(self.whole, self.remote_code)

    @property
    def decoder(self) -> Any:
        """What a backend loads. A vision tower that takes images is loaded apart from it."""
        return self.text if self.is_wrapped else self.whole


def read_config(
    folder: Path,
    *,
    trust_remote_code: bool = False,
    rope_scaling: str | None = None,
    rope_factor: float = 1.0,
    max_total_tokens: int | None = None,
) -> ModelConfig:
    whole, has_code, scheme = (
        (_read_gguf(folder), False, None) if is_gguf(folder) else _read_json(folder, trust_remote_code)
    )
    if whole.is_encoder_decoder:
        raise StartupError(f"{whole.model_type} is an encoder-decoder model; choose a decoder-only one")
    if has_code and not trust_remote_code:
        logger.warning("transformers' code runs this model. To run its own, pass --trust-remote-code")

    remote_code = has_code and trust_remote_code
    if _is_wrapped(whole, remote_code):
        whole.text_config = language_config(whole)
    text = whole.get_text_config(decoder=True)
    for part in (whole, text):  # or transformers would load the weights with other libraries' kernels
        for key in CONFIG_KEYS:
            vars(part).pop(key, None)
    if text.model_type in ("gemma3_text", "olmo3"):
        _nest_rope(text.rope_parameters)
    stated = (getattr(text, key, None) for key in _POSITION_KEYS)
    positions = next((value for value in stated if isinstance(value, int) and value > 0), max_total_tokens)
    if positions is None:
        raise StartupError("its config does not say how long a sequence may be; set --max-total-tokens")
    if rope_scaling:
        _scale_rope(text, rope_scaling, rope_factor)
        positions = int(positions * rope_factor)
    longest = min(positions, max_total_tokens or positions)
    return ModelConfig(folder, whole, remote_code, positions, longest, scheme)


def _is_wrapped(whole: Any, remote_code: bool) -> bool:
    return why_no_images(whole) is None or (whole.model_type in WRAPPERS and not remote_code)


def _read_json(folder: Path, trust_remote_code: bool) -> tuple[Any, bool, Scheme | None]:
    """The config, whether the model brings code of its own, and how it is quantized."""
    try:
        raw, _ = PreTrainedConfig.get_config_dict(folder)
        has_code = "AutoModelForCausalLM" in raw.get("auto_map", {})
        scheme = read_scheme(folder)
        if raw.get("model_type") not in CONFIG_MAPPING and not (has_code and trust_remote_code):
            raise StartupError(
                f"transformers does not know the model type {raw.get('model_type')!r}; "
                + ("--trust-remote-code runs the model's own code" if has_code else "try a newer version")
            )
        whole = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, KeyError, ImportError, StrictDataclassError) as error:
        raise StartupError(f"cannot read the model's config.json: {error}") from error
    return whole, has_code, scheme


def _read_gguf(path: Path) -> Any:
    file = open_gguf(path)
    try:
        return AutoConfig.for_model(**model_settings(file))
    except (ValueError, KeyError, StrictDataclassError) as error:
        raise file.refusal(str(error)) from error


def _nest_rope(rope: dict[str, Any]) -> None:
    """Settings for no kind of layer, as transformers 5.2 wrote OLMo 3's, are for those without a window.

    Later versions keep them and pass them over, which loses the YaRN.
    """
    if "full_attention" in rope:
        rope["full_attention"] |= {key: rope.pop(key) for key in list(rope) if not key.endswith("_attention")}


def _scale_rope(text: Any, kind: str, factor: float) -> None:
    rope = getattr(text, "rope_parameters", None) or {}
    if "rope_type" not in rope:
        reason = "a RoPE of its own in each kind of layer" if rope else "no RoPE"
        raise StartupError(f"this model has {reason}; drop --rope-scaling and --rope-factor")
    if rope["rope_type"] == "linear":
        undone = kind != "linear" or factor < rope["factor"]
    else:  # Hunyuan's dynamic RoPE is a fixed one, set by `alpha`
        undone = rope["rope_type"] not in ("default", "dynamic") or rope.get("alpha")
    if undone:
        raise StartupError(
            f"--rope-scaling and --rope-factor would undo this model's own {rope['rope_type']!r} "
            "scaling of RoPE; drop them"
        )
    text.rope_parameters = rope | {"rope_type": kind, "factor": factor}
