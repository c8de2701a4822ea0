"""The arguments of a custom tool: one string, whose text a regex or a Lark grammar rules."""

from functools import partial
from typing import Any

from .._ebnf.intersections import simplified
from .._ebnf.lexemes import choose_lexemes, regular_rules, single_characters
from .._ebnf.lowering import lower_ebnf
from .._errors import GrammarError, brief
from .._ir import charsets as charsets
from .._ir.expr import NOTHING, Chars, Expr, Ref, Rules, Text, children, intersection_of, seq
from .._ir.grammar_ir import GrammarIR
from .._json import IRBuilder
from .._json.strings import escaped, spelling
from .._regex.lowering import range_budget, whole_match
from .._size_limits import SizeLimits
from .verbatim import not_holding

_WHOLE = "\0arguments"


def lower_input(
    given: dict[str, str], tags: dict[str, Any] | None, builder: IRBuilder, sizes: SizeLimits
) -> GrammarIR:
    """`given` has the grammar's `syntax` and `definition`, and the argument's `key`."""
    source, is_regex = given["definition"], given["syntax"] == "regex"
    limit, flag = (
        (sizes.regex_bytes, "--max-regex-bytes") if is_regex else (sizes.ebnf_bytes, "--max-ebnf-bytes")
    )
    if (size := len(source.encode())) > limit:
        raise GrammarError(f"it is {size} bytes long; the limit is {limit} ({flag})")
    embed = partial(_as_arguments, given["key"], tags, builder)
    if not is_regex:
        return lower_ebnf(source, "lark", sizes, embed=embed)
    arguments = embed({"": whole_match(source, range_budget())}, "")
    return choose_lexemes(*arguments) or single_characters(*arguments)


def _as_arguments(
    key: str, tags: dict[str, Any] | None, builder: IRBuilder, rules: Rules, start: str
) -> tuple[Rules, str]:
    if tags:
        quote = max(tags["quotes"], key=lambda each: (each["escaped"], len(each["opening"])))
        before = tags["opening"] + key + tags["key_end"] + quote["opening"]
        after = quote["closing"] + tags["closing"]
    else:
        quote = {"closing": '"', "escaped": True}
        before, after = f'{{{spelling(key)}:{builder.space}"', '"}'
    body: Expr = Ref(start)
    if quote["escaped"]:
        rules = {name: escaped(each, quote["closing"]) for name, each in rules.items()}
    elif _may_spell(rules, marker := quote["stops"][0]):
        if start not in (regular := regular_rules(rules)):
            raise GrammarError(
                f"this model ends an input with {brief(marker)}, and a recursive grammar could write "
                "that; limit the nesting, or leave one of that marker's characters out of the grammar"
            )
        body = simplified(intersection_of([body, not_holding((marker,)).sure]), regular)
    if NOTHING in (body, rules[start]):
        raise GrammarError("it matches no text")
    return rules | {_WHOLE: seq([Text(before), body, Text(after)])}, _WHOLE


def _may_spell(rules: Rules, marker: str) -> bool:
    """Whether the rules have each of its characters."""
    lacking, pending = charsets.of(marker), list(rules.values())
    while pending and lacking:
        if isinstance(expr := pending.pop(), Text | Chars):
            lacking = charsets.difference(
                lacking, charsets.of(expr.text) if isinstance(expr, Text) else expr.ranges
            )
        pending += children(expr)
    return not lacking
