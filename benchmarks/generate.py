"""What a grammar costs inside transformers' `generate`: our logits processor, outlines and xgrammar.

A processor's own time is taken around each call, and set against the rest of the same `generate`. That
is steadier than two runs side by side. Libraries that are not installed are left out, by name.
"""

import argparse
import importlib.metadata
import json
import random
import statistics
import sys
import time

import jsonschema
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from text_generation_server.integrations.transformers import GrammarLogitsProcessor

_WORDS = "account balance city colour country date height kind level name owner price rank size title weight"
_FIELDS = [
    {"type": "boolean"},
    {"type": "integer", "minimum": 0, "maximum": 999},
    {"enum": ["low", "medium", "high"]},
    {"type": "string", "maxLength": 24},
]
_NEW_TOKENS = 200


def new_schema(rng):
    keys = rng.sample([f"{a}_{b}" for a in _WORDS.split() for b in _WORDS.split() if a != b], 8)
    properties = dict(zip(keys, _FIELDS * 2, strict=True))
    return {"type": "object", "properties": properties, "required": keys, "additionalProperties": False}


def ours(model, tokenizer, budget=_NEW_TOKENS):
    def compile_schema(schema):
        grammar = {"type": "json", "value": schema, "on_length": "close"}
        return GrammarLogitsProcessor(grammar, tokenizer, max_new_tokens=budget)

    return compile_schema


def with_outlines(model, tokenizer):
    import outlines
    from outlines.backends.outlines_core import OutlinesCoreBackend

    backend = OutlinesCoreBackend(outlines.from_transformers(model, tokenizer))
    return lambda schema: backend.get_json_schema_logits_processor(json.dumps(schema))


def with_xgrammar(model, tokenizer):
    import xgrammar
    from xgrammar.contrib.hf import LogitsProcessor

    tokens = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=model.config.vocab_size)
    compiler = xgrammar.GrammarCompiler(tokens)
    return lambda schema: LogitsProcessor(compiler.compile_json_schema(schema, any_whitespace=False))


class Timed:
    def __init__(self, processor):
        self.processor, self.seconds, self.steps = processor, 0.0, 0

    def __call__(self, input_ids, scores):
        start = time.perf_counter()
        scores = self.processor(input_ids, scores)
        self.seconds, self.steps = self.seconds + time.perf_counter() - start, self.steps + 1
        return scores


def measure(model, tokenizer, compile_schema, schema, rows):
    """Seconds to compile, seconds of the processor and of the rest for a step, and the valid answers."""
    start = time.perf_counter()
    timed = Timed(compile_schema(schema))
    compiled = time.perf_counter() - start
    chats = [[{"role": "user", "content": f"Describe shop {row} as JSON."}] for row in range(rows)]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    start = time.perf_counter()
    output = model.generate(**inputs, logits_processor=[timed], max_new_tokens=_NEW_TOKENS, do_sample=False)
    rest = time.perf_counter() - start - timed.seconds
    texts = tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return compiled, timed.seconds / timed.steps, rest / timed.steps, sum(_is_valid(t, schema) for t in texts)


def _is_valid(text, schema):
    try:
        jsonschema.validate(json.loads(text), schema)
    except (ValueError, jsonschema.ValidationError) as error:
        print("Invalid:", str(error).partition("\n")[0][:200], file=sys.stderr)
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schemas", type=int, default=3)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8])
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    libraries = {"Ours": ours, "Ours, without max_new_tokens": lambda *both: ours(*both, budget=None)}
    for name, set_up in (("outlines", with_outlines), ("xgrammar", with_xgrammar)):
        try:
            libraries[f"{name} {importlib.metadata.version(name)}"] = set_up
        except importlib.metadata.PackageNotFoundError:
            print(f"{name} is not installed")

    rng, compilers = random.Random(0), {}
    for name, set_up in libraries.items():
        start = time.perf_counter()
        compilers[name] = set_up(model, tokenizer)
        compilers[name]({"type": "boolean"})
        print(f"{name}: {time.perf_counter() - start:.2f} s to import and to read the tokenizer")
    print("| Processor | Rows | Compile, ms | A step, ms | Model's step, ms | Added | Valid |")
    print("|---" * 7 + "|")
    for rows in options.rows:
        results = {name: [] for name in compilers}
        for _ in range(options.schemas):
            for name, compile_schema in compilers.items():  # no schema comes twice, so no cache helps
                results[name].append(measure(model, tokenizer, compile_schema, new_schema(rng), rows))
        for name, runs in results.items():
            compiled, own, rest = (1000 * statistics.median(run[i] for run in runs) for i in range(3))
            valid = f"{sum(run[3] for run in runs)} of {rows * len(runs)}"
            print(
                f"| {name} | {rows} | {compiled:.1f} | {own:.2f} | {rest:.1f} | {own / rest:.1%} | {valid} |"
            )


if __name__ == "__main__":
    main()
