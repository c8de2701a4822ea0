"""Renders a chat template as transformers does, in a sandbox and under limits."""

import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

from text_generation_proto.errors import TemplateError
from text_generation_proto.json_writer import dumps

_CHECK_SECONDS = 0.001


class RenderLimits(NamedTuple):
    seconds: float = 10  # of this thread's processor time, so that a busy machine refuses nobody
    characters: int = 32 * 2**20
    pause: Callable[[], None] = lambda: None  # called at each check of the time


DEFAULT_LIMITS = RenderLimits()


class RenderTimeout(TemplateError):
    pass


class _Clock:
    """Processor time is slow to read, so the ordinary clock says when to do that."""

    def __init__(self, limits: RenderLimits) -> None:
        self._pause = limits.pause
        self._deadline = time.thread_time() + limits.seconds
        self._check_at = time.monotonic() + _CHECK_SECONDS

    def check(self) -> None:
        if time.monotonic() > self._check_at:
            if time.thread_time() > self._deadline:
                raise TimeoutError
            self._pause()
            self._check_at = time.monotonic() + _CHECK_SECONDS


_clock: ContextVar[_Clock] = ContextVar("clock")


class _Sandbox(SandboxedEnvironment):
    """Any loop that goes on for long writes something, calls something or looks something up.

    Kimi's templates append to lists, so a template must be given nothing that outlives its rendering.
    """

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _clock.get().check()
        return super().call(context, function, *args, **kwargs)

    def getattr(self, obj: Any, attribute: str) -> Any:
        _clock.get().check()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _clock.get().check()
        return super().getitem(obj, argument)


class _GenerationTag(Extension):
    """`{% generation %}` marks the text that a model is trained on, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return dumps(value, ensure_ascii=ensure_ascii, indent=indent, default=list, **options)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}


class ChatTemplate:
    def __init__(self, source: str, shown: Callable[[str], str] = str) -> None:
        """`shown` makes a text that may quote the messages fit for an error."""
        self._shown = shown
        try:
            self._template = _SANDBOX.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"the chat template is broken at line {error.lineno}: {error}") from None

    def render(self, variables: Mapping[str, Any], limits: RenderLimits = DEFAULT_LIMITS) -> str:
        _clock.set(clock := _Clock(limits))
        pieces, size = [], 0
        try:
            for piece in self._template.generate(variables):
                clock.check()
                pieces.append(piece)
                if (size := size + len(piece)) > limits.characters:
                    raise TemplateError(
                        f"the chat template writes more than {limits.characters} characters "
                        "(--max-template-characters)"
                    )
        except TimeoutError:
            raise RenderTimeout(
                f"the chat template takes more than {limits.seconds:g} s for these messages "
                "(--template-timeout)"
            ) from None
        except TemplateError:
            raise
        except Exception as error:  # templates are programs, and fail as any other does
            reason = self._shown(str(error))[:500]
            raise TemplateError(f"the model's chat template refuses these messages: {reason}") from None
        return "".join(pieces)


class TemplateSet:
    """A model's usual template, and the one for conversations with tools if it has that."""

    def __init__(
        self, sources: Mapping[str, str], tokens: Mapping[str, str], shown: Callable[[str], str] = str
    ) -> None:
        """`tokens` are variables such as `bos_token`. Raises TemplateError if a template doesn't compile."""
        names = [name for name in ("default", "tool_use") if name in sources]
        self.sources = [sources[name] for name in names]
        self._templates = {name: ChatTemplate(sources[name], shown) for name in names}
        self._tokens = dict(tokens)

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]],
        variables: dict[str, Any],
        ask: bool,
        limits: RenderLimits = DEFAULT_LIMITS,
    ) -> str:
        for_tools = self._templates.get("tool_use")
        uses_tools = tools or any("tool_calls" in message for message in messages)
        template = (for_tools if uses_tools else None) or self._templates.get("default")
        if template is None:
            raise TemplateError(
                "this model has no chat template; use /generate or /v1/completions, "
                "or start the server with --tokenizer-config-path"
            )
        given = (
            variables | self._tokens | {"messages": messages, "documents": None, "add_generation_prompt": ask}
        )
        if not tools and template is not for_tools:
            try:
                return template.render(given | {"tools": None}, limits)
            except RenderTimeout:
                raise
            except TemplateError:
                pass  # it may be one for tools all the same, and those loop over them unasked
        return template.render(given | {"tools": tools}, limits)
