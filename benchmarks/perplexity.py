"""Perplexity of the fused decoder, plain and quantized, beside transformers in float32 and bfloat16.

The default text is the Python language reference that comes with the interpreter, in `pydoc_data`.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.results import markdown
from benchmarks.workloads import DEFAULT_MODEL, model_folder
from text_generation_server.distributed.group import RankGroup
from text_generation_server.kernels import Runtime, available_isas
from text_generation_server.models.config import read_config
from text_generation_server.models.decoder import BLOCK_TOKENS
from text_generation_server.models.fused.architecture import read_architecture
from text_generation_server.models.fused.decoder import FusedDecoder

WINDOW = 512

Model = Callable[[list[int]], torch.Tensor]


def stock(folder: Path, dtype: torch.dtype) -> Model:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].float()


def fused(folder: Path, isa: str, quantize: str | None) -> Model:
    decoder = FusedDecoder(
        folder,
        read_architecture(read_config(folder)),
        Runtime(isa, torch.get_num_threads()),
        RankGroup(0, 1, folder),
        step_tokens=WINDOW,
        cache_tokens=WINDOW,
        quantize=quantize,
    )
    return lambda tokens: decoder.forward([(0, tokens, range(WINDOW // BLOCK_TOKENS))], range(WINDOW))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", default=DEFAULT_MODEL)
    parser.add_argument("--cpu-kernels", default=available_isas()[0])
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens, spread over the text")
    parser.add_argument("--skip-bfloat16", action="store_true", help="which is slow on most processors")
    flags = parser.parse_args()
    folder = model_folder(flags.model_id)
    text = flags.text.read_text("utf-8-sig") if flags.text else "\n".join(dict.fromkeys(topics.values()))
    tokens = AutoTokenizer.from_pretrained(folder).encode(text, verbose=False)
    if len(tokens) < WINDOW * flags.windows:
        parser.error(f"the text has only {len(tokens)} tokens; ask for fewer --windows")

    models = {"transformers, float32": stock(folder, torch.float32)}
    if not flags.skip_bfloat16:
        models["transformers, bfloat16"] = stock(folder, torch.bfloat16)
    models["Default"] = fused(folder, flags.cpu_kernels, quantize=None)
    for quantize in ("int8", "int4"):
        models[f"`--quantize {quantize}`"] = fused(folder, flags.cpu_kernels, quantize)
    sums = {name: torch.zeros(2) for name in models}
    for window in range(flags.windows):
        start = len(tokens) * window // flags.windows
        some, exact = tokens[start : start + WINDOW], None
        for name, model in models.items():
            logprobs = model(some)[:-1].log_softmax(-1)
            exact = logprobs if exact is None else exact
            loss = -logprobs[range(WINDOW - 1), some[1:]].mean()
            divergence = (exact.exp() * (exact - logprobs)).sum(-1).mean()
            sums[name] += torch.stack([loss, divergence]) / flags.windows
    rows = [[name, f"{math.exp(loss):.3f}", f"{divergence:.1e}"] for name, (loss, divergence) in sums.items()]
    print(markdown(["", "Perplexity", "KL divergence from float32"], rows))


if __name__ == "__main__":
    main()
