"""A launcher's place in a group of shards, as torchrun's variables give it."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass

from text_generation_launcher.flags import values
from text_generation_proto.launch import StartupError

_LEAST = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "MASTER_PORT": 1}


@dataclass(frozen=True)
class Place:
    rank: int
    shards: int
    local_rank: int
    local_shards: int
    master_port: int
    master: str
    interface: str | None  # the operator's choice for torch.distributed


def find_place(environment: Mapping[str, str]) -> Place | None:
    # Other tools set RANK and WORLD_SIZE too, with no wish for a shard without a router.
    if "TORCHELASTIC_RUN_ID" not in environment:
        return None
    if missing := [name for name in (*_LEAST, "MASTER_ADDR") if not environment.get(name)]:
        raise StartupError(
            f"torchrun's TORCHELASTIC_RUN_ID is set, but not {missing[0]}; set both or neither"
        )
    numbers = []
    for name, least in _LEAST.items():
        try:
            numbers.append(values.whole_number(least, 65535)(environment[name]))
        except argparse.ArgumentTypeError as error:
            raise StartupError(f"torchrun's variable {name}: {error}") from None
    rank, shards, local_rank, local_shards, port = numbers
    master, interface = environment["MASTER_ADDR"].strip("[]"), environment.get("GLOO_SOCKET_IFNAME")
    return Place(rank, shards, local_rank, local_shards, port, master, interface)
