"""What a guide costs for a token early and late in a long answer, under many kinds of grammar.

It makes the server's calls for each token, with closing and drafts, and needs no model.
"""

import argparse
import gc
import json
import random
from collections.abc import Callable, Iterator
from itertools import count, islice
from time import thread_time

import numpy as np
from transformers import AutoTokenizer

from benchmarks.workloads import DEFAULT_MODEL
from text_generation_server.grammar import GrammarError, Vocabulary, compile_grammar
from text_generation_server.sampling.guides.guide import GrammarGuide, Guide

EARLY, WINDOW = 200, 200  # tokens
DRAFT = 3  # tokens, and a draft model forks the guide once for so many

Pieces = Callable[[Iterator[str]], Iterator[str]]  # an endless answer, from different words


def answer(opening: str, piece: Callable[[int, str], str]) -> Pieces:
    return lambda words: (opening * (n == 0) + piece(n, word) for n, word in enumerate(words))


def array(items: object, **more: object) -> dict:
    return {"type": "array", "items": items, **more}


def record(**properties: object) -> dict:
    return {"properties": properties, "required": list(properties), "additionalProperties": False}


def unique(items: object) -> dict:
    return array(items, uniqueItems=True)


TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
ROW, MAP = record(id=INTEGER, name=TEXT), {"type": "object", "additionalProperties": INTEGER}
PROSE, STRING = answer("", lambda n, word: f"{word} "), answer('"', lambda n, word: f"{word} ")
WORDS, NUMBERS = answer("[", lambda n, word: f'"{word}", '), answer("[", lambda n, word: f"{n}, ")
ROWS = answer("[", lambda n, word: json.dumps({"id": n, "name": word}) + ", ")
MEMBERS = answer("{", lambda n, word: f'"{word}": {n % 10}, ')
FLAGS = answer("{", lambda n, word: f'"flag_{n}": true, ')
SUM = answer("", lambda n, word: f"({word})+")
TERM = '\nterm ::= [a-z]+ | "(" root ")"'

CASES: dict[str, tuple[str, object, Pieces]] = {
    "Regex, anything": ("regex", r"[\s\S]+!", PROSE),
    "Regex, a table": ("regex", r"(\d{1,4}, )+", answer("", lambda n, word: f"{n}, ")),
    "Regex, counted": ("regex", r"([a-z]+ ){1,20000}", PROSE),
    "String": ("json", TEXT, STRING),
    "String, maxLength": ("json", TEXT | {"maxLength": 90_000}, STRING),
    "String, minLength": ("json", TEXT | {"minLength": 70_000}, STRING),
    "Array of records": ("json", array(ROW), ROWS),
    "Array, counted": ("json", array(INTEGER, minItems=2000, maxItems=5000), NUMBERS),
    "Array, contains": ("json", array(INTEGER, contains={"minimum": 5}), NUMBERS),
    "Array, minContains": ("json", array(INTEGER, contains={"minimum": 5}, minContains=1000), NUMBERS),
    "Array, prefixItems": ("json", array(INTEGER, prefixItems=[INTEGER] * 2000), NUMBERS),
    "Unique strings": ("json", unique(TEXT), WORDS),
    "Unique patterns": ("json", unique(TEXT | {"pattern": "^[a-z]{1,20}$"}), WORDS),
    "Unique integers": ("json", unique(INTEGER), NUMBERS),
    "Unique records": ("json", unique(ROW), ROWS),
    "Unique, an enum": (
        "json",
        unique({"enum": [f"tag {n}" for n in range(1500)]}),
        answer("[", lambda n, word: f'"tag {n}", '),
    ),
    "Unique, one long item": (
        "json",
        unique(ROW),
        answer('[{"id": 1, "name": "', lambda n, word: f"{word} "),
    ),
    "Unique, nested": ("json", unique({"$ref": "#"}), answer("", lambda n, word: "[[], ")),
    "Free keys": ("json", MAP, MEMBERS),
    "Free keys, and declared": ("json", MAP | {"properties": {"_id": TEXT, "_rev": TEXT}}, MEMBERS),
    "Free keys, counted": ("json", MAP | {"properties": {"_id": TEXT}, "maxProperties": 5000}, MEMBERS),
    "Free keys, a minimum": ("json", MAP | {"properties": {"_id": TEXT}, "minProperties": 1000}, MEMBERS),
    "Free keys, a pattern": ("json", MAP | {"propertyNames": {"pattern": "^[a-z]{1,20}$"}}, MEMBERS),
    "One long key": ("json", MAP, answer('{"', lambda n, word: f"{word} ")),
    "Optional keys": (
        "json",
        record(**{f"flag_{n}": {"type": "boolean"} for n in range(1200)}) | {"required": []},
        FLAGS,
    ),
    "Nested objects": ("json", {}, answer("", lambda n, word: f'{{"{word}": [')),
    "EBNF, left recursion": ("ebnf", 'root ::= root "+" term | term' + TERM, SUM),
    "EBNF, right recursion": ("ebnf", 'root ::= term ("+" root)?' + TERM, SUM),
    "EBNF, mutual recursion": ("ebnf", 'root ::= term rest\nrest ::= "+" root | ""' + TERM, SUM),
    "EBNF, nested": ("ebnf", 'root ::= "(" [a-z]+ root ")" root | ""', answer("", lambda n, w: f"({w}")),
    "Lark, %ignore": (
        "ebnf",
        'start: pair start?\npair: NAME "=" (NAME | "{" start "}") ";"\nNAME: /[a-z]+/\n%ignore " "',
        answer("", lambda n, word: f"{word} = {word}; "),
    ),
}


def work(guide: Guide, row: np.ndarray, tokens: list[int], at: int) -> None:
    guide.fill(row)
    guide.heeds()
    guide.fits(tokens[at])
    guide.advance(tokens[at])
    guide.is_complete()
    guide.forced()
    guide.count_allowed(tokens[at + 1 : at + 1 + DRAFT])
    if at % DRAFT == 0:
        guide.fork().advance(tokens[at + 1]).fill(row)


def measure(guide: Guide, row: np.ndarray, tokens: list[int], late: int, seconds: float) -> list[float]:
    """µs a token in each window that it gets through in time. Far from both, the guide only advances."""
    costs, at, deadline = [], 0, thread_time() + seconds
    for middle in (EARLY, late):
        first, times = middle - WINDOW // 2, []
        while at < first + WINDOW:
            if (start := thread_time()) > deadline:
                return costs
            if at < first - WINDOW:
                guide.advance(tokens[at])
            else:
                work(guide, row, tokens, at)
                times.append(thread_time() - start)
            at += 1
        costs.append(1e6 * sum(times[-WINDOW:]) / WINDOW)
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="cases whose names hold one")
    parser.add_argument("--late", type=int, default=8000, help="the token to compare with token 200")
    parser.add_argument("--budget", type=int, default=100_000, help="tokens to close within; 0 doesn't close")
    parser.add_argument("--seconds", type=float, default=60, help="of processor time for a case")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    gc.freeze()  # as a shard does, or a collection of all that was imported would fall into some window
    words = sorted({data.strip().decode() for data in vocabulary.token_bytes if data.strip().isalpha()})
    words = [word for word in words if word.islower() and len(word) <= 20]
    random.Random(0).shuffle(words)
    row = np.empty((vocabulary.size + 31) // 32, np.int32)

    print(f"| Grammar | µs at token {EARLY} | At {options.late:,} | Ratio |\n|---|---|---|---|")
    for name, (kind, value, pieces) in CASES.items():
        if any(word in name for word in options.only):
            endless = (word + "s" * turn for turn in count() for word in words)
            tokens = tokenizer.encode("".join(islice(pieces(endless), options.late + WINDOW)), verbose=False)
            try:
                matcher = compile_grammar({"type": kind, "value": value}, vocabulary).matcher()
                guide = GrammarGuide(matcher, options.budget or None)
                costs = measure(guide, row, tokens, options.late, options.seconds)
                cells = [f"{cost:,.0f}" for cost in costs]
                cells.append(f"{costs[1] / costs[0]:.1f}" if len(costs) == 2 else "out of time")
            except GrammarError as error:
                cells = [str(error)]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
