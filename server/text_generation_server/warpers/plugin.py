"""A kind of warper and its instances. Every call into a user's code goes through this file."""

import inspect
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from text_generation_server.warpers.parameters import Parameters, unwrapped

logger = logging.getLogger(__name__)


class WarperError(Exception):
    """One request's warper is at fault. The message names it, and is for the client."""


def describe_exception(error: BaseException) -> str:
    text = ""
    with suppress(Exception):  # even __str__ is the user's code
        text = str(error)[:500].encode(errors="replace").decode()
    return f"{type(error).__name__}: {text}"


class Plugin:
    """A class or factory under its name, and what its instances have cost so far."""

    def __init__(self, name: str, factory: Callable[..., Any]) -> None:
        self.name = name
        self.description = inspect.cleandoc(unwrapped(factory).__doc__ or "")
        self.parameters = Parameters(factory)
        self.calls = 0  # one for each row that was warped
        self.seconds = 0.0
        self._factory = factory
        self._counting = threading.Lock()

    def build(self, params: str, tokenizer: Any) -> "Warper":
        """`params` is a JSON object."""
        takes = f"its parameters: {', '.join(self.parameters.names) or 'none'}"
        try:
            arguments = self.parameters.parse(params, tokenizer)
        except ValueError as error:
            raise WarperError(f"the warper {self.name!r}: {error} ({takes})") from None
        try:
            with self.running(refusal=ValueError):
                instance = self._factory(**arguments)
                if not callable(instance) and not _batched_form(instance):
                    raise TypeError(f"it made a {type(instance).__name__}, which can't be called")
        except WarperError as error:
            raise WarperError(f"{error} ({takes})") from None
        return Warper(self, instance)

    @contextmanager
    def running(self, calls: int = 0, refusal: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        """Times the user's code and turns what it raises into a WarperError. A `refusal` is not logged."""
        start = time.perf_counter()
        try:
            yield
        except BaseException as error:  # sys.exit() in a warper must not end the shard
            if not isinstance(error, refusal):
                logger.warning("The warper %r failed", self.name, exc_info=True)
            raise WarperError(f"the warper {self.name!r} raised {describe_exception(error)}") from None
        finally:
            with self._counting:
                self.calls += calls
                self.seconds += time.perf_counter() - start


class Warper:
    """One request's instance of a plug-in."""

    def __init__(self, plugin: Plugin, instance: Any) -> None:
        self.name = plugin.name
        self.plugin = plugin
        self.instance = instance
        self.batched = _batched_form(instance)
        self.on_device = getattr(type(instance), "on_device", False) is True
        # Warpers with equal keys are called together.
        self.batch_key = (plugin, type(instance)) if self.batched else id(self)
        self.apart = False  # from other HTTP requests' warpers, once a call that it was in has been slow

    def close(self) -> None:
        with suppress(WarperError), self.plugin.running():  # the request is over, so it is only logged
            if hasattr(self.instance, "close"):
                self.instance.close()


def _batched_form(instance: object) -> Any:
    """The class's `call_batch`, unless a subclass has since given `__call__` another meaning."""
    for kind in type(instance).__mro__:
        if "call_batch" in vars(kind):
            return getattr(type(instance), "call_batch")  # noqa: B009
        if "__call__" in vars(kind):
            break
    return None


def call_together(
    warpers: Sequence[Warper], input_ids: list[torch.Tensor], scores: torch.Tensor
) -> torch.Tensor:
    """Warps `scores` [rows, vocabulary] with warpers of one `batch_key`, into float32 of the same shape."""
    first, shape, device = warpers[0], tuple(scores.shape), scores.device
    with first.plugin.running(calls=len(warpers)), torch.no_grad():
        if first.batched:
            warped = first.batched([warper.instance for warper in warpers], input_ids, scores)
        else:
            warped = first.instance(input_ids[0], scores)
        if isinstance(warped, torch.Tensor) and warped.is_floating_point() and warped.shape == shape:
            # An odd kind of tensor may refuse.
            return torch.empty(shape, dtype=torch.float32, device=device).copy_(warped)
    what = (
        f"{warped.dtype} of shape {list(warped.shape)}" if torch.is_tensor(warped) else type(warped).__name__
    )
    raise WarperError(f"the warper {first.name!r} returned {what}, not a float tensor of shape {list(shape)}")
