"""Seconds until the server is ready, and the memory of all its processes while it loads and after a request.

Flags that this script doesn't know go to the launcher.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import servers
from benchmarks.workloads import DEFAULT_MODEL, WORKLOADS

_SAMPLE_SECONDS = 0.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model-id", default=DEFAULT_MODEL)
    options, launcher_flags = parser.parse_known_args()

    with servers.launched(options.model_id, launcher_flags) as server, ThreadPoolExecutor(1) as pool:
        connecting, peak = pool.submit(server.connect), 0
        while not connecting.done():
            peak = max(peak, server.memory())
            time.sleep(_SAMPLE_SECONDS)
        WORKLOADS["json"].warm_up(connecting.result())
        print(
            f"Loading takes at most {peak / 1e6:,.0f} MB, and serving {server.memory() / 1e6:,.0f} MB (PSS)."
        )
    # Reading the memory slows a start down, so another is timed.
    with servers.launched(options.model_id, launcher_flags) as server:
        server.connect()
        print(f"Ready after {server.seconds_to_ready:.1f} s.")


if __name__ == "__main__":
    main()
