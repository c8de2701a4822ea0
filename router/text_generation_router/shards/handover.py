"""How the router reaches the shards on its own host, without relying on any name in the file system."""

import asyncio
import os
import socket


def follow_shards(handover: int, count: int) -> list[str]:
    """An address for each rank, which leads to its latest shard even if the socket's file is gone.

    A shard that listens sends its rank, with a descriptor of that file.
    """
    inbox = socket.socket(fileno=handover)
    held = [os.open(os.devnull, os.O_PATH) for _ in range(count)]

    def receive() -> None:
        rank, descriptors, _, _ = socket.recv_fds(inbox, 16, 1)
        for descriptor in descriptors:
            os.dup2(descriptor, held[int(rank)], inheritable=False)
            os.close(descriptor)

    asyncio.get_running_loop().add_reader(inbox, receive)
    return [f"unix:/proc/self/fd/{each}" for each in held]
