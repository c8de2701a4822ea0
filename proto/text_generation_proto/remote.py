"""What a router and shards that different launchers have started must have in common."""

from collections.abc import Collection, Mapping

from text_generation_proto.flags import FLAGS

SECRET_HEADER = "shard-secret"
PING_SECONDS = 30  # a shard answers between two bytecodes of a step, so this may be far shorter than a step

# Of the flags that launchers need not agree on, all others are the router's.
_SHARDS_OWN = ("cpu_kernels", "cuda_memory_fraction", "shard_threads")
_EACH_LAUNCHERS_OWN = (
    *("hostname", "port", "shard_port", "sharded", "shard_uds_path", "huggingface_hub_cache"),
    *("start_timeout", "graceful_termination_timeout", "json_output"),
)


def misplaced(router: Collection[str], shards: Collection[str]) -> str | None:
    """From the keys of the flags that each side was given, finds one that only the other side acts on."""
    for flag in FLAGS:
        if flag.shared or flag.key in _EACH_LAUNCHERS_OWN or (flag.key in router) == (flag.key in shards):
            continue
        if (flag.key in router) == (flag.key in _SHARDS_OWN):
            given, needed = ("router", "shards") if flag.key in router else ("shards", "router")
            return (
                f"{flag.name} ({flag.variable}) is set only for the {given}, where it has no effect; "
                f"give it to the {needed}"
            )
    return None


def disagreement(ours: Mapping[str, str], theirs: Mapping[str, str], us: str, them: str) -> str | None:
    """Shared settings are JSON, under the names that the operator knows them by. Only ours count."""
    for name, value in ours.items():
        if theirs.get(name) != value:
            here, there = (
                "not set" if text in (None, "null") else text for text in (value, theirs.get(name))
            )
            return f"{name} is {here} for {us}, but {there} for {them}; make them the same"
    return None
