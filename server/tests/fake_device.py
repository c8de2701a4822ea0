"""A device that computes on the CPU but is as strict as a GPU, and counts how often it is waited for."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")  # the only other kind that a CPU build of torch makes tensors for
aten = torch.ops.aten


class Remote(torch.Tensor):
    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("used outside FakeDevice")

    def tolist(self):
        return self.cpu().tolist()


def reads_values(operation, arguments):
    """Whether the CPU must see a tensor's values, for a number or for the shape of the result."""
    if operation in (aten.index.Tensor, aten.index_put_.default):
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))


class FakeDevice(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = dict(options or {})
        tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
        # Python lists that torch turns into tensors on the device arrive without their values.
        assert all(type(each) is Remote or each.is_cpu for each in tensors), f"{operation} copies and waits"
        remote = [type(each) is Remote for each in tensors]
        there = options["device"] == DEVICE if options.get("device") else any(remote)
        if not (there or any(remote)):
            return operation(*arguments, **options)

        if operation is aten._to_copy.default:
            self.waits += there != remote[0] and not (there and options.get("non_blocking"))
        elif operation is aten.copy_.default:
            there = remote[0]
            self.waits += remote[0] != remote[1]
        else:
            assert all(type(each) is Remote or not each.ndim for each in tensors), (
                f"{operation} mixes devices"
            )
            from_number = operation is aten.index_put_.default and not arguments[2].ndim
            self.waits += from_number or reads_values(operation, arguments)
        if options.get("device"):
            options["device"] = torch.device("cpu")
        plain, options = tree_map_only(Remote, lambda each: each.held, (arguments, options))
        result = operation(*plain, **options)
        if operation._schema.is_mutable:
            return arguments[0]
        if operation is aten._to_copy.default:
            result = result.clone()
        return tree_map_only(torch.Tensor, Remote, result) if there else result


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it replays operations on the same tensors and runs no Python of the model's."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.calls.append((operation, arguments, options or {}, operation(*arguments, **options or {})))
        return self.calls[-1][-1]

    def replay(self):
        for operation, arguments, options, kept in self.calls:
            for old, new in zip(
                tree_leaves(kept), tree_leaves(operation(*arguments, **options)), strict=True
            ):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)
