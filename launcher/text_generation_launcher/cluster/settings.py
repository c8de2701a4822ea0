"""What the children of different launchers need to find each other, and to check that they are alike."""

import hashlib
import json
from dataclasses import replace
from importlib.metadata import version

from text_generation_launcher.cluster import network
from text_generation_launcher.flags.resolve import Flags
from text_generation_launcher.flags.torchrun import TorchrunEnv
from text_generation_proto.flags import FLAGS, Flag
from text_generation_proto.launch import RouterSettings, ShardSettings
from text_generation_proto.remote import PING_SECONDS

_SHARED = [flag for flag in FLAGS if flag.shared]


def under_torchrun(
    shard: ShardSettings,
    flags: Flags,
    torchrun: TorchrunEnv,
    address: str,
    interface: str,
    model_sha: str | None,
    adapter_digests: dict[str, str],
) -> ShardSettings:
    found = {"the model's commit": json.dumps(model_sha), "the device": json.dumps(flags.device)}
    found["the digest of each adapter"] = json.dumps(adapter_digests or None)
    found["the number of names in GLOO_SOCKET_IFNAME"] = str(len(interface.removesuffix(",").split(",")))
    return replace(
        shard,
        address=network.join_address(address, flags.shard_port + torchrun.rank),
        interface=interface,
        ping_seconds=min(flags.step_timeout, PING_SECONDS),
        shared_settings=_shared_settings(flags, _SHARED) | found,
        given_flags=sorted(flags.given),
    )


def with_remote_shards(router: RouterSettings, flags: Flags, shard_host: str) -> RouterSettings:
    """The router insists only on the flags that it was given. It takes the rest from the shards."""
    return replace(
        router,
        first_shard=network.join_address(shard_host, flags.shard_port),
        shared_settings=_shared_settings(flags, [flag for flag in _SHARED if flag.key in flags.given]),
        given_flags=sorted(flags.given),
    )


def _shared_settings(flags: Flags, chosen: list[Flag]) -> dict[str, str]:
    from text_generation_proto.generate_pb2 import DESCRIPTOR  # late, as one host has no use for it

    protocol = hashlib.sha256(DESCRIPTOR.serialized_pb).hexdigest()[:8]
    shared = {"the version": json.dumps(f"{version('text-generation-server')}, protocol {protocol}")}
    for flag in chosen:
        value = getattr(flags, flag.key)
        plain = int(value) if isinstance(value, float) and value.is_integer() else value
        is_unset = value is False or (flag.repeats and not value)
        shared[flag.name] = json.dumps(None if is_unset else plain)
    return shared
