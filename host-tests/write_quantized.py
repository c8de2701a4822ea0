"""Has each format's own library quantize a small model, and dequantize it again as the oracle.

usage: write_quantized.py FOLDER [NAME ...]. Each checkpoint gets an `oracle.pt` of its quantized matrices.
"""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tiny_models import save_tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 640, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32}
CALIBRATION = torch.randint(3, 512, (8, 128), generator=torch.Generator().manual_seed(0))


def llm_compressor(source, folder, ignore=("lm_head",), **settings):
    from compressed_tensors.compressors import ModelCompressor
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = AutoModelForCausalLM.from_pretrained(source)
    if "scheme" in settings:
        settings["targets"] = "Linear"
    data = Dataset.from_dict({"input_ids": CALIBRATION.tolist()})
    recipe = QuantizationModifier(ignore=list(ignore), **settings)
    oneshot(model=model, processor=AutoTokenizer.from_pretrained(source), recipe=recipe, dataset=data)
    model.save_pretrained(folder, save_compressed=True)
    ModelCompressor.from_pretrained_model(model).decompress_model(model)
    return {
        name: layer.weight.data for name, layer in model.named_modules() if hasattr(layer, "weight_scale")
    }


def gptq_model(source, folder, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    model = GPTQModel.load(str(source), QuantizeConfig(offload_to_disk=False, device="cpu", **settings))
    model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in CALIBRATION.tolist()])
    model.save(str(folder))
    saved = GPTQModel.load(str(folder), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16).model
    return {
        name: layer.dequantize_weight().T
        for name, layer in saved.named_modules()
        if hasattr(layer, "qweight")
    }


def auto_round(source, folder, format, **settings):
    from auto_round import AutoRound

    rounder = AutoRound(str(source), iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
    _, written = rounder.quantize_and_save(str(folder / "export"), format=format)
    shutil.copytree(written if isinstance(written, str) else written[0], folder, dirs_exist_ok=True)
    shutil.rmtree(folder / "export")
    from transformers import AutoRoundConfig

    config = AutoRoundConfig(backend="torch")
    saved = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=torch.float16)
    return {name: weights_of(layer) for name, layer in saved.named_modules() if hasattr(layer, "qweight")}


def weights_of(layer):
    layer.bias = None
    return layer(torch.eye(getattr(layer, "infeatures", None) or layer.in_features, dtype=torch.float16)).T


def auto_awq(source, folder, group_size):
    """Its rounding, packer and config. The search for scales needs a GPU, and changes no format."""
    from types import SimpleNamespace

    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, oracle = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16), {}
    settings = SimpleNamespace(group_size=group_size, zero_point=True, w_bit=4)
    for name, layer in list(model.model.layers.named_modules(prefix="model.layers")):
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(
                settings, layer.weight.data
            )
            packed = WQLinear_GEMM.from_linear(layer, 4, group_size, False, scales.T.contiguous(), zeros.T)
            model.set_submodule(name, packed)
            oracle[name] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, group_size).T
    save_plain(source, folder, model.state_dict(), AwqConfig(q_group_size=group_size).to_transformers_dict())
    return oracle


def fine_grained_fp8(source, folder):
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config, oracle = FineGrainedFP8Config(), {}
    quantizer, tensors = SimpleNamespace(quantization_config=config), load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight") and len(tensors[name]) % 128 == 0]:
        tensors |= Fp8Quantize(quantizer).convert({name: [tensors[name]]})
        parts = {"weight": [tensors[name]], "weight_scale_inv": [tensors[f"{name}_scale_inv"]]}
        (values,) = Fp8Dequantize(quantizer).convert(parts, full_layer_name=name).values()
        oracle[name.removesuffix(".weight")] = values[0] if isinstance(values, list) else values
    save_plain(source, folder, tensors, config.to_dict())
    return oracle


def save_plain(source, folder, tensors, settings):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    save_file({name: value.contiguous() for name, value in tensors.items()}, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))


def integers(targets, **weights):
    return {"targets": targets, "weights": {"type": "int", "num_bits": 4} | weights}


MIXED = {
    "a": integers(["re:.*(q|o|gate)_proj"], group_size=32, symmetric=False),
    "b": integers(["re:.*(k|up)_proj", "lm_head"], group_size=64),
    "c": integers(["re:.*v_proj"], num_bits=8, strategy="channel"),
    "d": integers(["re:.*0.mlp.down_proj"], strategy="channel", symmetric=False),
    "e": integers(["Embedding"], group_size=32),
}
PRESETS = (
    "W4A16",
    "W4A16_ASYM",
    "W8A16",
    "W8A8",
    "W3A16",
    "W6A16",
    "MXFP4A16",
    "FP8",
    "FP8_DYNAMIC",
    "FP8_BLOCK",
)
DYNAMIC = {r"-:.*0\.self_attn\.k_proj": {}, r"+:.*1\.mlp\..*": {"bits": 8, "group_size": 32}}
WRITERS = {
    **{f"compressed-{scheme}": partial(llm_compressor, scheme=scheme) for scheme in PRESETS},
    "compressed-mixed": partial(llm_compressor, ignore=(), config_groups=MIXED),
    "gptq-act-order": partial(gptq_model, bits=4, group_size=128, desc_act=True),
    "gptq-asymmetric": partial(gptq_model, bits=4, group_size=32, desc_act=True, sym=False),
    "gptq-v2": partial(gptq_model, bits=4, group_size=64, sym=False, format="gptq_v2"),
    "gptq-8-bits": partial(gptq_model, bits=8, group_size=-1, act_group_aware=False),
    "gptq-3-bits": partial(gptq_model, bits=3, group_size=128, sym=False),
    "gptq-2-bits": partial(gptq_model, bits=2, group_size=32, sym=False),
    "gptq-dynamic": partial(gptq_model, bits=4, group_size=128, desc_act=True, dynamic=DYNAMIC),
    "auto-round": partial(auto_round, format="auto_round"),
    "auto-round-asymmetric": partial(auto_round, format="auto_round", sym=False),
    "auto-round-v2": partial(auto_round, format="auto_round:gptqmodel", sym=False),
    "awq-128": partial(auto_awq, group_size=128),
    "awq-64": partial(auto_awq, group_size=64),
    "fp8-blocks": fine_grained_fp8,
}

if __name__ == "__main__":
    root = Path(sys.argv[1])
    plain = save_tiny_model(root / "plain", "llama-biases", **SIZES, **HEADS)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(plain)
    for name in sys.argv[2:] or WRITERS:
        torch.save(WRITERS[name](plain, root / name), root / name / "oracle.pt")
