"""Fills in the flags that depend on others or on the machine, and refuses those that contradict."""

import argparse
from collections.abc import Mapping

from text_generation_launcher.flags import values
from text_generation_launcher.flags.torchrun import find_place
from text_generation_launcher.machine.gpus import Gpus, find_gpus
from text_generation_proto.launch import StartupError

_GRAPH_SIZES = (1, 2, 4, 8, 16, 32)
# A step of this many tokens keeps the device busy, and holds up the running requests only briefly.
_STEP_TOKENS = {"cpu": 512, "cuda": 2048}
_LEAST_SECRET = 16  # characters; a shard does not slow down those who guess


def settle(flags: argparse.Namespace, environment: Mapping[str, str]) -> None:
    flags.gpus = Gpus() if flags.shard_host else find_gpus(environment)
    _settle_device(flags)
    _settle_hosts(flags, environment)
    _settle_shards(flags)
    _settle_budgets(flags)


def _settle_device(flags: argparse.Namespace) -> None:
    flags.device = "cuda" if flags.gpus.count and flags.backend != "fused" else "cpu"
    if flags.device == "cpu":
        return
    for name, value in (("--quantize", flags.quantize), ("--cpu-kernels", flags.cpu_kernels)):
        if value:
            raise StartupError(
                f"{name} works only on the CPU, and a GPU is visible; "
                "drop it, or set CUDA_VISIBLE_DEVICES to the empty string"
            )
    if flags.cuda_graphs is None:
        flags.cuda_graphs = list(_GRAPH_SIZES)


def _settle_hosts(flags: argparse.Namespace, environment: Mapping[str, str]) -> None:
    place = flags.place = find_place(environment)
    flags.shard_secret = None
    if not (place or flags.shard_host):
        return
    secret = environment.get("SHARD_SECRET", "").strip()
    if len(secret) < _LEAST_SECRET or not (secret.isascii() and secret.isprintable()):
        raise StartupError(
            f"shards on TCP need a secret: set SHARD_SECRET to the same {_LEAST_SECRET} or more printable "
            "ASCII characters for the router and for torchrun, such as those of `openssl rand -hex 32`"
        )
    flags.shard_secret = values.Secret(secret)
    if not place:
        return
    if flags.shard_host:
        raise StartupError("--shard-host is for the router; drop it, or start the router outside torchrun")
    if flags.num_shard not in (None, place.shards):
        raise StartupError(f"--num-shard {flags.num_shard} contradicts torchrun's {place.shards}; drop it")
    if flags.backend == "fused" and place.local_shards < place.shards:
        raise StartupError("--backend fused needs all the shards on one host; drop it")
    if flags.shard_port + place.shards > 65536:
        raise StartupError(
            f"--shard-port {flags.shard_port} leaves no room for {place.shards} shards; lower it"
        )
    flags.num_shard = place.shards
    flags.master_addr = flags.master_port = None  # they are torchrun's variables, which are not ignored


def _settle_shards(flags: argparse.Namespace) -> None:
    gpus = flags.gpus.count if flags.device == "cuda" else 0
    takes_all = flags.gpus.declared if flags.sharded is None else flags.sharded
    flags.num_shard = flags.num_shard or (gpus if takes_all else 1) or 1
    if flags.sharded is True and flags.num_shard == 1 and not flags.shard_host:
        raise StartupError("--sharded true needs two or more GPUs, or --num-shard 2 or more")
    if flags.place and 0 < gpus <= flags.place.local_rank:
        raise StartupError(
            f"each shard needs a GPU, but this host has {gpus}; lower torchrun's --nproc-per-node"
        )
    if not flags.place and 0 < gpus < flags.num_shard:
        raise StartupError(
            f"--num-shard {flags.num_shard} needs a GPU for each shard, but there are {gpus}; "
            "lower it, or change CUDA_VISIBLE_DEVICES"
        )
    if gpus and flags.gpus.name:
        flags.compute_type = flags.compute_type or f"{flags.num_shard}-{flags.gpus.name}"
    if flags.sharded is False and flags.num_shard > 1:
        raise StartupError(f"--sharded false contradicts --num-shard {flags.num_shard}; drop one of them")


def _settle_budgets(flags: argparse.Namespace) -> None:
    flags.max_buffered_bytes = flags.max_buffered_bytes or max(256 << 20, flags.payload_limit)
    if flags.max_buffered_bytes < flags.payload_limit:
        raise StartupError(
            f"--max-buffered-bytes {flags.max_buffered_bytes} is below --payload-limit {flags.payload_limit}"
        )
    flags.max_batch_prefill_tokens = flags.max_batch_prefill_tokens or _STEP_TOKENS[flags.device]
    if flags.max_input_length and flags.max_input_tokens:
        raise StartupError("--max-input-length is the old name of --max-input-tokens; give only one")
    flags.max_input_tokens = flags.max_input_tokens or flags.max_input_length
    prompt, total, cache = flags.max_input_tokens, flags.max_total_tokens, flags.max_batch_total_tokens
    if prompt and total and prompt >= total:
        raise StartupError(f"--max-input-tokens {prompt} must be below --max-total-tokens {total}")
    if total and cache and total > cache:
        raise StartupError(f"--max-total-tokens {total} must not exceed --max-batch-total-tokens {cache}")
