"""Perplexity of the fused decoder, plain and quantized, beside transformers and llama.cpp.

The default text is the Python language reference that comes with the interpreter, in `pydoc_data`.
"""

import argparse
import json
import math
import subprocess
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.results import markdown
from benchmarks.workloads import DEFAULT_MODEL, model_folder
from text_generation_server.distributed.group import RankGroup
from text_generation_server.kernels import Runtime, available_isas
from text_generation_server.models.config import read_config
from text_generation_server.models.decoder import BLOCK_TOKENS, Span
from text_generation_server.models.fused.decoder import FusedDecoder
from text_generation_server.models.fused.families import read_architecture

WINDOW = 512

Logits = Iterator[torch.Tensor]  # of each window


def stock(folder: Path, dtype: torch.dtype, windows: list[list[int]]) -> Logits:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)
    for tokens in windows:
        yield model(torch.tensor([tokens])).logits[0].float()


def fused(folder: Path, isa: str, quantize: str | None, windows: list[list[int]]) -> Logits:
    decoder = FusedDecoder(
        folder,
        read_architecture(read_config(folder)),
        Runtime(isa, torch.get_num_threads()),
        RankGroup(0, 1, folder),
        step_tokens=WINDOW,
        cache_tokens=WINDOW,
        quantize=quantize,
    )
    for tokens in windows:
        yield decoder.forward([Span(0, tokens, range(WINDOW // BLOCK_TOKENS))], range(WINDOW))


def llama_cpp(python: Path, file: Path, windows: list[list[int]]) -> Logits:
    command = [python, Path(__file__).with_name("llama_cpp_logits.py"), file, str(WINDOW)]
    done = subprocess.run(command, input=json.dumps(windows).encode(), stdout=subprocess.PIPE, check=True)
    yield from torch.frombuffer(bytearray(done.stdout), dtype=torch.float32).view(len(windows), WINDOW, -1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", default=DEFAULT_MODEL)
    parser.add_argument("--cpu-kernels", default=available_isas()[0])
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens, spread over the text")
    parser.add_argument(
        "--quantized", type=Path, nargs="+", default=[], help="files or folders of that model"
    )
    parser.add_argument("--llama-cpp", type=Path, metavar="PYTHON", help="one that has llama-cpp-python")
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="WORD", help="the rows that hold one of these"
    )
    flags = parser.parse_args()
    folder = model_folder(flags.model_id)
    text = flags.text.read_text("utf-8-sig") if flags.text else "\n".join(dict.fromkeys(topics.values()))
    tokens = AutoTokenizer.from_pretrained(folder).encode(text, verbose=False)
    if len(tokens) < WINDOW * flags.windows:
        parser.error(f"the text has only {len(tokens)} tokens; ask for fewer --windows")

    windows = [tokens[len(tokens) * n // flags.windows :][:WINDOW] for n in range(flags.windows)]

    models = {
        "transformers, bfloat16": partial(stock, folder, torch.bfloat16),
        "Default": partial(fused, folder, flags.cpu_kernels, None),
    }
    for quantize in ("int8", "int4"):
        models[f"`--quantize {quantize}`"] = partial(fused, folder, flags.cpu_kernels, quantize)
    for path in flags.quantized:
        models[path.name] = partial(fused, path, flags.cpu_kernels, None)
        if flags.llama_cpp and path.is_file():
            models[f"{path.name} in llama.cpp"] = partial(llama_cpp, flags.llama_cpp, path)

    exact = list(stock(folder, torch.float32, windows))
    rows = [["transformers, float32", *_scores(windows, exact, exact)]]
    for name, model in models.items():
        if any(word in name for word in flags.only):
            rows.append([name, *_scores(windows, exact, model(windows))])
    print(markdown(["", "Perplexity", "KL divergence from float32"], rows))


def _scores(windows: list[list[int]], exact: list[torch.Tensor], found: Iterable[torch.Tensor]) -> list[str]:
    loss = divergence = 0.0
    for tokens, *logits in zip(windows, exact, found, strict=True):
        wanted, logprobs = (each[:-1].log_softmax(-1) for each in logits)
        loss -= logprobs[range(WINDOW - 1), tokens[1:]].mean().item()
        divergence += (wanted.exp() * (wanted - logprobs)).sum(-1).mean().item()
    return [f"{math.exp(loss / len(windows)):.3f}", f"{divergence / len(windows):.2e}"]


if __name__ == "__main__":
    main()
