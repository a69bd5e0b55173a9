"""Pieces of tensors, for the loops of generated code and for a rank's shard.

The tensor's `dim` is seen as three, of sizes (`outer`, `whole`, the rest). A piece is `start : start + count` of the
middle one, which is the factor that is split.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from snugfit.ir.spec import dense
from snugfit.spaces.home import loaded


def chunks(extent: int, largest: int) -> Iterator[tuple[int, int]]:
    """The start and size of each chunk. They differ by one at most, so that none is needlessly small."""
    count = -(-extent // largest)
    size, larger = divmod(extent, count)
    return ((index * size + min(index, larger), size + (index < larger)) for index in range(count))


def take(tensor: Tensor, dim: int, outer: int, whole: int, start: int, count: int, order: list[int]) -> Tensor:
    """The piece, without gaps when its dims are put in `order`. It is a view where it can be."""
    return dense(loaded(window(tensor, dim, outer, whole, start, count).flatten(dim, dim + 2)), order)


def put(tensor: Tensor, piece: Tensor, dim: int, outer: int, whole: int, start: int, count: int) -> None:
    target = window(tensor, dim, outer, whole, start, count)
    target.copy_(piece.unflatten(dim, target.shape[dim : dim + 3]))


def drain(tensors: list[Tensor]) -> tuple[Tensor, ...]:
    """Take over a list's tensors, so that whoever else holds the list does not keep them alive."""
    taken = tuple(tensors)
    tensors.clear()
    return taken


def empty(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, stride, dtype=dtype, device=device)


def window(tensor: Tensor, dim: int, outer: int, whole: int, start: int, count: int) -> Tensor:
    """A view of the piece, with `dim` unflattened into the three."""
    inner = tensor.shape[dim] // max(outer * whole, 1)
    return tensor.unflatten(dim, (outer, whole, inner)).narrow(dim + 1, start, count)
