"""Rewrites a request's tools as those of a chat, which knows no namespaces and no built-in tools."""

import re
from typing import Any

from text_generation_router.api.responses.body import ChosenTool, ResponsesTool, ResponsesToolChoice
from text_generation_router.errors import ToolError
from text_generation_router.frontend.fields import check_limit

# OpenAI runs these itself, or has trained its models on schemas that a request doesn't hold.
_BUILT_IN = re.compile(
    r"(web_search|file_search|tool_search|code_interpreter|image_generation|computer|computer_use|mcp|clock"
    r"|shell|local_shell|apply_patch|programmatic_tool_calling|video_read)(_preview)?(_[\d_]+)?"
)
_OWN = ("function", "custom")
_LONGEST_NAMESPACE = 256  # it is copied into the name of each of its tools


def full_name(namespace: str | None, name: str | None) -> str:
    """What the model calls a tool. `functions` is the namespace of those that have none."""
    return (name or "") if namespace in (None, "", "functions") else f"{namespace}.{name}"


class Toolset:
    def __init__(self) -> None:
        self.for_chat: list[dict[str, Any]] = []
        self.paths: dict[str, str] = {}  # for a place in those, where it came from
        self.names: dict[str, dict[str, str]] = {}  # by a full name: `name`, and any `namespace`

    def add(self, tools: list[ResponsesTool], path: str) -> list[ResponsesTool]:
        """Returns those that the model gets."""
        kept = []
        for index, tool in enumerate(tools):
            if _BUILT_IN.fullmatch(tool.type):
                continue
            kept.append(tool)
            if tool.type != "namespace":
                self._add(tool, f"{path}.{index}")
                continue
            namespace = _name(tool, f"{path}.{index}")
            check_limit(
                f"{path}.{index}.name", "the length of ", len(namespace), _LONGEST_NAMESPACE, "shorten it"
            )
            for number, inner in enumerate(tool.tools or ()):
                about = None if number else tool.description  # once, since it may be long
                self._add(inner, f"{path}.{index}.tools.{number}", namespace, about)
        return kept

    def choice(self, given: ResponsesToolChoice | str | None) -> dict[str, Any] | str | None:
        if given == "required" and not self.for_chat:
            raise ToolError('`tool_choice` is "required", but `tools` has none that can run here', "tools")
        if not isinstance(given, ResponsesToolChoice):
            return given
        if given.type != "allowed_tools":
            return _chosen(given, "tool_choice")
        if given.tools is None:
            raise ToolError("`tool_choice` needs `tools`, beside `type`", "tool_choice")
        allowed = []
        for index, tool in enumerate(given.tools):
            if not _BUILT_IN.fullmatch(tool.type):
                allowed.append(_chosen(tool, f"tool_choice.tools.{index}"))
        return {"type": "allowed_tools", "mode": given.mode or "auto", "tools": allowed}

    def _add(
        self, tool: ResponsesTool, path: str, namespace: str | None = None, about: str | None = None
    ) -> None:
        if tool.type not in _OWN:
            raise ToolError(f"`{path}` is of the type {tool.type[:50]!r}; use 'function' or 'custom'", path)
        names = {"name": _name(tool, path)} | ({"namespace": namespace} if namespace else {})
        name = full_name(namespace, tool.name)
        if self.names.setdefault(name, names) != names:
            raise ToolError(
                f"`{path}` and another tool would both be called {name[:256]!r}; rename one", path
            )
        described = tool.model_dump(exclude_unset=True, exclude={"type"}) | {"name": name}
        if about:
            described["description"] = f"{about}\n{tool.description or ''}".rstrip()
        place = f"tools.{len(self.for_chat)}"
        self.paths |= {
            place: path,
            f"{place}.{tool.type}": path,
            f"{place}.custom.format.grammar": f"{path}.format",
        }
        self.for_chat.append({"type": tool.type, tool.type: described})


def _name(tool: ResponsesTool | ChosenTool, path: str) -> str:
    if not tool.name:
        raise ToolError(f"`{path}` needs `name`, beside `type`", f"{path}.name")
    return tool.name


def _chosen(tool: ChosenTool, path: str) -> dict[str, Any]:
    if tool.type not in _OWN:
        raise ToolError(
            f"`{path}` asks for {tool.type[:50]!r}, which can't run here; name a function or a custom tool",
            "tool_choice",
        )
    return {"type": tool.type, "name": full_name(tool.namespace, _name(tool, path))}
