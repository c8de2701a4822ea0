"""Shares out the free memory between blocks, window blocks and state slots."""

from text_generation_proto.launch import StartupError
from text_generation_server.models.decoder import BLOCK_TOKENS, Capacity, PerPool

_MOST_SLOTS = 512  # for the requests that run at once, and for a few snapshots of each
_TOKENS_PER_SLOT, _LEAST_SLOTS = 128, 16  # so that --max-batch-total-tokens bounds the states too
_CHUNK_BLOCKS = 32  # beside one window, so that a long prompt still gets large steps
_MOST_WINDOWS = 8  # blocks for each window block, where blocks cost little or nothing
_BARE_BLOCKS = 1 << 16  # of a model without attention. They only name prefixes


def plan_capacity(
    sizes: PerPool, window: int, most_drafted: int, free: int, share: float, tokens: int | None
) -> Capacity:
    """For this many `tokens`, or for a `share` of the `free` bytes. `sizes` are the bytes of one entry."""
    slots, budget = 0, int(free * share)
    if sizes.slots:
        wanted = _MOST_SLOTS if tokens is None else max(tokens // _TOKENS_PER_SLOT, _LEAST_SLOTS)
        slots = max(min(budget // (2 if sizes.blocks or window else 1) // sizes.slots, wanted), 1)
    room = (budget if tokens is None else free) - slots * sizes.slots
    fitting = _most_blocks(sizes, window, room)
    blocks = min(fitting, _usual_blocks(sizes, room)) if tokens is None else -(-tokens // BLOCK_TOKENS)
    if fitting < 1:
        raise StartupError("no memory is left for the KV cache once the weights are loaded")
    if blocks > fitting:
        raise StartupError(
            f"--max-batch-total-tokens {tokens} needs more memory than is free; "
            f"{fitting * BLOCK_TOKENS} tokens would fit"
        )
    window_blocks = 0
    if window:
        left = (room - blocks * sizes.blocks) // sizes.window_blocks
        window_blocks = min(blocks, max(left, _least_window_blocks(window)))
    return Capacity(PerPool(blocks, window_blocks, slots), sizes, window, most_drafted)


def idle_counts(capacity: Capacity, weight_bytes: int) -> PerPool:
    """What the prefix cache keeps by default: the weights' size in blocks, and half of it in snapshots."""
    sizes = capacity.sizes
    per_block = sizes.blocks + sizes.window_blocks
    blocks = weight_bytes // per_block if per_block else capacity.counts.blocks
    return PerPool(blocks, blocks, weight_bytes // 2 // sizes.slots if sizes.slots else 0)


def describe(capacity: Capacity) -> str:
    counts = capacity.counts
    text = f"{counts.blocks * BLOCK_TOKENS} tokens"
    if capacity.window:
        text += f" ({counts.window_blocks * BLOCK_TOKENS} in layers with a window of {capacity.window})"
    if counts.slots:
        text += f" and {counts.slots} recurrent states of {capacity.sizes.slots / 1e6:.3g} MB a shard"
    return text


def _least_window_blocks(window: int) -> int:
    return -(-window // BLOCK_TOKENS) + 1 + _CHUNK_BLOCKS


def _most_blocks(sizes: PerPool, window: int, room: int) -> int:
    """For one long sequence, which needs a single window."""
    if room < 0:
        return 0
    beside_window = room - _least_window_blocks(window) * sizes.window_blocks
    if beside_window >= 0 and not sizes.blocks:
        return 1 << 31
    return max(room // (sizes.blocks + sizes.window_blocks), beside_window // (sizes.blocks or 1))


def _usual_blocks(sizes: PerPool, room: int) -> int:
    """Short sequences need a window block for each block, and long ones few. So windows get at most half."""
    if not sizes.blocks:
        return _MOST_WINDOWS * (room // sizes.window_blocks) if sizes.window_blocks else _BARE_BLOCKS
    whole = room // (sizes.blocks + sizes.window_blocks)
    return min(max(whole, room // 2 // sizes.blocks), _MOST_WINDOWS * max(whole, 1))
