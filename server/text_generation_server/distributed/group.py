"""The ranks: torch.distributed introduces them and, on one host, shared memory does the rest.

An all-reduce through gloo takes over a millisecond, and a step needs two for each layer. Tensors on GPUs go
through NCCL.
"""

import math
import mmap
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import DTypeLike, NDArray
from torch._C._distributed_c10d import Store

from text_generation_proto.launch import StartupError, abandon
from text_generation_server.kernels.memory import map_private

_LOADING_TIMEOUT = timedelta(minutes=30)  # how long a rank waits for the slowest to load its weights
_CONNECT_SECONDS = 60  # for ranks on several hosts, which have all just met in the store


class RankGroup:
    """Every rank must make the same calls in the same order."""

    def __init__(
        self,
        rank: int,
        size: int,
        rendezvous: Path | Store,  # without torchrun a file, as a TCP store listens on every address
        cuda: bool = False,
        *,
        local_size: int | None = None,  # the ranks on this host; by default, all
        interface: str = "lo",
    ) -> None:
        self.rank, self.size, self.local_size = rank, size, local_size or size
        self.on_one_host = self.local_size == size
        if size == 1:
            return
        os.environ["GLOO_SOCKET_IFNAME"] = interface
        if cuda and self.on_one_host:  # NCCL's sockets only introduce the ranks
            os.environ.update(NCCL_SOCKET_IFNAME="=lo", NCCL_NET="Socket")
        if cuda:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
            os.environ["NCCL_RAS_ENABLE"] = "0"  # its monitor would take a fixed port
        way: dict[str, Any] = (
            {"init_method": f"file://{rendezvous}"} if isinstance(rendezvous, Path) else {"store": rendezvous}
        )
        backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
        with nullcontext() if self.on_one_host else _connecting_hosts(rank, interface):
            dist.init_process_group(backend, rank=rank, world_size=size, timeout=_LOADING_TIMEOUT, **way)

    def minimum(self, value: int) -> int:
        least = torch.tensor(value)
        if self.size > 1:
            dist.all_reduce(least, dist.ReduceOp.MIN)
        return int(least)

    def shared_zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """An array that all ranks see. It has no name, so nothing outlives the processes."""
        assert self.on_one_host
        count = math.prod(shape)
        size = count * np.dtype(dtype).itemsize
        memory = map_private(size) if self.size == 1 else self._map_shared(size)
        return np.frombuffer(memory, dtype, count).reshape(shape)

    def _map_shared(self, size: int) -> mmap.mmap:
        owner = torch.zeros(2, dtype=torch.int64)  # rank 0's process and file descriptor
        if self.rank == 0:
            descriptor = os.memfd_create("text-generation-server")
            os.ftruncate(descriptor, size)
            owner = torch.tensor([os.getpid(), descriptor])
        dist.broadcast(owner, src=0)
        if self.rank != 0:
            descriptor = os.open("/proc/{}/fd/{}".format(*owner.tolist()), os.O_RDWR)
        memory = mmap.mmap(descriptor, size)
        dist.barrier()  # all have opened it
        os.close(descriptor)
        return memory

    def close(self) -> None:
        if self.size > 1:
            dist.destroy_process_group()


@contextmanager
def _connecting_hosts(rank: int, interface: str) -> Iterator[None]:
    """Over an interface that leads elsewhere, gloo fails on one side, if any, and waits on the other."""
    names = ", ".join(name for _, name in socket.if_nameindex())
    reason = (
        f"shard {rank} cannot reach the others over {interface}; check the firewall, "
        f"and GLOO_SOCKET_IFNAME on every host. This one has {names}"
    )
    timer = threading.Timer(_CONNECT_SECONDS, abandon, [reason], {"transient": False})
    timer.start()
    try:
        yield
    except RuntimeError as error:
        store_is_lost = isinstance(error, dist.DistStoreError | dist.DistNetworkError)
        raise StartupError(f"{reason} ({error})", transient=store_is_lost) from error
    finally:
        timer.cancel()
