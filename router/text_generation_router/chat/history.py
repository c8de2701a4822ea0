"""Rewrites a conversation into what a given template can take."""

import hashlib
import re
from collections import OrderedDict
from functools import partial
from itertools import pairwise
from typing import Any

from text_generation_proto.formats.chat_format import ChatFormat
from text_generation_proto.formats.probe import THOUGHT_KEYS
from text_generation_proto.formats.tools import ToolFormat
from text_generation_proto.json_writer import dumps

# In transformers' form: `content` is a string, and a call's `arguments` are parsed.
Message = dict[str, Any]
Tool = dict[str, Any]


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


def with_thoughts(messages: list[Message], form: ChatFormat) -> list[Message]:
    """Puts past thinking where the template looks for it."""

    def moved(message: Message) -> Message:
        thought = message.get(THOUGHT_KEYS[0])
        if message["role"] != "assistant" or not (thought or form.needs_thought):
            return message
        if form.thought_key == "thinking" and message.get("tool_calls") and message["content"]:
            # Harmony's templates take the words before a call for its thinking, and refuse to have both.
            return message | {"thinking": f"{thought}\n{message['content']}", "content": ""}
        return message | {form.thought_key: thought or ""}

    return list(map(moved, messages))


def with_tools_listed(messages: list[Message], tools: list[Tool], form: ToolFormat) -> list[Message]:
    """For a template that writes calls, but leaves it to the caller to show the tools."""
    lines = [
        "You have these tools:",
        *(dumps(tool["function"], ensure_ascii=False) for tool in tools),
        f"If you need one, call it like this: {form.write([('NAME', {'KEY': 'VALUE'})])}",
    ]
    return with_note(messages, "\n".join(lines), last=False) if tools else messages


def with_calls(messages: list[Message], form: ChatFormat) -> list[Message]:
    """For a template with a syntax for calls. What it would drop of them goes into the messages' text."""
    messages = with_short_ids(messages)
    if not form.tools.betweens:
        messages = one_call_a_turn(messages)
    if not form.shows_system_after_result:
        messages = _with_system_in_question(messages)
    if not form.takes_user_after_result:
        messages = _with_results_answered(messages)
    return [
        _past_calls(each, form)
        if each.get("tool_calls")
        else each | {"role": "user"}
        if each["role"] == "tool" and not form.shows_results
        else each
        for each in messages
    ]


def _with_system_in_question(messages: list[Message]) -> list[Message]:
    """Mistral's older templates put it into the last user message, but only if nothing follows that."""
    if messages[0]["role"] != "system" or messages[-1]["role"] == "user":
        return messages
    return with_note(messages[1:], messages[0]["content"], last=True)


def _with_results_answered(messages: list[Message]) -> list[Message]:
    """Mistral's templates want the model to speak between a result and the user, who may have cut in."""
    turns = messages[:1]
    for before, message in pairwise(messages):
        if (before["role"], message["role"]) == ("tool", "user"):
            turns.append({"role": "assistant", "content": "OK."})
        turns.append(message)
    return turns


def _past_calls(message: Message, form: ChatFormat) -> Message:
    def arguments(call: Message) -> Any:
        """Those of a call that was cut off are text, which many templates take only as a value."""
        given = call["function"]["arguments"]
        return given if isinstance(given, dict) else {"arguments": given}

    calls = message["tool_calls"]
    if (past := form.past_calls) is None:
        written = form.tools.write((call["function"]["name"], arguments(call)) for call in calls)
        return {"role": "assistant", "content": f"{message['content']}\n{written}".lstrip("\n")}
    write = partial(dumps, ensure_ascii=False) if past.arguments_as_text else lambda value: value
    calls = [call | {"function": call["function"] | {"arguments": write(arguments(call))}} for call in calls]
    content = None if past.hidden_by_content else message["content"] or past.no_content
    return message | {"content": content, "tool_calls": calls}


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
    waiting: OrderedDict[int, Message] = OrderedDict()  # calls that have not had their turn, by position
    positions: dict[str, int] = {}
    for message in messages:
        if message["role"] != "tool":
            turns += waiting.values()
            calls = list(enumerate(message.get("tool_calls", ())))
            silent = message | dict.fromkeys(message.keys() & {"content", *THOUGHT_KEYS}, "")
            waiting = OrderedDict((at, (silent if at else message) | {"tool_calls": [c]}) for at, c in calls)
            positions = {call["id"]: at for at, call in reversed(calls)}
        elif waiting:
            answered = waiting.pop(positions.get(message["tool_call_id"], -1), None)
            turns.append(answered or waiting.popitem(last=False)[1])
        if message["role"] == "tool" or not waiting:
            turns.append(message)
    return [*turns, *waiting.values()]
