"""Fuzzes the grammar readers, which may raise nothing but GrammarError. Needs `pip install atheris`.

    python -m benchmarks.fuzz_grammars regex|ebnf|json -max_total_time=60

Other arguments go to libFuzzer. Each kind of fault is printed once, after "FAULT", and the run goes on.
"""

import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["text_generation_server"]):
    from text_generation_server.grammar import GrammarError
    from text_generation_server.grammar.internal import (
        llguidance_syntax,
        lower,
        read_source,
        refusing_deep_nesting,
    )

EXAMPLES = Path(__file__).parents[1] / "examples" / "grammars"
SEEDS = {
    "regex": [
        r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}$)\.)$",
        r"(?a)\b((?!ab).)*(?<!b)\B(?<=^|a)([^,]+(,|$)){2,}",
        r"(?imx) (?P<a>[\w-.]) \p{Lu} \u{1F994} \ud83e[\udd94-\udd97] \cJ \N{DASH} [^] # c",
    ],
    "ebnf": [
        *(path.read_text("utf-8") for path in EXAMPLES.iterdir()),
        "s ::= ([ab]+ - 'a') s #x61 | t\n[2] t ::= [^#x0-#x1F]? /* c */",
        '<s> ::= [<t>] {"a" | ... | "z"}- 2 * <t>; <t> = "\\", (: \'b\' :).',
        'start: A ~ 1..2 [start] "a"i\nA: /(?!aa)../\n%import common.WS\n%ignore WS\n%ignore /#.*/',
    ],
    "json": [
        '{"properties":{"a":{"$ref":"#"},"b":{"enum":[1,"a",null,[{}]]}},"required":["b"],"maxProperties":2}',
        '{"oneOf":[{"minimum":1.5,"multipleOf":2},{"not":{"pattern":"^a","maxLength":3,"format":"date"}}]}',
        '{"prefixItems":[true],"contains":{"const":1},"uniqueItems":true,"unevaluatedItems":false}',
        '{"if":{"required":["a"]},"then":{"propertyNames":{"minLength":1}},"dependencies":{"a":["b"]}}',
        '{"$defs":{"a":{"$anchor":"b","$id":"c","type":["integer"]}},"patternProperties":{"a":{"$ref":"c#b"}}}',
    ],
}


def main(kind: str, arguments: list[str]) -> None:
    faults = set()

    def read(data: bytes) -> None:
        grammar = {"type": kind, "value": data.decode(errors="ignore")}
        try:
            with suppress(GrammarError), refusing_deep_nesting():
                llguidance_syntax(lower(read_source(grammar)))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            if (fault := (type(error), place.filename, place.lineno)) not in faults:
                faults.add(fault)
                print(f"FAULT {grammar!r}\n{traceback.format_exc(-3)}", flush=True)

    corpus = Path(tempfile.mkdtemp(prefix="fuzz-grammars-"))
    for number, seed in enumerate(SEEDS[kind]):
        (corpus / str(number)).write_text(seed, "utf-8")
    options = ["-max_len=300", "-timeout=20", f"-artifact_prefix={corpus}/", *arguments]
    atheris.Setup([sys.argv[0], str(corpus), *options], read)
    atheris.Fuzz()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
