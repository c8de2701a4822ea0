"""The metadata and the tensors of a GGUF file, whole or split."""

import functools
import math
import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField, dequantize
from numpy.typing import NDArray

from text_generation_proto.gguf_parts import parts_of
from text_generation_proto.launch import StartupError

_LENGTH = struct.Struct("<Q")
_CUT_SHORT = "it is truncated or corrupt: it has {} bytes, and its header asks for at least {}"
_LFS_POINTER = b"version https://git-lfs"

T = TypeVar("T")


def is_gguf(model: Path) -> bool:
    """Any other model is a folder."""
    return model.is_file()


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in NumPy's order, which is the reverse of GGML's

    def at(self, index: int) -> "StoredTensor":
        """One of a stack."""
        shape, (block_weights, block_bytes) = self.shape[1:], GGML_QUANT_SIZES[self.type]
        offset = self.offset + index * math.prod(shape) // block_weights * block_bytes
        return replace(self, offset=offset, shape=shape)

    def read(self, rows: range) -> NDArray[np.uint8]:
        """A vector is one row. Nothing is mapped, so no page of the file stays resident."""
        block_weights, block_bytes = GGML_QUANT_SIZES[self.type]
        data = np.empty((len(rows), self.shape[-1] // block_weights * block_bytes), np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + rows.start * data.shape[1])
                if file.readinto(data.reshape(-1).data) < data.size:
                    raise OSError(f"it ends within {self.name}")
        except OSError as error:
            raise StartupError(f"cannot read {self.path}: {error}") from error
        return data

    def decode(self, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
        with np.errstate(all="ignore"):
            values = dequantize(rows, self.type)
        if not np.isfinite(values).all():
            raise StartupError(f"{self.path} is corrupt: {self.name} holds weights that are not finite")
        return values

    def vector(self) -> NDArray[np.float32]:
        flat = replace(self, shape=(math.prod(self.shape),))
        return self.decode(flat.read(range(1))).reshape(-1)


@dataclass(frozen=True)
class _Array:
    """Kept as it is stored, since only rank 0 needs the large ones, and only once."""

    item_type: GGUFValueType
    data: bytes

    def items(self) -> list[Any]:
        if self.item_type != GGUFValueType.STRING:
            return list(np.frombuffer(self.data, GGUFReader.gguf_scalar_to_np[self.item_type]).tolist())
        return [self.data[start:stop].decode() for start, stop in _strings(self.data)]


@dataclass(frozen=True)
class GgufFile:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.metadata.get(key)
        if isinstance(value, _Array):
            value = value.items()
        if value is not None and not isinstance(value, kind):
            raise self.refusal(f"its {key} is of the type {type(value).__name__}, not {kind.__name__}")
        if isinstance(value, float) and not 0 <= value < math.inf:  # no scale, epsilon or base is
            raise self.refusal(f"it is corrupt: its {key} is {value}")
        return value

    def need(self, key: str, kind: type[T]) -> T:
        if (value := self.get(key, kind)) is None:
            raise self.refusal(f"it has no {key}")
        return value

    def tensor(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if (found := self.tensors.get(name)) is None:
            raise self.refusal(f"it lacks the tensor {name}")
        # Writers drop dimensions of one, and have Mamba's vectors in groups.
        alike = [size for size in found.shape if size != 1] == [size for size in shape if size != 1]
        if not (alike or shape == (math.prod(found.shape),)):
            raise self.refusal(f"{name} has the shape {found.shape}, but its metadata implies {shape}")
        return replace(found, shape=shape)

    def quantized_types(self) -> list[str]:
        """Of its tensors, the one with the most weights first. What the file calls itself may be untrue."""
        weights: Counter[str] = Counter()
        for tensor in self.tensors.values():
            if GGML_QUANT_SIZES[tensor.type][0] > 1:
                weights[tensor.type.name] += math.prod(tensor.shape)
        return [name for name, _ in weights.most_common()]

    def unplaced(self, name: str) -> StartupError:
        family = self.need("general.architecture", str)
        return self.refusal(f"it has the tensor {name}, for which a {family} model has no place")

    def refusal(self, reason: str) -> StartupError:
        return StartupError(f"cannot serve {self.path}: {reason}")


@functools.cache
def open_gguf(path: Path) -> GgufFile:
    """`path` is the file, or any of its parts."""
    parts = [_read_part(path.with_name(name)) for name in parts_of(path.name)]
    first = parts[0]
    for index, part in enumerate(parts):
        number, count = part.get("split.no", int) or 0, part.get("split.count", int) or 1
        if (number, count) != (index, len(parts)):
            ending = f"-{number + 1:05}-of-{count:05}.gguf"
            raise part.refusal(f"it is part {number + 1} of {count}, so its name must end in {ending}")
    return GgufFile(first.path, first.metadata, {k: v for part in parts for k, v in part.tensors.items()})


def _read_part(path: Path) -> GgufFile:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
        if start == _LFS_POINTER:
            raise ValueError("it is only a Git LFS pointer; fetch the file with `git lfs pull`")
        if not start.startswith(b"GGUF"):
            raise ValueError("it is not a GGUF file")
        reader = _Reader(path)
        _check_offsets(reader)
        metadata = {key: _value(field) for key, field in reader.fields.items()}
    except UnicodeDecodeError as error:
        raise StartupError(
            f"cannot read {path}: it is corrupt: its header has text that is not UTF-8"
        ) from error
    except (OSError, ValueError, KeyError, ArithmeticError) as error:
        raise StartupError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    tensors = {
        each.name: StoredTensor(
            each.name, path, each.data_offset, each.tensor_type, tuple(reversed(each.shape.tolist()))
        )
        for each in reader.tensors
    }
    return GgufFile(path, metadata, tensors)


def _check_offsets(reader: GGUFReader) -> None:
    """As llama.cpp demands, each tensor starts where the one before it ends, bar the padding."""
    expected = int(reader.data_offset)
    for tensor in reader.tensors:
        if tensor.data_offset != expected:
            raise ValueError(f"it is corrupt: {tensor.name} starts at {tensor.data_offset}, not {expected}")
        expected += tensor.n_bytes + -tensor.n_bytes % int(reader.alignment)


def _value(field: ReaderField) -> Any:
    if field.types[0] == GGUFValueType.ARRAY:
        return _Array(field.types[1], field.parts[-1].tobytes())
    if field.types[0] == GGUFValueType.FLOAT32:
        return float(str(field.parts[-1][0]))  # 0.6, as it was written, and not 0.6000000238
    return field.contents()


def _value_type(number: int) -> GGUFValueType:
    if number not in list(GGUFValueType):
        raise ValueError(f"it is corrupt: its metadata has a value of the unknown type {number}")
    return GGUFValueType(number)


def _strings(data: bytes | memoryview) -> Iterator[tuple[int, int]]:
    """Where each string starts and stops."""
    stop, last = 0, len(data) - _LENGTH.size
    while stop <= last:
        start = stop + _LENGTH.size
        stop = start + _LENGTH.unpack_from(data, stop)[0]
        yield start, stop


class _Reader(GGUFReader):
    """Takes an array whole, where the stock reader makes NumPy views of each token, which takes seconds.
    It also says what is wrong with a file."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        if self.byte_order == "S":
            raise ValueError("it is big-endian; convert it with gguf-convert-endian")
        if (end := offset + np.dtype(dtype).itemsize * int(count)) > len(self.data):
            raise ValueError(_CUT_SHORT.format(len(self.data), end))
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if _value_type(raw_type) != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        raw_item_type, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12).data)
        item_type, start = _value_type(raw_item_type), orig_offs + 12
        if item_type == GGUFValueType.STRING:
            self._get(start, np.uint64, count)  # so that a wild count is not walked
            size, strings = 0, _strings(self.data[start:].data)
            for _ in range(count):
                _, size = next(strings, (0, size + _LENGTH.size))
            data = self._get(start, np.uint8, size)
        elif item_type in self.gguf_scalar_to_np:
            data = self._get(start, self.gguf_scalar_to_np[item_type], count)
        else:
            raise ValueError("its metadata has an array of arrays")
        return 12 + data.nbytes, [data], [0], [GGUFValueType.ARRAY, item_type]

    def _get_tensor_info_field(self, orig_offs: int) -> ReaderField:
        field = super()._get_tensor_info_field(orig_offs)
        if (number := int(field.parts[4][0])) not in GGML_QUANT_SIZES:
            raise ValueError(f"{field.name} has the type {number}, which the gguf package does not know")
        return field
