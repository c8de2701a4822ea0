"""Moves a step's small inputs to the device without waiting for it.

`torch.tensor(data, device=...)`, a list as an index and `tensor[index] = number` all copy from ordinary
memory, and so wait until the forward pass has ended.
"""

from collections.abc import Sequence

import torch


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type == "cuda":
        tensor = tensor.pin_memory()  # torch keeps this copy until the device has read it
    return tensor.to(device, non_blocking=True)


def indices(values: Sequence[int], device: torch.device) -> torch.Tensor:
    return upload(torch.tensor(values, dtype=torch.int64), device)


def consecutive(rows: Sequence[int]) -> bool:
    return list(rows) == list(range(rows[0], rows[0] + len(rows)))


def take_rows(tensor: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
    """A view if the rows are consecutive, and otherwise a copy."""
    if consecutive(rows):
        return tensor[rows[0] : rows[0] + len(rows)]
    return tensor.index_select(0, indices(rows, tensor.device))
