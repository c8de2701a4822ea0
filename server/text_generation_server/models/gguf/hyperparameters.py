"""What a GGUF file says of its model's shape, in its architecture's keys and in its tensors."""

from functools import cached_property
from typing import Any, TypeVar

from text_generation_proto.launch import StartupError
from text_generation_server.models.gguf.file import GgufFile, StoredTensor

T = TypeVar("T")


class Hyperparameters:
    """Keys go without the architecture's name, and a layer's tensors without "blk.N."."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.architecture = file, file.need("general.architecture", str)

    def get(self, key: str, kind: type[T]) -> T | None:
        return self.file.get(f"{self.architecture}.{key}", kind)

    def need(self, key: str, kind: type[T]) -> T:
        return self.file.need(f"{self.architecture}.{key}", kind)

    def keys(self, start: str) -> list[str]:
        prefix = f"{self.architecture}."
        return [key.removeprefix(prefix) for key in self.file.metadata if key.startswith(prefix + start)]

    def refusal(self, key: str, fault: str) -> StartupError:
        return self.file.refusal(f"its {self.architecture}.{key} {fault}")

    @cached_property
    def layers(self) -> range:
        """Without those at the end that only draft further tokens."""
        if (count := self.need("block_count", int)) > len(self.file.tensors):
            raise self.file.refusal(f"it has {len(self.file.tensors)} tensors for its {count} layers")
        if not (layers := range(count - (self.get("nextn_predict_layers", int) or 0))):
            raise self.refusal("block_count", f"is {count}, which leaves no layer")
        return layers

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, int)
        return self.checked(key, (default or self.need(key, int)) if value is None else value)

    def checked(self, key: str, size: int) -> int:
        """A wild size would exhaust the memory as the model is laid out, before its tensors are checked."""
        if not 0 < size <= self._widest:
            raise self.refusal(key, f"is {size}, which fits none of its tensors")
        return size

    def each(self, key: str) -> list[int]:
        """For each layer, though the file may have one value for all."""
        stated = self.need(key, object)
        values: list[Any] = stated if isinstance(stated, list) else [stated] * len(self.layers)
        if len(values) < len(self.layers) or not all(isinstance(value, int) for value in values):
            raise self.refusal(key, "does not have a whole number for each layer")
        return values[: len(self.layers)]

    def having(self, name: str) -> list[int]:
        """The layers that have this tensor."""
        return [layer for layer in self.layers if f"blk.{layer}.{name}" in self.file.tensors]

    def first(self, name: str) -> StoredTensor:
        if not (layers := self.having(name)):
            raise self.file.refusal(f"it lacks the tensor blk.0.{name}")
        return self.file.tensors[f"blk.{layers[0]}.{name}"]

    def inputs(self, matrix: str) -> int:
        return self.first(f"{matrix}.weight").shape[-1]

    @cached_property
    def _widest(self) -> int:
        return max(max(tensor.shape, default=0) for tensor in self.file.tensors.values())
