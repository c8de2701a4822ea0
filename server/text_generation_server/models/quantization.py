"""Which quantization a folder of safetensors declares, and whether we read it.

Only what the tensors can't tell is kept. Their names, types and shapes say which layers are quantized and to
how many bits, so lists of targets, exceptions and overrides need no matching.
"""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from text_generation_proto.launch import StartupError

CONFIG_KEYS = ("quantization_config", "compression_config")
# Before config.json had a place for them, quantizers wrote their settings beside it.
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
    "dense",
)
_GPTQ_BITS = (2, 3, 4, 8)


@dataclass(frozen=True)
class Scheme:
    name: Literal["awq", "gptq", "compressed-tensors", "fp8", "mxfp4"]
    bits: tuple[int, ...] = ()  # that packed integers may have
    group_sizes: tuple[int, ...] = ()  # of inputs
    blocks: tuple[tuple[int, int], ...] = ()  # outputs and inputs that share a scale
    zeros_less_one: bool = False  # as in GPTQ's first format
    # Whether every layer must have zero points, and list the groups of its inputs.
    all_asymmetric: bool = False
    all_reordered: bool = False
    file_stem: str | None = None  # of the weights, if they aren't called "model"
    least_bits: int = 4  # that the settings give a weight


def read_scheme(folder: Path) -> Scheme | None:
    """None if the weights are plain, or in a GGUF file."""
    if not (path := folder / "config.json").exists():
        return None
    try:
        config = json.loads(path.read_bytes())
        for part in (config, config.get("text_config") or {}):
            for key in CONFIG_KEYS:
                if part.get(key):
                    return _scheme(part[key])
        for name, method in _SIDE_FILES.items():
            if (path := folder / name).exists():
                return _scheme({"quant_method": method} | json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, AttributeError, KeyError) as error:
        raise StartupError(f"cannot read the quantization settings in {path}: {error!r}") from error
    return None


def rounding_for(quantize: str | None, scheme: Scheme | None, is_gguf: bool = False) -> str | None:
    """What is left to do of `--quantize`. TGI's `awq` and `gptq` only say what the checkpoint is."""
    if quantize not in ("awq", "gptq"):
        if quantize and scheme:
            raise StartupError(
                f"the checkpoint is {scheme.name} already, and would lose more; leave --quantize out"
            )
        return quantize
    if is_gguf:
        raise StartupError(f"--quantize {quantize} is for safetensors, and this is a GGUF file; leave it out")
    if scheme is None:
        raise StartupError(
            f"--quantize {quantize} is for a checkpoint that {quantize.upper()} has quantized, and this is "
            "none; leave it out, or round the weights as they load with --quantize int4"
        )
    # llm-compressor stores what either algorithm gives as packed integers.
    if scheme.name != quantize and not (scheme.name == "compressed-tensors" and scheme.bits):
        raise StartupError(f"the checkpoint is {scheme.name}, not {quantize}; leave --quantize out")
    return None


def quantized_already(kind: str) -> StartupError:
    return StartupError(f"the file's weights are {kind} already, and would lose more; leave --quantize out")


def _scheme(settings: dict[str, Any]) -> Scheme:
    method = str(settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else None)).lower()
    for key in ("rotation", "rotation_config", "adapter", "is_marlin_format", "weight_scale_semantics"):
        if settings.get(key):
            raise _refusal(f"{method} with {key}")
    if method in ("fp8", "fbgemm_fp8"):
        block = settings.get("weight_block_size")
        return Scheme("fp8", blocks=(_block(block),) if block else (), least_bits=8)
    if method == "mxfp4":
        return Scheme("mxfp4", group_sizes=(32,))
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    if method in ("auto-round", "intel/auto-round"):
        _require("auto-round's data_type", settings.get("data_type", "int"), ("int", "int_sym", "int_asym"))
        layouts = {
            "auto_round": "gptq_v2",
            "auto_round:gptqmodel": "gptq_v2",
            "auto_round:auto_gptq": "gptq",
            "auto_round:gptq": "gptq",
            "auto_round:auto_awq": "gemm",
            "auto_round:awq": "gemm",
        }
        packing = settings.get("packing_format") or settings.get("backend") or "auto_round:auto_gptq"
        _require("auto-round's packing_format", packing, layouts)
        layout = layouts[packing]
        method = "awq" if layout == "gemm" else "gptq"
    elif method in ("awq", "gptq"):
        stated = (settings.get(key) for key in ("checkpoint_format", "version", "format"))
        layout = next((each.lower() for each in stated if each), "gemm" if method == "awq" else "gptq")
    else:
        raise _refusal(f"the quant_method {method!r}")

    bits = settings.get("bits", settings.get("w_bit", 4))
    sizes = tuple(_group_sizes(settings))
    if method == "awq":
        _require("AWQ's version", layout, ("gemm",))
        if settings.get("backend") == "llm-awq":
            raise _refusal("AWQ's backend 'llm-awq'")
        _require("AWQ with bits", bits, (4,))
        return Scheme("awq", (4,), sizes)
    _require("GPTQ's checkpoint_format", layout, ("gptq", "gptq_v2"))
    _require("GPTQ's pack_dtype", settings.get("pack_dtype", "int32"), ("int32",))
    _require("GPTQ with bits", bits, _GPTQ_BITS)
    reordered = bool(settings.get("desc_act") and sizes and not settings.get("static_groups"))
    return Scheme(
        "gptq",
        _GPTQ_BITS,
        sizes,
        zeros_less_one=layout == "gptq",
        all_reordered=reordered,
        file_stem=settings.get("model_file_base_name"),
        least_bits=bits,
    )


def _compressed_tensors(settings: dict[str, Any]) -> Scheme:
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    _require("compressed-tensors' sparsity format", sparsity, ("dense",))
    for transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        raise _refusal(f"compressed-tensors with {transform['type']} transforms")
    groups = list((settings.get("config_groups") or {}).values())
    for each in (settings, *groups):
        _require("compressed-tensors' format", each.get("format") or "dense", _COMPRESSED_FORMATS)
    weights = [group["weights"] for group in groups if group.get("weights")]
    for each in weights:
        _require("compressed-tensors' type", each.get("type", "int"), ("int", "float"))
        strategy = each.get("strategy") or "tensor"
        _require("compressed-tensors' strategy", strategy, ("tensor", "channel", "group", "block"))
    return Scheme(
        "compressed-tensors",
        tuple(int(each.get("num_bits", 8)) for each in weights if each.get("type", "int") == "int"),
        tuple(size for each in weights for size in _group_sizes(each)),
        tuple(_block(each["block_structure"]) for each in weights if each.get("block_structure")),
        all_asymmetric=not any(each.get("symmetric", True) for each in weights),
        all_reordered=all(each.get("actorder") in (True, "group", "dynamic") for each in weights),
        least_bits=min((int(each.get("num_bits", 8)) for each in weights), default=8),
    )


def _group_sizes(settings: dict[str, Any]) -> Iterator[int]:
    overrides = settings.get("dynamic") or settings.get("extra_config")
    for each in (settings, *(overrides.values() if isinstance(overrides, dict) else ())):
        size = (each.get("group_size") or each.get("q_group_size")) if each else None
        if size and size > 0:
            yield int(size)


def _block(stated: Any) -> tuple[int, int]:
    outputs, inputs = map(int, stated.split("x") if isinstance(stated, str) else stated)
    if min(outputs, inputs) < 1:
        raise ValueError(f"{stated} is no size of a block")
    return outputs, inputs


def _require(what: str, value: object, known: Collection[object]) -> None:
    if value not in known:
        raise _refusal(f"{what} {value!r}")


def _refusal(what: str) -> StartupError:
    return StartupError(
        f"{what} is not supported; choose the model in AWQ (GEMM), GPTQ, compressed-tensors "
        "(W4A16, W8A8, FP8), FP8, MXFP4 or GGUF, or unquantized"
    )
