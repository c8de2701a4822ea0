"""Finds the warpers that the operator has installed, and builds a request's own from their names."""

import json
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from text_generation_proto.generate_pb2 import WarpersResponse
from text_generation_proto.launch import StartupError
from text_generation_server.warpers.plugin import Plugin, Warper, WarperError, describe_exception
from text_generation_server.warpers.sharing import CACHE_SCOPE

GROUP = "text_generation_server.warpers"

Call = tuple[str, str]  # a name, and parameters as a JSON object


class Registry:
    def __init__(
        self,
        tokenizer: Any,
        extra: Sequence[tuple[str, str]] = (),
        enabled: Sequence[str] | None = None,
        defaults: Sequence[Call] = (),
    ) -> None:
        """`extra` pairs names with "module:attribute". Those and `defaults` are enabled in any case."""
        self._tokenizer = tokenizer
        self.defaults = defaults
        found: defaultdict[str, list[EntryPoint]] = defaultdict(list)
        for entry in (*entry_points(group=GROUP), *(EntryPoint(name, path, GROUP) for name, path in extra)):
            found[entry.name].append(entry)
        if extra:
            sys.path.append(os.getcwd())  # last, so that a stray file can't stand in for a library

        wanted = {*(found if enabled is None else enabled), *(name for name, _ in (*extra, *defaults))}
        if unknown := wanted - found.keys():
            raise StartupError(f"no warper named {min(unknown)!r} is installed; there are {_listed(found)}")
        self._plugins = {name: _load(name, found[name]) for name in sorted(wanted)}
        try:
            for warper in self.build([]):
                warper.close()
        except WarperError as error:
            raise StartupError(f"--default-warper: {error}") from error

    def build(self, calls: Sequence[Call], cache_scope: bytes = b"") -> list[Warper]:
        """The default warpers, then those of `calls`. The caller must close them."""
        CACHE_SCOPE.set(cache_scope)
        built: list[Warper] = []
        try:
            for name, params in (*self.defaults, *calls):
                if name not in self._plugins:
                    raise WarperError(f"there is no warper {name!r}; available: {_listed(self._plugins)}")
                built.append(self._plugins[name].build(params, self._tokenizer))
        except WarperError:
            for warper in built:
                warper.close()
            raise
        return built

    def seconds(self) -> dict[str, float]:
        return {name: plugin.seconds for name, plugin in self._plugins.items() if plugin.calls}

    def describe(self) -> WarpersResponse:
        response = WarpersResponse()
        for name, plugin in self._plugins.items():
            response.warpers.add(
                name=name,
                description=plugin.description,
                parameters=json.dumps(plugin.parameters.schema),
                every_request=any(name == default for default, _ in self.defaults),
                calls=plugin.calls,
                seconds=plugin.seconds,
            )
        return response


def _load(name: str, entries: list[EntryPoint]) -> Plugin:
    origins = [f"{entry.value} from {entry.dist.name if entry.dist else '--warper'}" for entry in entries]
    if len(entries) > 1:
        raise StartupError(
            f"the warper name {name!r} is taken by {' and by '.join(origins)}; "
            "rename or uninstall one, or leave the name out of --enable-warpers"
        )
    try:
        return Plugin(name, entries[0].load())
    except (Exception, SystemExit) as error:
        advice = "mend it, or leave it out of --enable-warpers" if entries[0].dist else "mend it or the flag"
        raise StartupError(
            f"cannot load the warper {name!r} ({origins[0]}): {describe_exception(error)}; {advice}"
        ) from error


def _listed(names: dict[str, Any]) -> str:
    return ", ".join(sorted(names)) or "none"
