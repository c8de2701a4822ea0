"""Tools as they are shown to a template that fails on valid schemas. The grammar keeps the real ones.

Hermes's recurse without end on the type "null", which OpenAI's strict mode writes for each optional argument.
Others expect every argument to be an object with a description.
"""

from typing import Any

from text_generation_router.chat.history import Tool


def plain_tools(tools: list[Tool]) -> list[Tool]:
    functions = (tool["function"] for tool in tools)
    return [
        {"type": "function", "function": each | {"parameters": _plain(each["parameters"])}}
        for each in functions
    ]


def _plain(schema: Any) -> dict[str, Any]:
    plain = dict(schema) if isinstance(schema, dict) else {}
    if named := plain.pop("type", None):
        types = [each for each in (named if isinstance(named, list) else [named]) if each != "null"]
        plain |= {"type": types if len(types) > 1 else types[0]} if types else {}
        plain |= {"nullable": True} if "null" in named else {}
    if isinstance(properties := plain.get("properties"), dict):
        plain["properties"] = {key: {"description": ""} | _plain(each) for key, each in properties.items()}
    for keyword in ("items", "additionalProperties"):
        if isinstance(plain.get(keyword), dict):
            plain[keyword] = _plain(plain[keyword])
    return plain
