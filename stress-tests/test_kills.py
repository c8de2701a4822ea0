"""Random shards are killed and frozen under mixed streams, some of them slow, and no client can tell."""

import itertools
import os
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import pytest
from traffic import metric, mixed_requests, shards_of, slow_requests, wait_for_health

CLIENTS = 16
KILLS, FREEZES = int(os.environ.get("STRESS_KILLS", 6)), int(os.environ.get("STRESS_FREEZES", 1))


@pytest.mark.parametrize("traits", ["135M", "quantized-adapters", "hybrid"])
def test_no_request_is_lost_or_changed(deploy, traits):
    rng = random.Random(traits)
    flags = ["--num-shard", 2, "--max-restarts", KILLS + FREEZES, "--step-timeout", 8]
    with deploy(traits, *flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        usual, slow = server.spread(mixed_requests(2 * CLIENTS, 120)), server.spread(slow_requests(12))
        requests = usual + slow
        undisturbed = list(pool.map(lambda request: list(server.stream(**request)), usual))
        undisturbed += [list(server.stream(**request)) for request in slow]  # alone, so that steps wait
        assert all(events[-1].get("details") for events in undisturbed)
        done = threading.Event()

        def client(first):
            for count, number in enumerate(itertools.cycle(range(first, len(requests), CLIENTS))):
                if done.is_set():
                    return count
                assert list(server.stream(**requests[number])) == undisturbed[number], requests[number]

        clients = [pool.submit(client, first) for first in range(CLIENTS)]
        noticed, pauses = [], []
        try:
            for kill in rng.sample([True] * KILLS + [False] * FREEZES, KILLS + FREEZES):
                time.sleep(rng.uniform(0.2, 6))  # which also hits replays
                for each in clients:
                    assert not each.done(), each.result()
                victim = rng.choice(shards_of(server))
                victim.kill() if kill else victim.suspend()
                delay = wait_for_health(server, 503)
                noticed += [delay] * kill
                pauses.append(wait_for_health(server, 200))
        finally:
            done.set()
        streams = sum(each.result() for each in clients)
        assert server.log.count("Restarting the shards") == KILLS + FREEZES
        assert metric(server, "tgi_request_missed_steps") > 0
        replayed = sum(map(int, re.findall(r"Replaying (\d+)", server.log)))
    print(f"\n{traits}: {KILLS} SIGKILLs and {FREEZES} SIGSTOPs under {CLIENTS} clients, {replayed} replays.")
    print(f"{streams} streams, all identical to their undisturbed runs.")
    print(f"/health showed each kill within {max(noticed):.2f} s. Median restart: {median(pauses):.1f} s.")
    assert replayed >= (KILLS + FREEZES) * CLIENTS / 2
    assert max(noticed) < 2
