"""The grammars that every host is tested with, each with a check by an independent oracle.

All close within a budget of tokens, except the call of a tool, which has at most 68 bytes.
"""

import json
import re

import jsonschema
import lark

REGEX = r"(19|20)\d\d-(0[1-9]|1[0-2]) [A-Z][a-z]+( [a-z]+){2,}\."
TREE = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "children": {"type": "array", "items": {"$ref": "#"}}},
    "required": ["name", "children"],
    "additionalProperties": False,
}
MENU = """
start: "Menü: " dish (" → " dish)+ "。"
dish: "crème brûlée" | "寿司" | "🍕" | "«" dish "»"
"""
PARAMETERS = {
    "get_weather": {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Zürich"]}, "days": {"enum": [1, 2, 3]}},
        "required": ["city"],
        "additionalProperties": False,
    },
    "get_time": {"type": "object", "properties": {}, "additionalProperties": False},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema}}
    for name, schema in PARAMETERS.items()
]

_menu = lark.Lark(MENU)


def check_regex(text):
    assert re.fullmatch(REGEX, text, re.ASCII), text


def check_tree(text):
    jsonschema.validate(json.loads(text), TREE)


def check_arguments(name, arguments):
    jsonschema.validate(arguments, PARAMETERS[name])


def check_call(text):
    call = json.loads(text)
    assert list(call) == ["tool", "arguments"], text
    check_arguments(call["tool"], call["arguments"])


CASES = {
    "regex": ({"type": "regex", "value": REGEX, "on_length": "close"}, check_regex),
    "schema": ({"type": "json", "value": TREE, "on_length": "close"}, check_tree),
    "ebnf": ({"type": "ebnf", "value": MENU, "on_length": "close"}, _menu.parse),
    "tools": (TOOLS, check_call),
}
