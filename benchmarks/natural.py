"""Requests in natural text, from a folder of data; docs/performance.md describes its two files."""

import json
import random
from pathlib import Path

from benchmarks.load import Body
from benchmarks.results import json_lines
from benchmarks.tasks.task import MAX_TOKENS, chat, json_chat

_CHATS = {"writing", "roleplay", "reasoning", "stem", "humanities", "math", "math_reasoning", "coding"}
_READINGS = {"summarization", "rag"}
_LONGEST_READING = 3500  # characters


def chats(data: Path) -> list[Body]:
    return [chat(None, text, 64) | {"ignore_eos": True} for text in _prompts(data, _CHATS)]


def readings(data: Path) -> list[Body]:
    texts = (text for text in _prompts(data, _READINGS) if len(text) < _LONGEST_READING)
    return [chat(None, text, 1) | {"ignore_eos": True} for text in texts]


def arguments(data: Path) -> list[Body]:
    """The schema stands in the system message and we don't show it again, so all servers see one prompt."""
    bodies = []
    for task in json_lines(data / "tool-calls.jsonl"):
        if task["kind"] == "simple":
            function = task["tools"][0]["function"]
            schema, question = function["parameters"], task["messages"][-1]["content"]
            system = f"Give the arguments of {function['name']} as JSON. The schema: {json.dumps(schema)}"
            bodies.append(json_chat(system, question, schema, MAX_TOKENS) | {"show_schema": False})
    return bodies


def deal(deck: list[Body], clients: int, count: int, run: int, seed: int) -> list[Body]:
    """No request comes twice, as a server would have it cached. A seventh of them is for a lone client."""
    shuffled, lone = random.Random(seed).sample(deck, len(deck)), len(deck) // 7
    share = shuffled[:lone] if clients == 1 else shuffled[lone:]
    return share[run * count : (run + 1) * count]


def _prompts(data: Path, categories: set[str]) -> list[str]:
    return [each["text"] for each in json_lines(data / "prompts.jsonl") if each["category"] in categories]
