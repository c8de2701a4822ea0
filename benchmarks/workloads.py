"""What the benchmarks ask for, and what they count."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import natural
from benchmarks.load import Body, Client, Reply
from benchmarks.tasks.task import chat, closed_object, json_chat
from text_generation_launcher.model.download import ModelSource

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Figures = dict[str, float]
_CLOSE = {"on_length": "close"}  # which other servers ignore


def model_folder(model_id: str) -> Path:
    folder, _ = ModelSource(model_id, revision=None, cache=None, with_code=False).download()
    return Path(folder)


class RunError(Exception):
    """A run that has no figure, as the server did not do the work."""


@dataclass(frozen=True)
class Vocabulary:
    """Common words of one token each, so that a prompt has an exact length."""

    model: str

    @cached_property
    def words(self) -> list[str]:
        name = "tokenizer.json"
        path = Path(self.model, name) if Path(self.model).is_dir() else hf_hub_download(self.model, name)
        tokenizer = Tokenizer.from_file(str(path))
        early = tokenizer.decode_batch([[token] for token in range(min(8000, tokenizer.get_vocab_size()))])
        return [
            word.strip()
            for word in early
            if re.fullmatch(r" [a-z]{4,}", word)
            and len(tokenizer.encode(word, add_special_tokens=False)) == 1
        ]

    def text(self, rng: random.Random, tokens: int) -> str:
        return "".join(f" {word}" for word in rng.choices(self.words, k=tokens))


@dataclass(frozen=True)
class Workload:
    """Completions of random words. Subclasses ask for other things, or count something else."""

    clients: int
    requests: int
    prompt_tokens: int = 128
    new_tokens: int = 128
    deck: Callable[[Path], list[Body]] | None = None  # natural text, in place of `bodies` and its lengths

    metrics: ClassVar[tuple[str, ...]] = ("tokens/s",)  # the figures that servers are ranked by
    lower_is_better: ClassVar[bool] = False

    def scaled(self, scale: float) -> "Workload":
        """Every client keeps at least one request."""
        return replace(self, requests=max(self.clients, round(self.requests * scale)))

    def bodies(self, vocabulary: Vocabulary, rng: random.Random) -> list[Body]:
        prompts = (vocabulary.text(rng, self.prompt_tokens) for _ in range(self.requests))
        return [_completion(prompt, self.new_tokens) for prompt in prompts]

    def warm_up(self, client: Client) -> None:
        body = chat(None, "Warming up", 4) if self.deck else _completion("Warming up", 4)
        _require_answers(client.send([body] * 2, clients=2))

    def send(self, client: Client, bodies: Sequence[Body]) -> list[Reply]:
        return client.send(bodies, self.clients)

    def figures(self, replies: Sequence[Reply]) -> Figures:
        _require_full_length(replies)
        return {"tokens/s": sum(reply.new_tokens for reply in replies) / seconds(replies)}

    def measure(self, client: Client, vocabulary: Vocabulary) -> Figures:
        """One run with new prompts."""
        return self.figures(self.send(client, self.bodies(vocabulary, random.Random())))


class Prefill(Workload):
    metrics = ("prompt tokens/s",)

    def figures(self, replies: Sequence[Reply]) -> Figures:
        _require_full_length(replies)
        return {"prompt tokens/s": sum(reply.prompt_tokens for reply in replies) / seconds(replies)}


class LongContext(Workload):
    metrics = ("prompt tokens/s", "decode tokens/s")

    def figures(self, replies: Sequence[Reply]) -> Figures:
        _require_full_length(replies)
        reading = sum(reply.arrivals[0] - reply.sent for reply in replies)
        writing = sum(reply.ended - reply.arrivals[0] for reply in replies)
        return {
            "prompt tokens/s": sum(reply.prompt_tokens for reply in replies) / reading,
            "decode tokens/s": sum(reply.new_tokens - 1 for reply in replies) / writing,
        }


class Stall(Workload):
    """One client's long prompt arrives while the others stream. Their gaps count until it is answered."""

    metrics = ("p99 ms between chunks",)
    lower_is_better = True

    def scaled(self, scale: float) -> Workload:
        return self

    def bodies(self, vocabulary: Vocabulary, rng: random.Random) -> list[Body]:
        running = [_completion(vocabulary.text(rng, 32), self.new_tokens) for _ in range(self.clients - 1)]
        return [*running, _completion(vocabulary.text(rng, self.prompt_tokens), 1)]

    def send(self, client: Client, bodies: Sequence[Body]) -> list[Reply]:
        return client.interrupt(bodies[:-1], bodies[-1])

    def figures(self, replies: Sequence[Reply]) -> Figures:
        *streams, late = replies
        _require_answers([late, *(stream for stream in streams if stream.refusal or stream.reported_error)])
        if any(0 < stream.ended < late.ended for stream in streams):
            raise RunError("a stream ended before the long prompt was answered")
        gaps = sorted(
            1000 * (after - before)
            for stream in streams
            for before, after in pairwise(stream.arrivals)
            if after > late.sent and before < late.ended
        )
        return {
            "p99 ms between chunks": gaps[int(0.99 * len(gaps))],
            "p50 ms": gaps[len(gaps) // 2],
            "max ms": gaps[-1],
            "s to answer the long prompt": late.ended - late.sent,
        }


class Newcomer(Workload):
    """One caller sends all its requests at once. Then another, told apart by its salt, sends a short one."""

    metrics = ("ms to the first token",)
    lower_is_better = True

    def bodies(self, vocabulary: Vocabulary, rng: random.Random) -> list[Body]:
        late = _completion(vocabulary.text(rng, 32), 1) | {"cache_salt": "newcomer"}
        return [*super().bodies(vocabulary, rng), late]

    def send(self, client: Client, bodies: Sequence[Body]) -> list[Reply]:
        return client.overtake(bodies[:-1], bodies[-1])

    def figures(self, replies: Sequence[Reply]) -> Figures:
        *backlog, late = replies
        _require_answers([late, *(reply for reply in backlog if reply.refusal)])
        first = late.arrivals[0]
        return {
            "ms to the first token": 1000 * (first - late.sent),
            "requests that began sooner": sum(min(each.arrivals, default=first) < first for each in backlog),
        }


class Documents(Workload):
    """Chats that each bring their own schema. `prompt_tokens` is the user's words, without the template."""

    metrics = ("valid documents/s",)

    def bodies(self, vocabulary: Vocabulary, rng: random.Random) -> list[Body]:
        return [self._chat(None, _properties(vocabulary, rng), vocabulary, rng) for _ in range(self.requests)]

    def warm_up(self, client: Client) -> None:
        body = json_chat("Warming up", "Answer in JSON.", closed_object({"ready": {"type": "boolean"}}), 16)
        _require_answers(client.send([body] * 2, clients=2))

    def figures(self, replies: Sequence[Reply]) -> Figures:
        _require_answers(replies)
        valid = [reply for reply in replies if reply.document is not None]
        return {
            "valid documents/s": len(valid) / seconds(replies),
            "% valid": 100 * len(valid) / len(replies),
            "tokens a document": fmean(reply.new_tokens for reply in valid or replies),
            "tokens a prompt": fmean(reply.prompt_tokens for reply in replies),
        }

    def _chat(
        self, system: str | None, properties: dict[str, Any], vocabulary: Vocabulary, rng: random.Random
    ) -> Body:
        user = f"Answer in JSON:{vocabulary.text(rng, self.prompt_tokens)}"
        return json_chat(system, user, closed_object(properties), self.new_tokens) | _CLOSE


class SharedPrefix(Documents):
    """One schema and one system prompt of 1,000 tokens, which no server has seen when a run starts."""

    def bodies(self, vocabulary: Vocabulary, rng: random.Random) -> list[Body]:
        system, properties = vocabulary.text(rng, 1000), _properties(vocabulary, rng)
        return [self._chat(system, properties, vocabulary, rng) for _ in range(self.requests)]


WORKLOADS = {
    "chat1": Workload(clients=1, requests=4, deck=natural.chats),
    "chat16": Workload(clients=16, requests=32, deck=natural.chats),
    "read": Prefill(clients=1, requests=2, deck=natural.readings),
    "args1": Documents(clients=1, requests=8, deck=natural.arguments),
    "args16": Documents(clients=16, requests=32, deck=natural.arguments),
    "batch": Workload(clients=16, requests=32),
    "json": Documents(clients=16, requests=48, prompt_tokens=51, new_tokens=256),
    "prefix": SharedPrefix(clients=16, requests=32, prompt_tokens=51, new_tokens=256),
    "crowd": Workload(clients=128, requests=128, prompt_tokens=64, new_tokens=64),
    "long": LongContext(clients=1, requests=1, prompt_tokens=8000, new_tokens=64),
    "stall": Stall(clients=16, requests=16, prompt_tokens=4000, new_tokens=1024),
    "newcomer": Newcomer(clients=1, requests=32, prompt_tokens=1000, new_tokens=32),
}


def seconds(replies: Sequence[Reply]) -> float:
    return max(reply.ended for reply in replies) - min(reply.sent for reply in replies)


def _completion(prompt: str, new_tokens: int) -> Body:
    return {"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True}


def _properties(vocabulary: Vocabulary, rng: random.Random) -> dict[str, Any]:
    """Eight fields with keys of two words: two of each kind, in any order."""
    kinds: list[Callable[[], dict[str, Any]]] = [
        lambda: {"type": "boolean"},
        lambda: {"type": "integer", "minimum": 0, "maximum": 999},
        lambda: {"type": "string", "enum": rng.sample(vocabulary.words, 4)},
        lambda: {"type": "string", "maxLength": 24},
    ]
    words = iter(rng.sample(vocabulary.words, 16))
    return {f"{next(words)}_{next(words)}": kind() for kind in rng.sample(kinds * 2, 8)}


def _require_answers(replies: Sequence[Reply]) -> None:
    if errors := [reply.error for reply in replies if reply.error]:
        raise RunError(f"{len(errors)} of {len(replies)} requests failed: {errors[0]}")


def _require_full_length(replies: Sequence[Reply]) -> None:
    _require_answers(replies)
    for reply in replies:
        if reply.new_tokens != reply.body["max_tokens"]:
            raise RunError(f"a stream ended after {reply.new_tokens} of {reply.body['max_tokens']} tokens")
