"""A stateful warper in a package of its own. Install it with `pip install examples/cooldown-warper`."""

from collections import deque

import torch


class Cooldown:
    """After the model has written a token, it may not write it again for `steps` tokens."""

    def __init__(self, steps: int = 8) -> None:
        if not 1 <= steps <= 1000:
            raise ValueError("steps must be from 1 to 1000")
        self.recent: deque[int] = deque(maxlen=steps)
        self.started = False

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        # Each request has an instance of its own, which is called once for each token. The first call
        # sees only the prompt, and every later one sees one more token.
        if self.started:
            self.recent.append(int(input_ids[0, -1]))
        self.started = True
        scores[0, list(self.recent)] = -torch.inf
        return scores
