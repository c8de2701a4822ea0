from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Activations: TypeAlias = NDArray[Any]  # float32, or bfloat16 held as uint16: see Runtime.activation_size
_Words: TypeAlias = NDArray[np.uint32]
_Norm: TypeAlias = tuple[_Floats, float, bool]  # weights, epsilon, and whether the mean is taken off first
# See models/weights/packed.py.
_Packed: TypeAlias = tuple[NDArray[np.uint8], str, int, int, NDArray[np.int32] | None]

def convolution_words(channels: int, taps: int, gated: bool, most_drafted: int, /) -> int:
    """The 32-bit words that a convolution keeps in a slot."""

def scan_words(group_sizes: Sequence[int], key_dim: int, value_dim: int, most_drafted: int, /) -> int:
    """The 32-bit words that a scan keeps in a slot."""

# See models/fused/lora.py.
_Lora: TypeAlias = tuple[_Words, _Floats, _Words, NDArray[np.int32]]

def head_words(head_dim: int, int8_cache: bool, /) -> int:
    """The 32-bit words that one KV head of one layer takes in a block."""

def block_formats() -> dict[str, tuple[int, int]]:
    """The quantized types that the kernels multiply, each with the weights and the bytes in a block."""

def available_isas() -> list[str]:
    """The instruction sets that this processor can run, fastest first."""

class Runtime:
    """An instruction set and a thread pool. The methods on logits edit the given rows in place."""

    isa: str
    lanes: int
    panel_columns: int
    activation_size: int
    def __init__(self, isa: str, threads: int) -> None: ...
    def program(self) -> Program: ...
    def column_bytes(self, format: str, inputs: int, /) -> int: ...
    def pack(self, weights: NDArray[np.uint16], into: _Packed, /) -> None:
        """`weights` is bfloat16 [outputs, inputs]. They can be rounded to Q8_0, Q6_K or Q4_0."""

    def pack_blocks(self, blocks: NDArray[np.uint8], into: _Packed, /) -> None:
        """`blocks` is [outputs, bytes], as GGUF stores them."""

    def linear(self, input: _Activations, weights: _Packed, bias: _Floats | None, output: _Floats, /) -> None:
        """One product, at once, outside any program."""

    def read_speed(self, memory: NDArray[np.uint8], /) -> float:
        """The bytes a second at which all threads together read this once."""

    def multiply_speed(self) -> float:
        """The multiplications and additions a second of all threads together, with no memory involved."""

    def mask(self, logits: _Floats, rows: Sequence[int], bitmasks: NDArray[np.int32], /) -> None: ...
    def temperature(self, logits: _Floats, rows: Sequence[int], values: Sequence[float], /) -> None: ...
    def top_k(self, logits: _Floats, rows: Sequence[int], values: Sequence[float], /) -> None: ...
    def top_p(self, logits: _Floats, rows: Sequence[int], values: Sequence[float], /) -> None: ...
    def min_p(self, logits: _Floats, rows: Sequence[int], values: Sequence[float], /) -> None: ...
    def typical_p(self, logits: _Floats, rows: Sequence[int], values: Sequence[float], /) -> None: ...
    def pick(
        self, logits: _Floats, rows: Sequence[int], uniforms: Sequence[float], top_n: Sequence[int], /
    ) -> list[tuple[int, float, list[int], list[float]]]:
        """For each row: a token (-1 if there is none), its logprob, the best n tokens and theirs.

        The token is the one at the given quantile or, if that is negative, the best.
        """

    def logprobs(self, logits: _Floats, rows: Sequence[int], tokens: Sequence[int], /) -> list[float]: ...

class Program:
    """A forward pass. `run` replays the kernels that the other methods have recorded.

    Buffers have one row for each token of the step.
    """

    def embed(
        self, table: _Packed, first_token: int, end_token: int, width: int, output: _Floats, scale: float = 1
    ) -> None:
        """Look tokens up in a packed table; those outside its range give zeros."""

    def angles(self, frequencies: Sequence[float], scale: float, output: _Floats, /) -> None:
        """The cosines and sines of RoPE at each token's position."""

    def add_norm(
        self,
        residual: _Floats,
        addends: Sequence[_Floats],
        width: int,
        *,
        norm: _Norm | None = None,
        output: _Activations | None = None,
        fresh: bool = False,
        post_norm: _Norm | None = None,
        scale: float = 1,
        residual_scale: float = 1,
    ) -> None:
        """Add to the residual (to zero, if `fresh`), and write its norm. See `AddNorm` in ops.h."""

    def sum_squares(self, values: _Floats, output: _Floats, /) -> None:
        """Into the first column."""

    def norm_share(
        self,
        values: _Floats,
        squares: Sequence[_Floats],
        weight: _Floats,
        whole_width: int,
        epsilon: float,
        /,
    ) -> None:
        """The RMS norm, in place, of a vector that ranks share, given each one's `sum_squares`."""

    def gate(self, gates: _Floats, values: _Floats, width: int, gate: str, output: _Activations, /) -> None:
        """What a `linear` with that gate does with its products."""

    def linear(
        self,
        input: _Activations,
        weights: _Packed,
        bias: _Floats | None,
        output: _Floats | _Activations,
        *,
        gate: str | None = None,
        softcap: float = 0,
        needed: NDArray[np.bool_] | None = None,
        loras: Sequence[_Lora | None] = (),
    ) -> None:
        """Write float32 products; with the `gate` "silu" or "gelu", gate(x) * up as activations.

        `needed` has a flag for each 64 outputs of a row. Where it is false they may be left out.
        `loras` has what each adapter adds to the products of its spans' rows.
        """

    def route(
        self,
        logits: _Floats,
        chosen: int,
        scales: _Floats,
        *,
        normalized: bool,
        sigmoid: bool = False,
        bias: _Floats | None = None,
    ) -> None:
        """Choose each token's experts, for the next two calls. See `Router` in ops.h.

        Each choice gets a slot: a row in buffers that have `chosen` times as many as the others.
        """

    def linear_by_expert(
        self,
        input: _Activations,
        layers: Sequence[tuple[_Packed, _Floats | None]],
        output: _Floats | _Activations,
        *,
        gate: str | None = None,
        clamp: tuple[float, float] | None = None,
    ) -> None:
        """Like `linear`, into slots. With a gate it reads the tokens' rows, and without one slots."""

    def mix(
        self,
        products: _Floats,
        width: int,
        output: _Floats,
        shared: Sequence[_Floats] = (),
        shared_gate: _Floats | None = None,
    ) -> None:
        """Add up each token's slots. See `Mix` in ops.h."""

    def attention(
        self,
        qkv: _Floats,
        angles: _Floats,
        cache: _Words,
        output: _Activations,
        *,
        group_sizes: Sequence[int],
        head_dim: int,
        scale: float,
        int8_cache: bool = False,
        window: int = 0,
        stores: bool = True,
        query_norm: _Floats | None = None,
        key_norm: _Floats | None = None,
        value_norm: bool = False,
        epsilon: float = 0,
        clip: float = 0,
        growth: tuple[float, int] = (0, 1),
        softcap: float = 0,
        sinks: _Floats | None = None,
        gate: _Floats | None = None,
        chunk: int = 0,
    ) -> None:
        """Rotate, store keys and values, and attend. See `Attention` in ops.h.

        `group_sizes` counts each KV head's query heads. As many dimensions turn as `angles` has columns.
        """

    def convolution(
        self,
        inputs: _Floats,
        slots: _Words,
        output: _Floats | _Activations,
        *,
        most_drafted: int,
        weights: _Floats,
        bias: _Floats | None = None,
        gates: _Floats | None = None,
    ) -> None:
        """With `weights` of [taps, channels]. See `Convolution` in ops.h."""

    def scan(
        self,
        mixed: _Floats,
        slots: _Words,
        output: _Floats,
        *,
        most_drafted: int,
        group_sizes: Sequence[int],
        key_dim: int,
        value_dim: int,
        steps: _Floats,
        step_bias: _Floats,
        rates: _Floats,
        betas: _Floats | None = None,
        skips: _Floats | None = None,
        gates: _Floats | None = None,
    ) -> None:
        """See `Scan` in ops.h. `group_sizes` counts each key head's value heads.

        `mixed` has queries, keys and values, and room for three more numbers a value head. It is overwritten.
        """

    def gated_norm(
        self,
        values: _Floats,
        gates: _Floats,
        heads: int,
        weight: _Floats,
        epsilon: float,
        output: _Activations,
        /,
    ) -> None:
        """The RMS norm of each head, times the SiLU of its gates."""

    def barrier(self, counters: NDArray[np.uint64], rank: int, /) -> None:
        """Wait for every rank. `counters` is shared memory with a row for each."""

    def keep_wanted(self, buffers: Sequence[NDArray[Any]], /) -> None:
        """Move the wanted rows to the top. Kernels recorded after this work on those alone."""

    def timings(self) -> list[tuple[str, float]]:
        """Each kernel's name, and the seconds that it took in the last step."""

    def unread_bytes(self) -> int:
        """Of the experts that the last step had no use for."""

    def run(self, spans: Sequence[Any], wanted: Sequence[int], /) -> None:
        """Run a step, without the GIL. Each of `spans` is a `Span` of models/decoder.py."""
