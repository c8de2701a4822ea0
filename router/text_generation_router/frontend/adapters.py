"""Finds the LoRA adapter that a request's `model` or `adapter_id` names."""

from collections.abc import Sequence

from text_generation_proto.flags import ModelFlags
from text_generation_proto.launch import StartupError
from text_generation_router.errors import InvalidRequest, ModelNotFound


class Adapters:
    def __init__(self, loaded: Sequence[str], flags: ModelFlags) -> None:
        """`loaded` is in the shards' order. One that is named as --model-id is part of the served model."""
        self._numbers = {name: number for number, name in enumerate(loaded, 1)}
        self._own = self._numbers.pop(flags.model_id, 0)
        self._base_names = flags.base_names
        self._served = flags.model_names[0]
        self.names = list(self._numbers)  # that requests may pick
        if taken := self._base_names.intersection(self.names):  # the shards' launchers may not know these
            raise StartupError(f"--served-model-name {min(taken)} is the name of an adapter; choose another")

    def pick(self, adapter_id: str | None, *models: str | None) -> int:
        """The number for the shards. Any `model` will do only where none could be a mistyped adapter."""
        if self._is_unknown(adapter_id):
            raise InvalidRequest(self._not_among("adapter_id", adapter_id), "adapter_id")
        for model in models:
            if self.names and self._is_unknown(model):
                raise ModelNotFound(self._not_among("model", model), "model")
        picked = {name for name in (adapter_id, *models) if name in self._numbers}
        if len(picked) > 1:
            both = " and ".join(map(repr, sorted(picked)))
            raise InvalidRequest(f"`adapter_id` and `model` name the adapters {both}; pick one", "adapter_id")
        return self._numbers[picked.pop()] if picked else self._own

    def answer_name(self, adapter_id: object, model: str | None) -> str:
        """The `model` of an answer."""
        if adapter_id in self.names:
            return str(adapter_id)
        return self._served if model in (None, "", "tgi") else str(model)

    def _is_unknown(self, name: str | None) -> bool:
        return bool(name) and name not in self._numbers and name not in self._base_names

    def _not_among(self, field: str, name: str | None) -> str:
        given = f"`{field}` is {str(name)[:200]!r}"
        if not self.names:
            return f"{given}, but the server has no adapters to pick from; start it with --lora-adapters"
        known = ", ".join(map(repr, self.names))
        return f"{given}, which is neither the model {self._served!r} nor one of its adapters: {known}"
