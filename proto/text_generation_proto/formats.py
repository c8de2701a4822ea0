"""How models write calls of tools and their thinking.

The shard's grammar, the router's parser and the history in a prompt all come from these descriptions.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

TOOL_NAME = r"^[\w .:/@#+-]+$"  # nothing that a format would have to escape
# Where the APIs that have tools put a tool's schema.
TOOL_SCHEMA_KEYS = (
    "parameters",
    "arguments",
    "input_schema",
    "inputSchema",
    "parameters_json_schema",
    "schema",
)

_SAYING_NOTHING = frozenset({"type", "properties", "required", "title", "description", "$schema"})


class ToolFormat(NamedTuple):
    """Calls are one of `starts`, then calls with `between` between them, then `end`.

    A call is `before`, the tool's name, `middle`, its arguments as a JSON object, and `after`.
    """

    name: str
    before: str
    middle: str
    after: str
    between: str | None  # None if a turn holds only one call
    trigger: str | None  # ends free text wherever it stands
    openers: tuple[str, ...] = ()  # a reply that starts with one of these is calls too
    starts: tuple[str, ...] = ("",)
    end: str = ""

    def head(self, tool: str) -> str:
        return self.before + tool + self.middle

    def write(self, calls: Iterable[tuple[str, Any]]) -> str:
        texts = (
            self.head(tool) + json.dumps(value, ensure_ascii=False) + self.after for tool, value in calls
        )
        return self.starts[0] + (self.between or "").join(texts) + self.end

    def grammar(
        self,
        schemas: Mapping[str, dict[str, Any]],
        one_call: bool,
        check_keywords: bool,
        key_order: str | None,
        padded: bool = False,
    ) -> str:
        """What the grammar of calls is compiled from, given the parameters of each tool.

        If `padded`, a `between` that is white space may be longer, and may follow the last call too.
        """
        tools = {
            name: schema | {"additionalProperties": False} if has_no_parameters(schema) else schema
            for name, schema in schemas.items()
        }
        described = self._asdict() | {
            "tools": tools,
            "check_keywords": check_keywords,
            "key_order": key_order,
            "padded": padded,
        }
        return json.dumps(described | ({"between": None} if one_call else {}), ensure_ascii=False)


class ThinkingFormat(NamedTuple):
    opening: str
    closing: str
    gap: str  # between `closing` and the answer


TOOL_FORMATS = (
    ToolFormat(
        "hermes", '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", "\n", "<tool_call>"
    ),
    ToolFormat(
        "mistral",
        '{"name": "',
        '", "arguments": ',
        "}",
        ", ",
        "[TOOL_CALLS]",
        starts=("[TOOL_CALLS][", "[TOOL_CALLS] ["),
        end="]",
    ),
    ToolFormat("mistral-args", "[TOOL_CALLS]", "[ARGS]", "", "", "[TOOL_CALLS]"),
    ToolFormat(
        "llama3",
        '{"name": "',
        '", "parameters": ',
        "}",
        None,
        None,
        openers=("{", "<|python_tag|>"),
        starts=("", "<|python_tag|>"),
    ),
)
# For chat templates that have none of those. The prompt explains it, but a small model that means to
# call a tool often gets no further than the brace.
GENERIC_FORMAT = ToolFormat(
    "generic", '{"tool": "', '", "arguments": ', "}", "\n", '{"tool": "', openers=("{",)
)

THINKING_FORMATS = (ThinkingFormat("<think>", "</think>", "\n\n"), ThinkingFormat("[THINK]", "[/THINK]", ""))


def has_no_parameters(schema: dict[str, Any]) -> bool:
    """Clients write that as an object with no properties, although such a schema allows any key."""
    return schema.keys() <= _SAYING_NOTHING and not schema.get("properties") and not schema.get("required")


def marker_ids(token_bytes: Sequence[bytes], special: Iterable[int]) -> set[int]:
    """Those of the special tokens that some format is written with."""
    return {each for each in special if _is_marker(token_bytes[each].decode(errors="replace"))}


def _is_marker(special_token: str) -> bool:
    texts = [text for each in TOOL_FORMATS for text in (*each.starts, each.head(""), each.after)]
    texts += [each.opening + each.closing for each in THINKING_FORMATS]
    bracketed = special_token.startswith(("<", "[")) and special_token.endswith((">", "]"))
    return bracketed and any(special_token in text for text in texts)
