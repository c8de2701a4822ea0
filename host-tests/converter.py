"""Runs llama.cpp's converter once for each line of arguments on standard input, and prints each exit status.

Its imports take longer than a tiny model does, and it has a `gguf` package of its own.
"""

import json
import multiprocessing
import runpy
import sys


def run(main, arguments):
    sys.argv[1:], sys.stdout = arguments, sys.stderr
    main()


if __name__ == "__main__":
    sys.path[:0] = [source := sys.argv[1], f"{source}/gguf-py"]
    main = runpy.run_path(f"{source}/convert_hf_to_gguf.py")["main"]
    from transformers import AutoTokenizer, TokenizersBackend  # noqa: F401

    for line in sys.stdin:
        # It keeps a conversion's options in its classes.
        (
            child := multiprocessing.get_context("fork").Process(target=run, args=(main, json.loads(line)))
        ).start()
        child.join()
        print(child.exitcode, flush=True)
