import ast
import csv
import io
import sqlite3
from contextlib import closing
from pathlib import Path

import lark
import pytest
from grammar_helpers import accepts, build, smollm2, walks

from text_generation_server.grammar import Vocabulary

EXAMPLES = Path(__file__).parents[3] / "examples" / "grammars"


def source(name: str) -> str:
    return (EXAMPLES / name).read_text("utf-8")


def outputs(name: str) -> list[str]:
    return walks(build("ebnf", source(name), smollm2()), smollm2(), count=15, steps=300)


def test_select_statements_run():
    with closing(sqlite3.connect(":memory:")) as database:
        for line in source("select.gbnf").splitlines():
            if "CREATE TABLE" in line:
                database.execute(line.removeprefix("#"))
        query = (
            "SELECT author, COUNT(*) FROM books WHERE (year > 1900 OR title LIKE 'It''s%') GROUP BY author;"
        )
        assert accepts(build("ebnf", source("select.gbnf")), query)
        for text in [query, *outputs("select.gbnf")]:
            database.execute(text)


@pytest.mark.parametrize("name", ["arithmetic.lark", "arithmetic.iso.ebnf"])
def test_arithmetic_is_python(name):
    parser, grammar = lark.Lark(source("arithmetic.lark")), build("ebnf", source(name))
    assert accepts(grammar, "-(120 + 3) * 4") and not accepts(grammar, "01")
    for text in outputs(name):
        assert ast.parse(text, mode="eval") and parser.parse(text)


def test_csv_has_three_columns():
    pieces = ["", "name,city,year", *'a1é ,"\n', '",', "19"]
    vocabulary = Vocabulary([piece.encode() for piece in pieces], eos_token_ids=0)
    for text in walks(build("ebnf", source("csv.w3c.ebnf"), vocabulary), vocabulary):
        assert {len(row) for row in csv.reader(io.StringIO(text), strict=True)} == {3}
    rows = [["name", "city", "year"], ['Ada "A" Byron', "Łódź,\nPoland", 1815]]
    csv.writer(written := io.StringIO(), lineterminator="\n").writerows(rows)
    assert accepts(build("ebnf", source("csv.w3c.ebnf")), written.getvalue())
