"""Turns the flags into the settings of each child."""

from dataclasses import fields, replace
from typing import Any

from text_generation_launcher.flags.resolve import Flags
from text_generation_launcher.machine import host
from text_generation_launcher.model.chat_template import ChatTemplates
from text_generation_proto.launch import RouterSettings, Settings, ShardSettings


def shard_settings(
    flags: Flags,
    private: str,
    rank: int,
    rendezvous: str,
    model_folder: str,
    draft_folder: str | None,
    templates: ChatTemplates,
) -> ShardSettings:
    local_shards = flags.torchrun.local_world_size if flags.torchrun else flags.num_shard
    flags = replace(flags, shard_threads=flags.shard_threads or max(1, host.usable_cores() // local_shards))
    return ShardSettings(
        **_inherited(ShardSettings, flags, private, templates),
        rank=rank,
        local_rank=flags.torchrun.local_rank if flags.torchrun else rank,
        local_shards=local_shards,
        rendezvous=rendezvous,
        model_folder=model_folder,
        draft_folder=draft_folder,
        device=flags.device,
        step_timeout=flags.step_timeout,
    )


def router_settings(
    flags: Flags, private: str, listener: int, model_sha: str | None, templates: ChatTemplates
) -> RouterSettings:
    return RouterSettings(
        **_inherited(RouterSettings, flags, private, templates),
        listener=listener,
        model_sha=model_sha,
        compute_type=flags.compute_type,
    )


def _inherited(kind: type[Settings], flags: Flags, private: str, templates: ChatTemplates) -> dict[str, Any]:
    """The flags of the sections that this kind of child reads, and what every child is told."""
    return {each.name: getattr(flags, each.name) for each in fields(kind) if "flag" in each.metadata} | {
        "private_folder": private,
        "secret": flags.shard_secret,
        "log_level": flags.log_level,
        "json_logs": flags.json_output,
        "chat_templates": templates.by_name,
        "template_tokens": templates.tokens,
    }
