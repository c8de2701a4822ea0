"""Rewrites other servers' spellings of the features that we have as our own fields."""

import re
from collections.abc import Callable, Collection
from typing import Any

from text_generation_router.errors import InvalidRequest
from text_generation_router.frontend.unsupported import Unsupported, is_empty

_ANY_OBJECT = {"type": "object"}
_GRAMMAR_TYPES = {
    **dict.fromkeys(("json_schema", "guided_json"), "json"),
    **dict.fromkeys(("regex", "guided_regex"), "regex"),
    **dict.fromkeys(("choice", "guided_choice"), "choice"),
    **dict.fromkeys(("ebnf", "guided_grammar"), "ebnf"),
}
_STRUCTURED_TYPES = {"json": "json", "regex": "regex", "choice": "choice", "grammar": "ebnf"}
_STRUCTURED_OPTIONS = (
    "disable_any_whitespace",
    "whitespace_pattern",
    "disable_additional_properties",
    "disable_fallback",
)
# Types of `response_format` and `grammar`: ours for each, and the keys that may hold its text.
_TEXT_FORMATS = {
    **{
        name: ("ebnf", ("grammar", name, "definition", "value"))
        for name in ("grammar", "ebnf", "gbnf", "lark")
    },
    "regex": ("regex", ("regex", "pattern", "value")),
}
_WHITESPACE = ("guided_whitespace_pattern", "whitespace_pattern")
# A pattern for the gaps in JSON that a space fits, such as ` ?` or `[\n\t ]*`.
_SPACE = re.compile(r"( |\\s|\[(?=.*( |\\s))(\s|\\[nrst]){1,8}\])([*?]|\{0?,[1-9][0-9]*\})?", re.DOTALL)
_BUDGETS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "num_predict")
# For each spelling, our fields that mean the same, of which a route has at most one or takes the first.
_SYNONYMS = {
    **dict.fromkeys(_BUDGETS, ("max_tokens", "max_new_tokens")),
    **dict.fromkeys(("stop_sequences", "stop_strings"), ("stop",)),
    **dict.fromkeys(("thinking_token_budget", "reasoning_budget"), ("thinking_budget",)),
    **dict.fromkeys(("n_cmpl", "num_return_sequences"), ("n",)),
    **dict.fromkeys(("sampling_seed", "random_seed"), ("seed",)),
    "echo": ("return_full_text",),
    "return_full_text": ("echo",),
    "extra_key": ("cache_salt",),
    "ignore_eos_token": ("ignore_eos",),
    "min_tokens": ("min_new_tokens",),
    "no_stop_trim": ("include_stop_str_in_output",),
    "repeat_penalty": ("repetition_penalty",),
    "truncate_prompt_tokens": ("truncate",),
    "typ_p": ("typical_p",),
}
OFF_VALUES = {
    **dict.fromkeys((*_BUDGETS, "max_new_tokens"), (-1, -2)),
    **dict.fromkeys(("thinking_budget", "truncate"), (-1,)),
    **dict.fromkeys(("thinking_token_budget", "reasoning_budget", "truncate_prompt_tokens", "seed"), (-1,)),
    **dict.fromkeys(("n_cmpl", "num_return_sequences"), (1,)),
    **dict.fromkeys(("n_probs", "return_k_alternatives", "top_n_tokens", "min_tokens"), (0,)),
    **dict.fromkeys(("echo", "return_full_text", "ignore_eos_token", "no_stop_trim"), (False,)),
}
_DRY = {
    "dry_multiplier": "multiplier",
    "dry_base": "base",
    "dry_allowed_length": "allowed_length",
    "dry_sequence_breakers": "sequence_breakers",
    "dry_penalty_last_n": "window",
}
_OWN_VARIABLES = {
    **dict.fromkeys(("messages", "tools"), "make it a field of the body"),
    **dict.fromkeys(("chat_template", "bos_token", "eos_token"), "see --tokenizer-config-path"),
    "documents": "put the text into a message",
}


class Respelling:
    """`body` becomes the given one in our spelling, and `origins` names each new field's source."""

    def __init__(self, given: dict[str, Any], fields: Collection[str]) -> None:
        self.body = dict(given)
        self.origins: dict[str, str] = {}
        self._fields = fields
        self._is_chat = "messages" in fields
        self._tidy()
        self._drop_empty_stops()
        for name, read in _READERS.items():
            if name in self.body and name not in fields:
                value = self.body.pop(name)
                # An empty schema still asks for JSON, and free text is none of an empty list's choices.
                asks = not is_empty(value) or (_GRAMMAR_TYPES.get(name), value) in (
                    ("json", {}),
                    ("choice", []),
                )
                if asks and value not in OFF_VALUES.get(name, ()):
                    read(self, name, value)
        for name in _WHITESPACE:
            self._whitespace(name, self.body.pop(name, None))
        if self._is_chat and isinstance(variables := self.body.get("chat_template_kwargs"), dict):
            self._check_variables(variables)

    def _drop_empty_stops(self) -> None:
        for name in ("stop", "stop_sequences", "stop_strings"):
            if isinstance(stop := self.body.get(name), str | list):
                stops = [stop] if isinstance(stop, str) else stop
                self.body[name] = [each for each in stops if each not in ("", None)]

    def _tidy(self) -> None:
        """Our own fields, with values as other servers write them, and Ollama's `options`."""
        body = self.body
        if isinstance(body.get("options"), dict):
            for name, value in body.pop("options").items():
                self._set(name, value, f"options.{name[:50]}")
        for name in OFF_VALUES.keys() & self._fields:
            if type(body.get(name)) is int and body[name] < 0 and body[name] in OFF_VALUES[name]:
                del body[name]
        if body.get("logit_bias") == []:
            del body["logit_bias"]
        if body.get("truncate") is False:
            del body["truncate"]
        if body.get("repeat_penalty") in (None, 1) and body.get("repetition_penalty") in (None, 1):
            body.pop("repeat_last_n", None)  # the window of a penalty that is off
        if isinstance(text := body.get("grammar"), str):
            body["grammar"] = {"type": "ebnf", "value": text} if text else None
        for name in ("grammar", "response_format"):
            if isinstance(body.get(name), dict):
                body[name] = _text_format(body[name])

    def _check_variables(self, variables: dict[str, Any]) -> None:
        """The server's own variables would replace these."""
        for name in ("add_generation_prompt", "continue_final_message"):
            self._as_we_do(name, variables.get(name))
        for name, instead in _OWN_VARIABLES.items():
            if not is_empty(variables.get(name)):
                path = f"chat_template_kwargs.{name}"
                raise InvalidRequest(f"`{path}` is not supported; {instead}", path)

    def _set(self, field: str, value: Any, origin: str) -> None:
        if value is None:
            return
        if not is_empty(earlier := self.body.get(field)) and earlier != value:
            raise InvalidRequest(f"give `{origin}` or `{self.origins.get(field, field)}`, not both", origin)
        self.body[field], self.origins[field] = value, origin

    def _synonym(self, name: str, value: Any) -> None:
        if field := next((each for each in _SYNONYMS[name] if each in self._fields), None):
            self._set(field, value, name)
        else:
            raise InvalidRequest(f"`{name}` is not supported on this route; leave it out", name)

    def _grammar(self, name: str, value: Any, kind: str | None = None) -> None:
        if self.body.get("response_format") not in (None, {"type": "text"}):
            raise InvalidRequest(f"give `{name}` or `response_format`, not both", name)
        self._set("grammar", {"type": kind or _GRAMMAR_TYPES[name], "value": value}, name)

    def _format(self, name: str, value: Any) -> None:
        if value != "json" and not isinstance(value, dict):
            raise InvalidRequest(f'`{name}` must be "json" or a JSON Schema; or use `grammar`', name)
        self._grammar(name, _ANY_OBJECT if value == "json" else value, "json")

    def _structured_outputs(self, name: str, given: Any) -> None:
        if not isinstance(given, dict):
            raise InvalidRequest(f"`{name}`: Input should be an object", name)
        for key, value in given.items():
            path = f"{name}.{key[:50]}"
            if key == "json_object" and value is True:
                key, value = "json", _ANY_OBJECT
            if key in _STRUCTURED_TYPES and value is not None:
                self._grammar(path, value, _STRUCTURED_TYPES[key])
            elif value and key not in _STRUCTURED_OPTIONS:
                raise InvalidRequest(f"`{path}` is not supported; use {', '.join(_STRUCTURED_TYPES)}", path)
        pattern = "" if given.get("disable_any_whitespace") else given.get("whitespace_pattern")
        self._whitespace(f"{name}.whitespace_pattern", pattern)

    def _whitespace(self, name: str, pattern: Any) -> None:
        if pattern == "":
            if isinstance(grammar := self.body.get("grammar"), dict) and grammar.get("type") == "json":
                self.body["grammar"] = {"whitespace": "compact"} | grammar
        elif pattern is not None and not (isinstance(pattern, str) and _SPACE.fullmatch(pattern[:50])):
            raise InvalidRequest(
                f"`{name}` must be empty or allow one space; or use `whitespace` inside `grammar`", name
            )

    def _alternatives(self, name: str, count: Any) -> None:
        if self._is_chat:
            self._set("logprobs", True, name)
        field = next(each for each in ("top_n_tokens", "top_logprobs", "logprobs") if each in self._fields)
        self._set(field, count, name)

    def _warper(self, warper: str, params: dict[str, Any]) -> None:
        if isinstance(others := self.body.get("warpers") or [], list):
            self.body["warpers"] = [*others, {"name": warper, "params": params}]

    def _bad_words(self, name: str, words: Any) -> None:
        if not isinstance(words, list) or not all(isinstance(word, str) and word for word in words):
            raise InvalidRequest(f"`{name}` must be an array of strings that are not empty", name)
        self._warper("banned_phrases", {"phrases": words})

    def _dry(self, name: str, multiplier: Any) -> None:
        given = self.body | {name: multiplier}
        params = {ours: given[key] for key, ours in _DRY.items() if given.get(key) not in (None, -1)}
        if multiplier != 0 and params.get("window") != 0:
            self._warper("dry", params)

    def _think(self, name: str, value: Any) -> None:
        if isinstance(value, dict) and value.get("type") in ("enabled", "disabled"):
            self._set("thinking_budget", value.get("budget_tokens"), name)
            value = value["type"] == "enabled"
        if value is False:
            self._set("thinking_budget", 0, name)
        elif not self._is_chat or not isinstance(value, bool | str):
            raise InvalidRequest(f"`{name}` is not supported in this form; use `thinking_budget`", name)
        elif isinstance(value, str):
            self._set("reasoning_effort", value, name)
        elif isinstance(variables := self.body.get("chat_template_kwargs") or {}, dict):
            self.body["chat_template_kwargs"] = {"enable_thinking": True} | variables

    def _reasoning(self, name: str, given: Any) -> None:
        """The object of OpenAI's Responses API and of OpenRouter."""
        if not isinstance(given, dict):
            return self._think(name, given)
        for key, value in given.items():
            path = f"{name}.{key[:50]}"
            if value is None or (key, value) in (("exclude", False), ("summary", "auto")):
                continue
            if key == "max_tokens":
                self._set("thinking_budget", value, path)
            elif isinstance(value, {"effort": str, "enabled": bool}.get(key, ())):
                self._think(path, value)
            else:
                raise InvalidRequest(
                    f"`{path}` is not supported with this value; `{name}` takes a string as `effort`, "
                    "a boolean as `enabled`, and `max_tokens`",
                    path,
                )

    def _as_we_do(self, name: str, value: Any) -> None:
        """These pass where they describe what the route does anyway."""
        messages = self.body.get("messages")
        last = messages[-1] if self._is_chat and isinstance(messages, list) and messages else None
        continues = isinstance(last, dict) and last.get("role") == "assistant"
        continuing = "the last message is continued if it is the assistant's, and otherwise answered"
        rule = {
            "add_generation_prompt": Unsupported(continuing, (True, not continues)),
            "continue_final_message": Unsupported(continuing, (False, continues)),
            "add_special_tokens": Unsupported("use a `prompt` of token ids", (not self._is_chat,)),
            "raw": Unsupported("use /v1/completions", (False, not self._is_chat)),
        }[name]
        if rule.asks(value):
            raise InvalidRequest(f"`{name}` is not supported with this value; {rule.instead}", name)


def may_name(field: str, body: bytes) -> bool:
    """Whether an unparsed body has that field, in any spelling, or a text that looks like it."""
    spellings = field, *(name for name, ours in _SYNONYMS.items() if field in ours)
    return any(name.encode() in body for name in spellings)


def _text_format(given: dict[str, Any]) -> dict[str, Any]:
    """Fireworks' `{"type": "grammar", "grammar": ...}`, Together's `regex`, and their kin."""
    name = given.get("type")
    kind, keys = _TEXT_FORMATS.get(name, ("", ())) if isinstance(name, str) else ("", ())
    if not (key := next((key for key in keys if given.get(key) is not None), None)):
        return given
    ours = {other: value for other, value in given.items() if other != key}
    if isinstance(text := given[key], dict) and "definition" in text:  # as in OpenAI's custom tools
        ours, text = ours | {"syntax": text.get("syntax")}, text["definition"]
    if name in ("gbnf", "lark"):
        ours["syntax"] = ours.get("syntax") or name
    if ours.get("syntax") == "regex":
        kind = ours.pop("syntax")
    return ours | {"type": kind, "value": text}


_READERS: dict[str, Callable[[Respelling, str, Any], None]] = {
    **dict.fromkeys(_SYNONYMS, Respelling._synonym),
    **dict.fromkeys(_GRAMMAR_TYPES, Respelling._grammar),
    **dict.fromkeys(("n_probs", "return_k_alternatives", "top_n_tokens"), Respelling._alternatives),
    **dict.fromkeys(("think", "thinking", "enable_thinking"), Respelling._think),
    **dict.fromkeys(
        ("add_generation_prompt", "continue_final_message", "add_special_tokens", "raw"), Respelling._as_we_do
    ),
    "format": Respelling._format,
    "reasoning": Respelling._reasoning,
    "structured_outputs": Respelling._structured_outputs,
    "bad_words": Respelling._bad_words,
    "dry_multiplier": Respelling._dry,
}
SPELLINGS = (*_READERS, *_DRY, *_WHITESPACE)
