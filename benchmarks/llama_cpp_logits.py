"""Writes llama.cpp's float32 logits for a JSON list of windows. It needs only llama-cpp-python."""

import json
import sys

from llama_cpp import Llama


def main(path: str, window: str) -> None:
    model = Llama(path, n_ctx=int(window), n_batch=int(window), logits_all=True, verbose=False)
    for tokens in json.load(sys.stdin):
        model.reset()
        model.eval(tokens)
        sys.stdout.buffer.write(model.scores[: len(tokens)].tobytes())


if __name__ == "__main__":
    main(*sys.argv[1:])
