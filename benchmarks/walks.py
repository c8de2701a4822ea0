"""Random walks with tight budgets through the masks of MaskBench's schemas, checked by `jsonschema`.

It also feeds each valid instance with a budget of exactly its length, which closing should leave alone.
"""

import argparse
import gc
import json
import lzma
import random
import time
from collections import Counter
from pathlib import Path

import jsonschema
import numpy as np
from transformers import AutoTokenizer

from benchmarks.workloads import DEFAULT_MODEL
from text_generation_server.grammar import Grammar, GrammarError, Vocabulary, compile_grammar
from text_generation_server.grammar.internal import Closer, least_budget, walk

SPARE_TOKENS = (0, 4, 16, 64)
FORMATS = jsonschema.Draft202012Validator.FORMAT_CHECKER


def stays_untouched(grammar: Grammar, tokens: list[int], seconds: list[float]) -> bool:
    matcher = grammar.matcher()
    closer = Closer(matcher, len(tokens))
    for token in tokens:
        start = time.perf_counter()
        replaced = not closer.fits(token) and closer.way_out() is not None
        closer.advance(token)
        seconds.append(time.perf_counter() - start)
        if replaced:
            return False
        matcher.accept_tokens([token])
    return True


def fault_in(schema: object, text: str) -> str | None:
    def without_repeats(pairs: list) -> dict:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("a key is repeated")
        return dict(pairs)

    validator = jsonschema.validators.validator_for(schema)(schema, format_checker=FORMATS)
    try:
        validator.validate(json.loads(text, object_pairs_hook=without_repeats))
    except (ValueError, jsonschema.ValidationError) as error:
        return str(error).partition("\n")[0][-200:]
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="maskbench.jsonl.xz")
    parser.add_argument("--sample", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    vocabulary, rng = Vocabulary.from_tokenizer(tokenizer), random.Random(options.seed)
    with lzma.open(options.data) as file:
        cases = [json.loads(line) for line in rng.sample(list(file), options.sample)]

    def pick(allowed):
        return int(rng.choice(allowed[:100] if rng.random() < 0.6 else allowed))  # low ids are single bytes

    gc.freeze()  # or collections would walk the data
    counts, seconds = Counter(), []
    for case in cases:
        try:
            grammar = compile_grammar({"type": "json", "value": case["schema"]}, vocabulary)
        except GrammarError:
            counts["schemas refused"] += 1
            continue
        if (least := least_budget(grammar)) is None:
            counts["schemas with no known ending"] += 1
            print(case["name"], "has no known ending")
            continue
        for spare in SPARE_TOKENS:
            try:
                text = walk(grammar, least + spare, pick)
                fault = "the budget ran out" if text is None else fault_in(case["schema"], text)
                outcome = "incomplete" if text is None else "invalid" if fault else "valid"
            except GrammarError as error:
                fault, outcome = str(error), "dead end"
            except Exception as error:  # such as a pattern that Python can't read
                fault, outcome = repr(error)[:200], "unchecked"
            counts[f"walks {outcome}"] += 1
            if fault:
                print(case["name"], outcome, ascii(fault))
        for test in case.get("tests", ()):
            tokens = tokenizer.encode(json.dumps(test["data"], ensure_ascii=False), add_special_tokens=False)
            if test["valid"] and grammar.matcher().accept_tokens([*tokens, tokenizer.eos_token_id]):
                counts[
                    "instances " + ("untouched" if stays_untouched(grammar, tokens, seconds) else "steered")
                ] += 1

    for name, count in sorted(counts.items()):
        print(f"{name}: {count}")
    if seconds:
        p50, p99, most = np.percentile(seconds, [50, 99, 100]) * 1e6
        print(f"Closing costs {p50:.0f} µs a token at p50, {p99:.0f} µs at p99 and {most:.0f} µs at most.")


if __name__ == "__main__":
    main()
