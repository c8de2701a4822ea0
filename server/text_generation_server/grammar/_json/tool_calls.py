"""The IR for calls of tools: each names one tool, and has arguments that fit that tool's schema."""

import json

from .._errors import GrammarError, brief
from .._ir.expr import EMPTY, Chars, Expr, Ref, Rules, Text, alt, repeat, seq
from .._ir.grammar_ir import GrammarIR, Uniqueness
from .._size_limits import SizeLimits
from . import IRBuilder, lower_schema

_PADDING = repeat(Chars(((9, 10), (32, 32))), 0, 4)


def lower_calls(text: str, sizes: SizeLimits) -> GrammarIR:
    """`text` is a JSON object from `ToolFormat.grammar`.

    The guard reads the fixed texts and the names as if they were JSON, so their quotes and brackets must
    be balanced.
    """
    asked = json.loads(text)
    builder = IRBuilder("spaced")

    def fixed(text: str) -> Expr:
        return builder.text(text) if text else EMPTY

    rules: Rules = {}
    options, guarded = [], []
    for number, (name, schema) in enumerate(asked["tools"].items()):
        try:
            arguments = lower_schema(
                json.dumps(schema),
                builder.sibling(f"r{number}_"),
                extra_keys=False,
                key_order=asked["key_order"] or "required",
                sizes=sizes,
                only_objects=True,
                check_keywords=asked["check_keywords"],
            )
        except GrammarError as error:
            raise GrammarError(f"the `parameters` of the tool {brief(name)}: {error}") from None
        rules |= arguments.rules
        options.append(seq([fixed(name + asked["middle"]), Ref(arguments.start)]))
        guarded += [arguments.uniqueness] if arguments.uniqueness else []

    rules["tool"] = alt(options)
    rules["call"] = seq([fixed(asked["before"]), Ref("tool"), fixed(asked["after"])])
    if (between := asked["between"]) is None:
        more: Expr = EMPTY
    elif asked["padded"] and between.isspace():
        gap = builder.terminal(seq([Text(between), _PADDING]))
        more = seq([repeat(seq([gap, Ref("call")]), 0, None), repeat(gap, 0, 1)])
    else:
        more = repeat(seq([fixed(between), Ref("call")]), 0, None)
    rules["calls"] = seq([alt(map(fixed, asked["starts"])), Ref("call"), more, fixed(asked["end"])])
    uniqueness = Uniqueness(
        frozenset(name for each in guarded for name in each.arrays),
        any(each.scarce_keys for each in guarded),
        any(each.limited_keys for each in guarded),
    )
    return GrammarIR("calls", rules, builder.terminals, uniqueness if guarded else None)
