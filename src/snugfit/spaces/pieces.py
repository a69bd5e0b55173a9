"""The ops that read or write a large offloaded tensor a few rows at a time, with the next piece on its way.

These are the ops that a forward pass, a backward pass and a state dict apply to a whole weight. Each function has its
op's arguments, and returns None if they do not suit it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from snugfit.lazy.history import Layout
from snugfit.spaces import home
from snugfit.spaces.extent import Pending
from snugfit.spaces.home import AtHome, home_of, is_offloaded, load, loaded, rows_of, store

aten = torch.ops.aten


def piece_rows(rows: int, nbytes: int) -> int:
    """How many of a tensor's rows make a piece. One of up to two pieces gains nothing, and stays whole."""
    return rows if nbytes <= 2 * home.PIECE_BYTES else max(home.PIECE_BYTES * rows // nbytes, 1)


def row_ranges(tensor: Tensor) -> list[slice]:
    rows, count = len(tensor), piece_rows(len(tensor), tensor.nbytes)
    return [slice(start, min(start + count, rows)) for start in range(0, rows, count)]


def is_worth_splitting(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and tensor.is_contiguous() and piece_rows(len(tensor), tensor.nbytes) < len(tensor)


def fill(target: AtHome, pieces: Iterable[tuple[AtHome, Tensor]]) -> None:
    """Each of the target's parts with its values, which are stored while the next are made."""
    storing: list[Pending] = []
    for part, values in pieces:
        _wait_for_all(storing)
        storing.append(store(part, values))
        del values
    _wait_for_all(storing)
    if Layout.of(target).covers(home_of(target).extent.nbytes):
        home_of(target).extent.failure = None


def _wait_for_all(pendings: list[Pending]) -> None:
    while pendings:
        pendings.pop().wait()


def _is_large(tensor: Tensor) -> bool:
    return is_offloaded(tensor) and is_worth_splitting(tensor)


def _each(work: Callable[[slice, Tensor], object], tensor: Tensor, ranges: Sequence[slice] | None = None) -> None:
    ranges = row_ranges(tensor) if ranges is None else ranges
    loading = [load(rows_of(tensor, rows)) for rows in ranges[:1]]
    for at, rows in enumerate(ranges):
        loading += [load(rows_of(tensor, following)) for following in ranges[at + 1 : at + 2]]
        work(rows, loading.pop(0).wait())


def _embedding(weight: Tensor, indices: Tensor, *_options: Any, **_keywords: Any) -> Tensor | None:
    if not _is_large(weight):
        return None
    wanted, places = indices.reshape(-1).cpu().sort()
    if len(wanted) and not 0 <= wanted[0] <= wanted[-1] < len(weight):
        raise IndexError("index out of range in self")
    result, ranges = weight.new_empty(len(wanted), weight.shape[1]), row_ranges(weight)
    edges = torch.searchsorted(wanted, wanted.new_tensor([each.start for each in ranges])).tolist()
    runs = {each.start: slice(*run) for each, *run in zip(ranges, edges, [*edges[1:], len(wanted)], strict=True)}
    wanted, places = wanted.to(result.device), places.to(result.device)

    def look_up(rows: slice, piece: Tensor) -> None:
        run = runs[rows.start]
        result.index_copy_(0, places[run], piece.index_select(0, wanted[run] - rows.start))

    _each(look_up, weight, [each for each in ranges if runs[each.start].start < runs[each.start].stop])
    return result.view(*indices.shape, weight.shape[1])


def _mm(left: Tensor, right: Tensor) -> Tensor | None:
    if _is_large(right):  # its rows are the terms of a sum, which 16 bits would round too often
        left = loaded(left)
        total = left.new_zeros(len(left), right.shape[1], dtype=torch.promote_types(left.dtype, torch.float32))
        _each(lambda rows, piece: total.add_(left[:, rows] @ piece), right)
        return total.to(left.dtype)
    if _is_large(right.t()):
        left = loaded(left)
        result = left.new_empty(len(left), right.shape[1])
        _each(lambda rows, piece: result[:, rows].copy_(left @ piece.t()), right.t())
        return result
    return None


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor | None:
    product = _mm(left, right) if (beta, alpha) == (1, 1) else None
    return None if product is None else product.add_(loaded(bias))


def _converted(source: Tensor, **options: Any) -> Tensor | None:
    if not _is_large(source) or options.pop("non_blocking", False):
        return None
    return _copy(torch.empty_like(source, **options), source)


def _copy(target: Tensor, source: Tensor, _non_blocking: bool = False) -> Tensor | None:
    if not is_offloaded(target):
        if not _is_large(source) or source.shape != target.shape:
            return None
        _each(lambda rows, piece: target[rows].copy_(piece), source)
    elif is_offloaded(source) and home_of(source) is home_of(target):
        return target if Layout.of(source) == Layout.of(target) else None
    elif Layout.of(target).covers(target.nbytes):  # so nothing of it need be loaded first
        fill(target, _pieces_to_copy(target, source.expand(target.shape)))
    else:
        return None
    return target


def _pieces_to_copy(target: AtHome, source: Tensor) -> Iterator[tuple[Any, Tensor]]:
    is_in_pieces = _is_large(target) and (source.is_contiguous() or not is_offloaded(source))
    parts = ((rows_of(target, rows), rows_of(source, rows)) for rows in row_ranges(target)) if is_in_pieces else ()
    for part, values in parts or [(target, source)]:
        yield part, torch.empty_like(part).copy_(loaded(values))


IN_PIECES: dict[Any, Callable[..., Tensor | None]] = {
    aten.embedding.default: _embedding,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten._to_copy.default: _converted,
    aten.clone.default: _converted,
    aten.copy_.default: _copy,
}
