"""A warper under which a model writes a given text, wherever the grammar lets it."""

from dataclasses import dataclass


@dataclass
class Recite:
    tokens: list[int]
    written: int = 0

    def __call__(self, input_ids, scores):
        scores[:, self.tokens[min(self.written, len(self.tokens) - 1)]] += 1000
        self.written += 1
        return scores
