"""Plays all that `Span` allows against a decoder, which must have room for `MOST_DRAFTED` drafts."""

import random
from dataclasses import dataclass, field

import numpy as np
from decoding import BLOCKS, MOST_DRAFTED, SLOTS

from text_generation_server.models.decoder import BLOCK_TOKENS, Span


@dataclass
class _Player:
    """One sequence. Its state has taken in `certain` tokens, and its slot holds the inputs of `drafts`."""

    tokens: list[int]
    blocks: list[int]
    window_blocks: list[int]
    slot: int
    certain: int = 0
    drafts: list[int] = field(default_factory=list)
    snapshots: list[tuple[int, int]] = field(default_factory=list)
    setbacks: int = 2  # how often it may still go back
    logits: dict[int, np.ndarray] = field(default_factory=dict)

    def right(self, start, tokens):
        """How many of these tokens are the sequence's own."""
        wrong = (n for n, token in enumerate(tokens) if token != self.tokens[start + n])
        return next(wrong, len(tokens))

    def go_back(self, rng, free, freed):
        """To a snapshot, which it returns, or to position 0, and in a slot that may be dirty."""
        freed.append(self.slot)
        self.slot, self.drafts, self.setbacks = free.pop(), [], self.setbacks - 1
        self.certain, restore = rng.choice(self.snapshots or [(0, None)])
        return restore

    def next_span(self, rng, free, freed, longest_chunk):
        restore = None
        if self.certain and self.setbacks and free and rng.random() < 0.15:
            restore = self.go_back(rng, free, freed)
        right = min(self.right(self.certain, self.drafts), len(self.tokens) - self.certain - 1)
        accepted = rng.choice([right, right, rng.randint(0, right)])
        start = self.certain + accepted
        left = len(self.tokens) - start
        if accepted < MOST_DRAFTED and rng.random() < 0.3:  # drafts pile up, as a draft model's do
            known, drafted, guessed = 0, rng.choice([accepted, rng.randint(0, accepted)]), 1
        else:
            known = min(rng.choice([1, 1, 2, rng.randint(1, longest_chunk)]), left)
            drafted, guessed = 0, min(rng.choice([0, rng.randint(0, MOST_DRAFTED)]), left - known)
        tokens = self.tokens[start : start + known + guessed]
        if guessed and rng.random() < 0.4:
            tokens[rng.randrange(known, len(tokens))] ^= 1
        drafted += guessed
        run = self.drafts[:accepted] + tokens
        certain = self.certain + len(run) - drafted

        positions = range(self.certain + 1, min(certain + 1, len(self.tokens)))
        count = min(rng.choice([0, 0, 1, 2]), len(positions), len(free))
        taken = [(position, free.pop()) for position in sorted(rng.sample(positions, count))]
        self.snapshots += taken
        while len(self.snapshots) > 2:
            freed.append(self.snapshots.pop(rng.randrange(len(self.snapshots)))[1])
        self.certain, self.drafts = certain, run[len(run) - drafted :]
        return Span(
            start, tokens, self.blocks, self.window_blocks, self.slot, restore, taken, accepted, drafted
        )


def played_logits(decoder, sequences, seed, longest_chunk=40):
    """Like `logits_of`, with drafts that hold or don't, snapshots, and restarts from those or from nothing.

    Of a position that is computed more than once, the last logits count.
    """
    rng = random.Random(seed)
    blocks, window_blocks = rng.sample(range(BLOCKS), BLOCKS), rng.sample(range(BLOCKS), BLOCKS)
    free = rng.sample(range(SLOTS), SLOTS)

    def table(unused, tokens):
        return [unused.pop() for _ in range(0, len(tokens), BLOCK_TOKENS)]

    players = [
        _Player(list(tokens), table(blocks, tokens), table(window_blocks, tokens), free.pop())
        for tokens in sequences
    ]
    while pending := [player for player in players if player.certain < len(player.tokens)]:
        batch, freed = rng.sample(pending, rng.randint(1, len(pending))), []
        spans = [player.next_span(rng, free, freed, longest_chunk) for player in batch]
        rows = decoder.forward(spans, range(sum(len(span.tokens) for span in spans))).numpy().copy()
        for player, span in zip(batch, spans, strict=True):
            player.logits.update(enumerate(rows[: player.right(span.start, span.tokens)], span.start))
            rows = rows[len(span.tokens) :]
            if player.certain == len(player.tokens):
                freed += [player.slot, *(slot for _, slot in player.snapshots)]
        free += freed  # only now, as the step may have read them
    return [np.stack([player.logits[n] for n in range(len(player.tokens))]) for player in players]
