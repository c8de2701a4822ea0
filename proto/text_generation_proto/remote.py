"""What a router and shards that different launchers have started must have in common."""

from collections.abc import Mapping

SECRET_HEADER = "shard-secret"
PING_SECONDS = 30  # a shard answers between two bytecodes of a step, so this may be far shorter than a step


def disagreement(ours: Mapping[str, str], theirs: Mapping[str, str], us: str, them: str) -> str | None:
    """Shared settings are JSON, under the names that the operator knows them by. Only ours count."""
    for name, value in ours.items():
        if theirs.get(name) != value:
            here, there = (
                "not set" if text in (None, "null") else text for text in (value, theirs.get(name))
            )
            return f"{name} is {here} for {us}, but {there} for {them}; make them the same"
    return None
