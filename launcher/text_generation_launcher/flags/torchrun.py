"""The variables that torchrun gives each launcher that it starts."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass

from text_generation_proto.flag_values import whole_number
from text_generation_proto.launch import StartupError

RUN_ID, RESTART_COUNT = "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"
_LEAST = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "MASTER_PORT": 1}


@dataclass(frozen=True)
class TorchrunEnv:
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    master_port: int
    master_addr: str
    interface: str | None  # the operator's choice for torch.distributed
    nccl_interface: str | None
    restarted: bool

    @property
    def spans_hosts(self) -> bool:
        return self.local_world_size < self.world_size


def read_torchrun_env(environment: Mapping[str, str]) -> TorchrunEnv | None:
    # Other tools set RANK and WORLD_SIZE too, with no wish for a shard without a router.
    if RUN_ID not in environment:
        return None
    if missing := [name for name in (*_LEAST, "MASTER_ADDR") if not environment.get(name)]:
        raise StartupError(
            f"torchrun's TORCHELASTIC_RUN_ID is set, but not {missing[0]}; set both or neither"
        )
    numbers = {}
    for name, least in _LEAST.items():
        try:
            numbers[name.lower()] = whole_number(least, 65535)(environment[name])
        except argparse.ArgumentTypeError as error:
            raise StartupError(f"torchrun's variable {name}: {error}") from None
    return TorchrunEnv(
        **numbers,
        master_addr=environment["MASTER_ADDR"].strip("[]"),
        interface=environment.get("GLOO_SOCKET_IFNAME"),
        nccl_interface=environment.get("NCCL_SOCKET_IFNAME"),
        restarted=environment.get(RESTART_COUNT, "0") != "0",
    )
