"""A home is to an offloaded tensor what a storage is to a plain one. Views and detached aliases share it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeGuard

import torch
from torch import Tensor

from snugfit._torch.lazy import hollow, plain_torch, set_sign_bits
from snugfit.lazy.history import Layout
from snugfit.spaces.extent import Extent, Pending

PIECE_BYTES = 4 << 20  # in which a large tensor travels


@dataclass(eq=False)
class Home:
    extent: Extent
    allocate: Callable[[int], Extent]  # in the same space
    writes: int = 0  # so far. Unlike a version counter, this sees those through `.data`
    lent: Tensor | None = None  # while an optimizer steps it, its values on the device
    casts: dict[torch.dtype, tuple["AtHome", int]] = field(default_factory=dict)  # each with the writes that it has had

    def __deepcopy__(self, _memo: object) -> "Home":
        """`async_save` copies a tensor's values, and then all its attributes."""
        return self


class AtHome(Tensor):
    """The base of `OffloadedTensor`, for the functions that its ops are made of."""

    _home: Home


def is_offloaded(tensor: object) -> TypeGuard[AtHome]:
    return isinstance(tensor, AtHome)


def home_of(tensor: AtHome) -> Home:
    return tensor._home


def over(home: Home, layout: Layout, device: torch.device, kind: type[AtHome]) -> AtHome:
    tensor = hollow(kind, layout.shape, layout.stride, layout.offset, layout.dtype, device)
    set_sign_bits(tensor, layout.conj, layout.neg)
    tensor._home = home
    return tensor


def empty_like(like: AtHome, dtype: torch.dtype | None = None) -> AtHome:
    """In a new home in the same space. `like` must have no gaps."""
    layout, allocate = replace(Layout.of(like), offset=0, dtype=dtype or like.dtype), like._home.allocate
    return over(Home(allocate(layout.nbytes), allocate), layout, like.device, type(like))


def rows_of(tensor: Tensor, rows: slice) -> Tensor:
    """`tensor[rows]`, without the dispatcher if it is offloaded."""
    if not is_offloaded(tensor):
        return tensor[rows]
    layout, (start, stop, _) = Layout.of(tensor), rows.indices(tensor.shape[0])
    layout = replace(layout, shape=(stop - start, *layout.shape[1:]), offset=layout.offset + start * layout.stride[0])
    return over(tensor._home, layout, tensor.device, type(tensor))


def load(tensor: Tensor) -> Pending:
    """A plain tensor with its values and strides. One that is plain already stands for itself."""
    if not is_offloaded(tensor):
        return Pending(tensor, None)
    layout, lent = Layout.of(tensor), tensor._home.lent
    if lent is not None:
        is_whole = layout.shape == lent.shape and not layout.offset
        return Pending(lent.detach() if is_whole else layout.over(lent.untyped_storage()), None)
    if not layout.numel:
        return Pending(torch.empty(layout.shape, dtype=layout.dtype, device=tensor.device), None)
    return load_as(tensor._home.extent, layout.offset * layout.dtype.itemsize, layout)


def load_as(extent: Extent, offset: int, layout: Layout) -> Pending:
    return extent.load(offset, span(layout), replace(layout, offset=0) if layout.offset else layout)


def loaded(tensor: Tensor) -> Tensor:
    return load(tensor).wait() if is_offloaded(tensor) else tensor


def store(tensor: AtHome, values: Tensor) -> Pending:
    """The values have the tensor's strides. If those leave gaps, they must have come from `load`."""
    home = tensor._home
    home.writes += 1
    if not values.numel() or home.lent is not None:
        return Pending(values, None)
    if not home.extent.is_writable:
        _move_out_of_checkpoint(home)
    return home.extent.store(int(tensor.storage_offset()) * tensor.itemsize, bytes_of(values))


def bytes_of(tensor: Tensor) -> Tensor:
    """From its first element to its last."""
    layout = Layout.of(tensor)
    return Layout(torch.uint8, (span(layout),), (1,), layout.offset * tensor.itemsize).over(tensor.untyped_storage())


def span(layout: Layout) -> int:
    last = sum((size - 1) * step for size, step in zip(layout.shape, layout.stride, strict=True))
    return (last + 1) * layout.dtype.itemsize if layout.numel else 0


def mapped(tensor: AtHome) -> Tensor:
    """A plain CPU tensor on the home's own memory. A write to it is not counted."""
    with plain_torch():
        if tensor._home.lent is not None:
            return loaded(tensor)
        return Layout.of(tensor).over(tensor._home.extent.mapped().untyped_storage())


def memory_of(tensor: Tensor) -> Home | torch.UntypedStorage:
    """The same object for a tensor and its views."""
    return tensor._home if is_offloaded(tensor) else tensor.untyped_storage()


def _move_out_of_checkpoint(home: Home) -> None:
    old, new = home.extent, home.allocate(home.extent.nbytes)
    for start in range(0, old.nbytes, PIECE_BYTES):
        new.store(start, old.load(start, min(PIECE_BYTES, old.nbytes - start)).wait()).wait()
    home.extent = new
