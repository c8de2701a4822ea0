"""Quantizes a tiny model's folder, one code at a time. host-tests/ has the formats' own writers."""

import json
import re
import shutil
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM


def words(codes, bits):
    """Each row as a stream of bits, in int32."""
    stream = (np.asarray(codes)[..., None].astype(int) >> np.arange(bits) & 1).reshape(len(codes), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, 1, "little")).view(np.int32))


@dataclass
class Integers:
    layout: str  # "awq", "gptq", "gptq_v2", "pack-quantized" or "int-quantized"
    bits: int = 4
    group: int = 128
    symmetric: bool = False
    act_order: bool = False
    scale_type: torch.dtype = torch.float16

    @property
    def config(self):
        if self.layout == "awq":
            return {"quant_method": "awq", "bits": 4, "group_size": self.group, "version": "gemm"}
        if "gptq" in self.layout:
            sizes = {"bits": self.bits, "group_size": self.group, "desc_act": self.act_order}
            return {"quant_method": "gptq", "checkpoint_format": self.layout} | sizes
        weights = {"num_bits": self.bits, "group_size": self.group, "symmetric": self.symmetric}
        weights["actorder"] = "group" if self.act_order else "weight"
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        return {"quant_method": "compressed-tensors", "format": self.layout, "config_groups": groups}

    def __call__(self, weight):
        """The layer's tensors, and the weights that they mean."""
        inputs, middle, rng = weight.shape[1], 1 << self.bits - 1, np.random.default_rng(weight.shape[1])
        groups = np.arange(inputs) // (self.group if self.group > 0 else inputs)
        groups = rng.permutation(groups) if self.act_order else groups
        peaks = torch.stack([weight[:, groups == each].abs().amax(1) for each in np.unique(groups)], 1)
        scales = (peaks / middle).to(self.scale_type)
        zeros = torch.full(scales.shape, middle)
        if not self.symmetric:
            zeros += torch.from_numpy(rng.integers(-1, 2, scales.shape))
        wide = scales.float()[:, groups]
        codes = ((weight / wide).round() + zeros[:, groups]).clamp(0, 2 * middle - 1).long()
        return self._stored(codes, scales, zeros, groups), (codes - zeros[:, groups]) * wide

    def _stored(self, codes, scales, zeros, groups):
        bits, order, middle = self.bits, torch.from_numpy(groups).int(), 1 << self.bits - 1
        if self.layout == "awq":
            outputs = np.arange(len(codes)).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
            return {
                "qweight": words(codes[outputs].T, 4),
                "qzeros": words(zeros[outputs].T, 4),
                "scales": scales.T,
            }
        if "gptq" in self.layout:
            zeros = words(zeros.T - int(self.layout == "gptq"), bits)
            return {"qweight": words(codes, bits).T, "qzeros": zeros, "scales": scales.T, "g_idx": order}
        if self.layout == "pack-quantized":
            tensors, zeros = {"weight_packed": words(codes, bits)}, words(zeros.T, bits).T
        else:
            tensors, zeros = {"weight": (codes - middle).char()}, (zeros - middle).char()
        tensors |= {} if self.symmetric else {"weight_zero_point": zeros}
        return tensors | {"weight_scale": scales} | ({"weight_g_idx": order} if self.act_order else {})


@dataclass
class Fp8:
    cell: str  # that shares a scale: "tensor", "row" or "block"

    @property
    def config(self):
        if self.cell == "row":
            return {"quant_method": "fbgemm_fp8"}
        return {"quant_method": "fp8", "weight_block_size": [48, 128] if self.cell == "block" else None}

    def __call__(self, weight):
        height, width = {"tensor": weight.shape, "row": (1, weight.shape[1]), "block": (48, 128)}[self.cell]
        scales = torch.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0] / 448
        wide = torch.kron(scales, torch.ones(height, width))[: len(weight), : weight.shape[1]]
        codes = (weight / wide).to(torch.float8_e4m3fn)
        name = "weight_scale_inv" if self.cell == "block" else "weight_scale"
        return {
            "weight": codes,
            name: scales[0, 0] if self.cell == "tensor" else scales,
        }, codes.float() * wide


def save_quantized(source, folder, quantizer, exceptions=None):
    """Gives all weights as they now are. `exceptions` has another quantizer, or None, by part of a name."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    weights = {name: value.float() if value.is_floating_point() else value for name, value in tensors.items()}
    for name, value in weights.items():
        usual = quantizer if ".layers." in name and not re.search(r"vision|gate.weight", name) else None
        chosen = next((other for part, other in (exceptions or {}).items() if part in name), usual)
        if chosen and value.ndim == 2:
            del tensors[name]
            stored, weights[name] = chosen(value)
            tensors |= {name.removesuffix("weight") + part: each for part, each in stored.items()}
    save_file({name: value.contiguous() for name, value in tensors.items()}, folder / "model.safetensors")
    change_config(folder, quantization_config=quantizer.config)
    return weights


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def stock_logits(source, weights, tokens):
    """Of the model in `source` with other weights, in float32."""
    config = AutoConfig.from_pretrained(source)
    model_class = AutoModelForCausalLM._model_mapping[type(config)]
    model = model_class.from_pretrained(None, config=config, state_dict=dict(weights), dtype=torch.float32)
    return model.requires_grad_(False)(torch.tensor([tokens])).logits[0].numpy()
