"""Renders a chat template as transformers does, in a sandbox and under limits."""

import json
import time
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from text_generation_router.errors import TemplateError
from text_generation_router.text.tokenizer import as_shown

_deadline: ContextVar[float] = ContextVar("deadline")


class RenderLimits(NamedTuple):
    seconds: float = 10
    characters: int = 32 * 2**20


DEFAULT_LIMITS = RenderLimits()


class RenderTimeout(TemplateError):
    pass


def _check_clock() -> None:
    if time.monotonic() > _deadline.get():
        raise TimeoutError


class _Sandbox(ImmutableSandboxedEnvironment):
    """Any loop that goes on for long writes something, calls something or looks something up."""

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_clock()
        return super().call(context, function, *args, **kwargs)

    def getattr(self, obj: Any, attribute: str) -> Any:
        _check_clock()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _check_clock()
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
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}


class ChatTemplate:
    def __init__(self, source: str) -> None:
        try:
            self._template = _SANDBOX.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"the chat template is broken at line {error.lineno}: {error}") from None

    def render(self, variables: Mapping[str, Any], limits: RenderLimits = DEFAULT_LIMITS) -> str:
        _deadline.set(time.monotonic() + limits.seconds)
        pieces, size = [], 0
        try:
            for piece in self._template.generate(variables):
                _check_clock()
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
            reason = as_shown(str(error))[:500]
            raise TemplateError(f"the model's chat template refuses these messages: {reason}") from None
        return "".join(pieces)
