"""An adapter_config.json: which layers it targets, and with what rank and scale."""

import json
import math
import re
from typing import Any, TypeVar

from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError

_T = TypeVar("_T")

# These matter only in training, or only together with a setting that is checked. A and B have the same
# shapes with `fan_in_fan_out` as without, and tied ones are saved for both of their layers.
_IGNORED = {"peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"}
_IGNORED |= {"lora_dropout", "runtime_config", "merge_weights", "megatron_core", "qalora_group_size"}
_IGNORED |= {"astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"}
_IGNORED |= {"fan_in_fan_out", "ensure_weight_tying"}
_IGNORED |= {"model_type", "lorap_lr_ratio", "lorap_emb_lr", "lora_dtype"}  # Cloudflare's and ms-swift's
_NOTES = "unsloth_"  # so begin the keys that say how Unsloth trained it
# Any other is left to the tensors, as published adapters of causal models have SEQ_2_SEQ_LM or a misspelling.
_OTHER_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")

_CHOICES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none", None),
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_MEANINGS = {
    "peft_type": "only LoRA is served",
    "task_type": "it is not for a causal language model",
    "bias": "trained biases are not served",
    "lora_bias": "trained biases are not served",
    "init_lora_weights": "that changes the base weights (peft can convert some such adapters to plain LoRA)",
    "use_dora": "DoRA is not served",
    "alora_invocation_tokens": "activated LoRA is not served",
    "modules_to_save": "whole trained modules are not served",
    "trainable_token_indices": "trained tokens are not served",
    "target_parameters": "adapters on experts and other bare parameters are not served",
}
_UNKNOWN = "this server does not apply that setting (delete it if it matters only in training)"
MERGE = "merge the adapter into the model, and serve that"


class Unfit(Exception):
    """Why an adapter can't be applied exactly."""


class Settings(BaseModel, frozen=True):
    """The methods take a module's name as it was in training, and match it as peft does."""

    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, FiniteFloat] = {}
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] = []
    layers_to_transform: int | list[int] = []
    layers_pattern: str | list[str] = []

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool | None:
        """None where peft chose the targets itself, so that only the tensors tell."""
        targets = self.target_modules
        if _is_among(module, self.exclude_modules):
            return False
        if targets is None or (isinstance(targets, str) and targets.lower() == "all-linear"):
            return None
        if isinstance(targets, str) or module in targets:
            return _is_among(module, targets)
        return _is_among(module, targets) and self._is_in_chosen_layer(module)

    def _is_in_chosen_layer(self, module: str) -> bool:
        if not (chosen := _listed(self.layers_to_transform)):
            return True
        lists = [rf"(?:^|.*?\.){name}" for name in _listed(self.layers_pattern or [])] or [r".*?\.[^.]*"]
        matches = filter(None, (re.match(rf"{each}\.(?P<layer>\d+)\.", module) for each in lists))
        return (match := next(matches, None)) is not None and int(match["layer"]) in chosen


def parse_settings(raw: Any) -> Settings:
    if not isinstance(raw, dict) or "peft_type" not in raw:
        raise Unfit("its adapter_config.json has no peft_type")
    for key in sorted(
        raw.keys() - _IGNORED - Settings.model_fields.keys(), key=lambda k: (k != "peft_type", k)
    ):
        if not _is_served(key, raw[key]):
            meaning = _MEANINGS.get(key, _UNKNOWN)
            raise Unfit(f"it has {key}={json.dumps(raw[key])[:200]}, and {meaning}; {MERGE}")
    try:
        return Settings.model_validate({key: value for key, value in raw.items() if value is not None})
    except ValidationError as error:
        fault = error.errors()[0]
        raise Unfit(f"its {fault['loc'][0]} is not valid: {fault['msg']}") from error


def _is_served(key: str, value: Any) -> bool:
    if key == "task_type":
        return value not in _OTHER_TASKS
    if key in _CHOICES:
        return value in _CHOICES[key]
    return key.startswith(_NOTES) or value is False or value in (None, "", [], {})


def _by_pattern(values: dict[str, _T], module: str, default: _T) -> _T:
    matching = (value for pattern, value in values.items() if re.match(rf"(.*\.)?({pattern})$", module))
    return next(matching, values.get(module, default))


def _is_among(module: str, modules: str | list[str]) -> bool:
    if isinstance(modules, str):
        return bool(re.fullmatch(modules, module))
    return any(f".{module}".endswith(f".{each}") for each in modules)


def _listed(value: _T | list[_T]) -> list[_T]:
    return value if isinstance(value, list) else [value]
