"""Ranks that meet in a store which earlier processes have used. Threads stand for the processes."""

import queue
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch.distributed as dist

from text_generation_proto.launch import StartupError
from text_generation_server.distributed.rendezvous import join_group


@pytest.fixture
def join():
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:

        def run(rank, host="10.0.0.1", settings=None, secret="secret", on_break=lambda reason: None):
            return pool.submit(
                join_group, store, rank, 2, f"{host}:{rank}", settings or {"a": "1"}, [], secret, on_break
            )

        yield run
    for rank in range(2):
        store.set(f"text-generation-server/card/{rank}", "gone")  # ends the threads that watch


def test_a_new_process_ends_the_old_group_and_waits_for_new_partners(join):
    broken = queue.Queue()
    old = [future.result(10) for future in [join(0, on_break=broken.put), join(1)]]
    old[0].store.set("key", "old")
    assert old[1].store.get("key") == b"old" and broken.empty()

    second = join(1, "10.0.0.2")
    assert broken.get(timeout=10) == "another shard has started anew"
    assert not wait([second], 0.3).done
    for new in (join(0).result(10), second.result(10)):
        assert new.addresses == ["10.0.0.1:0", "10.0.0.2:1"] and not new.store.check(["key"])


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"secret": "another"}, "another SHARD_SECRET"),
        ({"settings": {"a": "2"}}, "a is . for shard ., but . for shard ."),
        ({"host": "127.0.0.1"}, "--master-addr"),
    ],
)
def test_both_ranks_refuse_a_misfit_and_forget_it_later(join, other, named):
    for future in [join(0), join(1, **other)]:
        with pytest.raises(StartupError, match=named):
            future.result(10)
    assert all(future.result(10).addresses for future in [join(0), join(1)])
