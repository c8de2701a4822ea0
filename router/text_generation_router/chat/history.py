"""Rewrites a conversation into what a given template can take."""

import hashlib
import re
from itertools import zip_longest
from typing import Any

from text_generation_proto.formats import GENERIC_FORMAT, has_no_parameters
from text_generation_router.chat.schema_sketch import Sketch

# In transformers' form: `content` is a string, and a call's `arguments` are parsed.
Message = dict[str, Any]
Tool = dict[str, Any]

# Small models repeat their call after most other wordings, above all those that say "tool".
_AFTER_RESULTS = "\nNow answer my question in a sentence, or make another call."


def with_note(messages: list[Message], note: str, last: bool) -> list[Message]:
    """Puts `note` before the text of the first or last user message.

    Not every template has a system role, so no such message is added. But where the client's own comes
    just before the last user message, the note ends it: small models then tell the note better from the
    user's text. Either way, a note that many requests share is part of their common prefix.
    """
    positions = [position for position, message in enumerate(messages) if message["role"] == "user"]
    if not positions:
        position = sum(message["role"] == "system" for message in messages[:1])
        return [*messages[:position], {"role": "user", "content": note}, *messages[position:]]
    position = positions[-1 if last else 0]
    if last and position == 1 and messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{note}"}, *messages[1:]]
    noted = messages[position] | {"content": f"{note}\n\n{messages[position]['content']}"}
    return [*messages[:position], noted, *messages[position + 1 :]]


def with_reminder(messages: list[Message], reminder: str) -> list[Message]:
    """Puts `reminder` after the text of the last user message."""
    positions = [position for position, message in enumerate(messages) if message["role"] == "user"]
    if not positions:
        return with_note(messages, reminder, last=True)
    last = positions[-1]
    reminded = messages[last] | {"content": f"{messages[last]['content']}\n\n{reminder}"}
    return [*messages[:last], reminded, *messages[last + 1 :]]


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates refuse ids that aren't nine letters and digits, as other servers' aren't."""

    def short(call_id: str) -> str:
        if re.fullmatch("[A-Za-z0-9]{9}", call_id):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    def shortened(message: Message) -> Message:
        if "tool_calls" in message:
            return message | {
                "tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]
            }
        if message["role"] == "tool":
            return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
        return message

    return list(map(shortened, messages))


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each call in a turn of its own, followed by its result. Without matching ids, the order decides."""
    turns: list[Message] = []
    waiting: list[Message] = []  # calls that have not had their turn
    for message in messages:
        if message["role"] != "tool":
            turns += waiting
            waiting = [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())]
        elif waiting:
            ids, call_id = [turn["tool_calls"][0]["id"] for turn in waiting], message["tool_call_id"]
            turns.append(waiting.pop(ids.index(call_id) if call_id in ids else 0))
        if message["role"] == "tool" or not waiting:
            turns.append(message)
    return turns + waiting


def calls_as_text(messages: list[Message]) -> list[Message]:
    """For a template that knows no tools. Results become user turns, merged so that roles alternate."""
    turns: list[Message] = []
    after_result = False
    for message, following in zip_longest(messages, messages[1:]):
        is_result = message["role"] == "tool"
        if is_result:
            hint = "" if following and following["role"] in ("tool", "user") else _AFTER_RESULTS
            message = {"role": "user", "content": f"Result: {message['content']}{hint}"}
        elif calls := message.get("tool_calls"):
            written = GENERIC_FORMAT.write((c["function"]["name"], c["function"]["arguments"]) for c in calls)
            message = {"role": message["role"], "content": f"{message['content']}\n{written}".lstrip("\n")}
        if (is_result or after_result) and turns and turns[-1]["role"] == message["role"] == "user":
            message = {"role": "user", "content": f"{turns.pop()['content']}\n{message['content']}"}
        turns.append(message)
        after_result = is_result
    return turns


def describe_tools(tools: list[Tool]) -> str:
    example = GENERIC_FORMAT.head("NAME") + "{...}" + GENERIC_FORMAT.after
    lines = [f"You can call a tool by replying with JSON: {example}", "Tools:"]
    for function in (tool["function"] for tool in tools):
        lines.append(f"- {function['name']}: {function.get('description', '')}".rstrip(": "))
        parameters = function["parameters"]
        lines.append(f"  Arguments: {'{}' if has_no_parameters(parameters) else Sketch(parameters).text}")
    return "\n".join(lines)
