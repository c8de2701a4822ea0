"""The description of a syntax for calls of tools, and the formats that have names."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple, Self

from text_generation_proto.formats.turns import THINKING_FORMATS
from text_generation_proto.json_writer import dumps

# Nothing that a format would have to escape, and no first space, which could belong to the text before it.
TOOL_NAME = r"^[\w.:/@#+-][\w .:/@#+-]*$"
# All of those, whichever of the accents and other marks a regex engine counts as `\w`.
NAME_CHARACTERS = r"\w\x80-\U0010ffff .:/@#+-"

# Holes in a format's texts: the tool's name, and what the model fills as it likes and nobody reads.
NAME, CALL_ID, INDEX, SPACE = "\ue000\ue001\ue002\ue003"
FREE_HOLES = {CALL_ID: "[A-Za-z0-9_-]{1,64}", INDEX: "[0-9]{1,6}", SPACE: "[ \t\n]{0,64}"}
HOLE = re.compile(f"([{NAME}-{SPACE}])")

LITERAL_KINDS = ("null", "boolean", "number", "array", "object")


class ArgumentKinds(NamedTuple):
    """Where strings have no quotes, `7` may be either. The kinds of literal that it is taken for."""

    by_key: Mapping[str, Sequence[str]] = {}
    others: Sequence[str] = LITERAL_KINDS


class Quote(NamedTuple):
    """One way to write a string. An `escaped` one has JSON's backslashes, and any other is verbatim."""

    opening: str
    closing: str
    escaped: bool = False


class Tags(NamedTuple):
    """Arguments that are no JSON object: `empty`, or `opening`, members with `separator`s, and `closing`.

    A member is a key, `key_end` and a value. That is a string in one of the `quotes`, or else a literal
    between the opening for its kind and `literal_closing`.
    """

    empty: str
    opening: str
    separator: str
    closing: str
    key_end: str
    quotes: tuple[Quote, ...]
    literal_openings: tuple[str, ...] = ("",) * len(LITERAL_KINDS)
    literal_closing: str = ""

    def stops(self, quote: Quote) -> tuple[str, ...]:
        """What a verbatim string can't hold. A lone quotation mark ends it only where a member may end."""
        mark = quote.closing.lstrip()
        return (mark,) if len(mark) > 1 else (mark + self.separator[0], mark + self.closing[0])

    def write(self, arguments: dict[str, Any]) -> str:
        members = (key + self.key_end + self._value(value) for key, value in arguments.items())
        return self.opening + self.separator.join(members) + self.closing if arguments else self.empty

    def _value(self, value: Any) -> str:
        if isinstance(value, str):
            quote = self.quotes[0]
            return quote.opening + (_json(value)[1:-1] if quote.escaped else value) + quote.closing
        return (
            self.literal_openings[LITERAL_KINDS.index(kind_of(value))] + _json(value) + self.literal_closing
        )


class ToolFormat(NamedTuple):
    """Calls are one of `starts`, then calls with one of `betweens` between them, then one of `ends`.

    A call is one of `heads`, which holds the tool's name, then its arguments, and one of `afters`.
    The first of each is the usual one.
    """

    name: str
    heads: tuple[str, ...]  # after one with a SPACE, JSON arguments may have any white space too
    afters: tuple[str, ...] = ("",)
    betweens: tuple[str, ...] = ()  # none if a turn holds only one call
    starts: tuple[str, ...] = ("",)
    ends: tuple[str, ...] = ("",)
    triggers: tuple[str, ...] = ()  # each ends free text wherever it stands, and begins the calls
    fences: tuple[str, ...] = ()  # left out of the text where they stand before a trigger
    tags: Tags | None = None  # None for a JSON object
    # Of arrays and objects: JSON that is "spaced" or "compact", "python", or "bare" for compact with the
    # keys unquoted and the strings in the first of the tags' quotes.
    notation: str = "spaced"
    sorts_keys: bool = False

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `to_dict`, also after a trip through JSON."""
        if tags := fields["tags"]:
            tags = Tags(**_tupled(tags))._replace(quotes=tuple(Quote(**each) for each in tags["quotes"]))
        return cls(**_tupled(fields) | {"tags": tags})

    def to_dict(self) -> dict[str, Any]:
        tags = self.tags and self.tags._asdict() | {"quotes": [each._asdict() for each in self.tags.quotes]}
        return self._asdict() | {"tags": tags}

    def texts(self) -> Iterator[str]:
        """All that it is written with."""
        yield from (*self.starts, *self.heads, *self.afters, *self.betweens, *self.ends)
        if tags := self.tags:
            yield from (tags.empty, tags.opening, tags.separator, tags.closing, tags.key_end)
            yield from (*tags.literal_openings, tags.literal_closing)
            yield from (quote.opening + quote.closing for quote in tags.quotes)

    def write(self, calls: Iterable[tuple[str, Any]]) -> str:
        texts = []
        for number, (tool, value) in enumerate(calls):
            holes = str.maketrans({NAME: tool, CALL_ID: f"call{number:05}", INDEX: str(number), SPACE: ""})
            arguments = self.tags.write(value) if self.tags else _json(value, self.notation == "compact")
            texts.append(self.heads[0].translate(holes) + arguments + self.afters[0].translate(holes))
        return self.starts[0] + "".join(self.betweens[:1]).join(texts) + self.ends[0]

    def openers(self, tools: Sequence[str], by_name: bool) -> list[str]:
        """Every text of calls starts with one of these.

        They go as far as the tool's name and the fixed text after it where no trigger comes first, or
        everywhere if `by_name`, which is for replies that may otherwise start alike.
        """
        found = []
        then = commonprefix([self.tags.empty, self.tags.opening]) if self.tags else ""  # noqa: RUF071
        for text in (start + head + then for start in self.starts for head in self.heads):
            solid = text.lstrip()
            if not by_name and (trigger := next(filter(solid.startswith, self.triggers), None)):
                found.append(text.removesuffix(solid) + trigger)
            else:
                fixed = re.split(f"[{''.join(FREE_HOLES)}]", text)[0]
                found += [fixed.replace(NAME, tool) for tool in tools]
        return list(dict.fromkeys(found))

    def gaps(self) -> list[str]:
        """What may follow a call without saying whether another will."""
        shared = (commonprefix([self.betweens[0] + self.heads[0], end]) for end in self.ends)  # noqa: RUF071
        return list(dict.fromkeys([*self.betweens, *shared]))


def kind_of(value: Any) -> str:
    """Of a parsed JSON value."""
    kinds = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "number")


def marker_ids(token_bytes: Sequence[bytes], special: Iterable[int], texts: Iterable[str] = ()) -> set[int]:
    """Those of the special tokens that stand in `texts`, or in a format with a name."""
    named = [
        *(text for form in TOOL_FORMATS for text in form.texts()),
        *(text for form in THINKING_FORMATS for text in form[:2]),
    ]
    whole = "\0".join([*texts, *named]).encode()
    return {
        each
        for each in special
        if len(data := token_bytes[each]) > 2 and not data.isalnum() and data in whole
    }


def _json(value: Any, compact: bool = False) -> str:
    return dumps(value, ensure_ascii=False, separators=(",", ":") if compact else None)


def _tupled(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


_NAMED_JSON = f'{{"name": "{NAME}", "arguments": '
HERMES = ToolFormat(
    "hermes", (f"<tool_call>\n{_NAMED_JSON}",), ("}\n</tool_call>",), ("\n",), triggers=("<tool_call>",)
)
MISTRAL = ToolFormat(
    "mistral", (_NAMED_JSON,), ("}",), (", ",), ("[TOOL_CALLS][", "[TOOL_CALLS] ["), ("]",), ("[TOOL_CALLS]",)
)
MISTRAL_ARGS = ToolFormat(
    "mistral-args", (f"[TOOL_CALLS]{NAME}[ARGS]",), betweens=("",), triggers=("[TOOL_CALLS]",)
)
LLAMA3 = ToolFormat(
    "llama3",
    (f'{{"name": "{NAME}", "parameters": ',),
    ("}",),
    starts=("", "<|python_tag|>"),
    triggers=("<|python_tag|>",),
)
# Those that can be asked for by name where there is no chat template.
TOOL_FORMATS = (HERMES, MISTRAL, MISTRAL_ARGS, LLAMA3)

# For chat templates that have no syntax of their own. The prompt explains it.
GENERIC_FORMAT = ToolFormat(
    "generic", (f'{{"tool": "{NAME}", "arguments": ',), ("}",), ("\n",), triggers=('{"tool": "',)
)

_PRETTY = ('{"tool":"', *(f'{{{gap}"tool": "' for gap in (" ", "\n", "\n  ", "\n   ", "\n    ", "\n\t")))
_FENCES = ("```json\n", "```\n")
# The same as a model may write it among free text, having never been trained on it.
LOOSE_GENERIC_FORMAT = GENERIC_FORMAT._replace(
    heads=(
        *GENERIC_FORMAT.heads,
        *(f'{before}{NAME}",{SPACE}"arguments":{SPACE}' for before in _PRETTY),
        _NAMED_JSON,
    ),
    afters=(f"{SPACE}}}",),
    betweens=("\n", *(f"\n```{gap}{fence}" for gap in ("\n", "\n\n") for fence in _FENCES)),
    ends=("", "\n```"),
    triggers=(*GENERIC_FORMAT.triggers, *_PRETTY),
    fences=_FENCES,
)
