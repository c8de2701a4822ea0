"""Counts the grammars that compile and then fail, on walks through MaskBench's schemas and random grammars.

A walk follows a valid instance, strays from it, or picks tokens at random from the start. It stays in strings
for long and opens optional members. The tokens depend only on the seed and the masks.
"""

import argparse
import json
import lzma
import random
import re
import signal
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from time import thread_time
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from benchmarks.random_grammars import random_grammar
from benchmarks.workloads import DEFAULT_MODEL
from text_generation_server.grammar import GrammarError, Matcher, Vocabulary, compile_grammar

WALKS = ((0.4, 60), (0.03, 40))  # the chance to move on from a value, and the number of tokens
INSTANCE_TOKENS = 200
DETOURS, DETOUR_TOKENS = 3, 10  # from an instance
KEYS_TRIED = 20
SLOWEST = 10
COMPILE_SECONDS = 20  # the server's default


class Walker:
    def __init__(self, model: str, patience: float) -> None:
        self._tokenizer = Tokenizer.from_pretrained(model)
        self.vocabulary = Vocabulary.from_tokenizer(self._tokenizer, eos_token_ids=0)
        self._row = np.empty((self.vocabulary.size + 31) // 32, np.int32)
        self._onward = self._mask(rb' ?["{\[,:]|",|":')
        self._staying = self._mask(rb'[^"}\]]*[^"}\]\s]')
        self._bytes = self._mask(rb"[^\s]")
        self._any = self._mask(rb".+")
        self._patience = patience
        self.slowest = self._deadline = 0.0

    def try_out(self, case: dict[str, Any], rng: random.Random) -> None:
        """Raises GrammarError if a matcher does, and TimeoutError when the walks have taken long enough."""
        signal.setitimer(signal.ITIMER_VIRTUAL, COMPILE_SECONDS)
        try:
            grammar = compile_grammar(case["grammar"], self.vocabulary)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        self._deadline = thread_time() + self._patience
        keys = list(dict.fromkeys(_keys(case["grammar"]["value"])))
        for instance in case["instances"][:1]:
            matcher, tokens = grammar.matcher(), self._encode(instance)[:INSTANCE_TOKENS]
            detours = rng.choices(range(len(tokens)), k=DETOURS)
            for place, token in enumerate(tokens):
                self._fill(matcher)
                if place in detours:
                    self._wander(matcher.copy(), 0, DETOUR_TOKENS, [], rng)
                if not matcher.accept_tokens([token]):
                    break
        for chance, length in WALKS:
            self._wander(grammar.matcher(), chance, length, keys, rng)

    def _wander(
        self, matcher: Matcher, chance: float, length: int, keys: list[str], rng: random.Random
    ) -> None:
        for _ in range(length):
            self._fill(matcher)
            liked = self._onward if rng.random() < chance else rng.choice([self._bytes, *[self._staying] * 3])
            for mask in (liked, self._onward, self._any):
                if len(words := (allowed := self._row & mask).nonzero()[0]):
                    break
            else:
                return
            word = int(rng.choice(words))
            bits = int(allowed[word])
            token = 32 * word + rng.choice([bit for bit in range(32) if bits >> bit & 1])
            if not matcher.accept_tokens([token]):
                raise GrammarError("a token of the mask was refused")
            if self.vocabulary.token_bytes[token].endswith(b'"') and keys and rng.random() < 0.8:
                tried = rng.sample(keys, min(len(keys), KEYS_TRIED))
                any(matcher.accept_tokens(self._encode(key, slice(1, None), ":")) for key in tried)

    def _fill(self, matcher: Matcher) -> None:
        if (start := thread_time()) > self._deadline:
            raise TimeoutError
        try:
            matcher.fill_bitmask(self._row)
        finally:
            self.slowest = max(self.slowest, thread_time() - start)

    def _encode(self, value: object, part: slice = slice(None), suffix: str = "") -> list[int]:
        text = json.dumps(value, ensure_ascii=False)[part] + suffix
        return self._tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False).ids

    def _mask(self, pattern: bytes) -> np.ndarray:
        bits = np.zeros(32 * len(self._row), bool)
        matches = re.compile(pattern, re.DOTALL).fullmatch
        bits[: self.vocabulary.size] = [bool(matches(data)) for data in self.vocabulary.token_bytes]
        bits[list(self.vocabulary.special_token_ids)] = False
        return np.packbits(bits, bitorder="little").view(np.int32)


def _refuse(*_: object) -> None:
    raise GrammarError(f"compiling it takes more than {COMPILE_SECONDS} s")


def _keys(schema: object) -> Iterator[str]:
    if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
        yield from schema["properties"]
    if isinstance(schema, dict | list):
        for part in schema.values() if isinstance(schema, dict) else schema:
            yield from _keys(part)


def cases(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for seed in range(options.seed, options.seed + options.random):
        yield {"name": f"random-{seed}", "grammar": random_grammar(seed), "instances": []}
    if options.data:
        with lzma.open(options.data) as file:
            for case in map(json.loads, islice(file, 0, None, options.every)):
                grammar = {"type": "json", "value": case["schema"]}
                instances = [test["data"] for test in case.get("tests", ()) if test["valid"]]
                yield {"name": case["name"], "grammar": grammar, "instances": instances}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="maskbench.jsonl.xz")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth schema")
    parser.add_argument("--random", type=int, default=0, help="how many random grammars to try")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="whose tokenizer to use")
    parser.add_argument("--patience", type=float, default=2, help="seconds after which walks are cut short")
    parser.add_argument("--log", type=Path, help="write each grammar's outcome here, as JSON lines")
    parser.add_argument("--slowest", type=Path, metavar="FILE", help="write them for `neighbours --grammars`")
    options = parser.parse_args()
    signal.signal(signal.SIGVTALRM, _refuse)
    walker, counts = Walker(options.model, options.patience), Counter[str]()
    slowest: list[tuple[float, str, Any]] = []
    for case in cases(options):
        name, walker.slowest, outcome, reason, start = case["name"], 0, "passed", "", thread_time()
        try:
            walker.try_out(case, random.Random(f"{options.seed} {name}"))
        except TimeoutError:
            outcome = "cut short"
        except GrammarError as error:
            outcome, reason = "failed later" if walker.slowest else "refused", str(error)
        counts[outcome] += 1
        slowest = sorted([*slowest, (walker.slowest, name, case["grammar"])], key=lambda s: s[0])[-SLOWEST:]
        if outcome == "failed later":
            print(f"{name}: {reason}", flush=True)
        if options.log:
            with options.log.open("a") as log:
                times = {"slowest_mask": walker.slowest, "seconds": thread_time() - start}
                print(json.dumps({"name": name, "outcome": outcome, "reason": reason} | times), file=log)
    for outcome in ("refused", "failed later", "cut short", "passed"):
        print(f"{outcome}: {counts[outcome]}")
    print("Slowest masks:", ", ".join(f"{name} {seconds:.2f} s" for seconds, name, _ in reversed(slowest)))
    if options.slowest:
        lines = (json.dumps({"name": name, "grammar": grammar}) for _, name, grammar in reversed(slowest))
        options.slowest.write_text("".join(f"{line}\n" for line in lines))


if __name__ == "__main__":
    main()
