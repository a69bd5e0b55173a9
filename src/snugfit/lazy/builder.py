"""Builds many lazy tensors, one storage at a time."""

import gc
import types
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor, UntypedStorage, nn

from snugfit._torch.lazy import plain_torch
from snugfit.lazy.history import Ref, last_draw
from snugfit.lazy.ops import aten
from snugfit.lazy.origin import Origin, replay_from
from snugfit.lazy.rows import Narrowing
from snugfit.lazy.sources import Stored
from snugfit.lazy.tensor import Cell, LazyTensor, attributes, checked_lazy, is_lazy, ref_of

_PLAIN_COPIES = (aten.copy_.default, aten._to_copy.default, aten.clone.default)


def build(
    tensors: Iterable[Tensor], rows: Callable[[Tensor], slice | None] | None = None, origin: Origin | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each lazy tensor once, unchanged, with its value.

    `rows` gives the rows of dim 0 to build, which come contiguous and in storage of their own. Tensors that are built
    whole keep their strides, and share storage as they did. The order depends on neither `rows` nor `origin`.
    """
    lazies = checked_lazy(tensors)
    replay, narrowing = replay_from(origin, lazies), Narrowing()
    ordered = [tensor for members in _by_cell(lazies).values() for tensor in members]
    # Each storage to build, with the tensors that get a view of it: a cell's whole tensors, or one tensor's rows.
    shares: dict[object, dict[int, Ref]] = {}
    for tensor in ordered:
        wanted, ref = rows(tensor) if rows else None, ref_of(tensor)
        if wanted is None:
            shares.setdefault(tensor._cell, {})[id(tensor)] = ref
        else:
            shares[id(tensor)] = {id(tensor): narrowing.rows(ref, _row_range(tensor, wanted))}
    storages = replay.storages([next(iter(share.values())).version for share in shares.values()])
    return _values(ordered, iter(shares.values()), storages)


def can_build_rows(tensor: Tensor, rows: slice) -> bool:
    """Whether those rows can be built without anything on the way that is as large as the whole."""
    ref = Narrowing().rows(ref_of(*checked_lazy([tensor])), _row_range(tensor, rows))
    seen, stack = {ref.version}, [ref.version]
    while stack:
        step = stack.pop().step
        stack += (earlier := [each for each in (step.inputs if step else ()) if each not in seen])
        seen.update(earlier)
    return all(each.nbytes < tensor.nbytes for each in seen)


def stored(tensor: Tensor) -> Stored | None:
    """Where a checkpoint has the very bytes of a lazy tensor, if nothing but copying lies between the two."""
    ref = ref_of(*checked_lazy([tensor]))
    while ref.layout.is_flat and ref.layout.covers(ref.version.nbytes) and (step := ref.version.step):
        if isinstance(step.op, Stored):
            return step.op if step.op.start % tensor.itemsize == 0 else None
        source = step.args[1 if step.op is aten.copy_.default else 0] if step.op in _PLAIN_COPIES else None
        written = ref.version.result[1] if ref.version.result else step.args[0].layout
        if not (isinstance(source, Ref) and written.is_flat and written.covers(ref.version.nbytes)):
            return None
        if (source.layout.dtype, source.layout.shape) != (written.dtype, written.shape):
            return None
        ref = source
    return None


def _values(
    tensors: Iterable[Tensor], shares: Iterator[dict[int, Ref]], storages: Iterator[UntypedStorage]
) -> Iterator[tuple[Tensor, Tensor]]:
    ready: dict[int, Tensor] = {}
    for tensor in tensors:
        if id(tensor) not in ready:
            ready |= _views(next(shares), next(storages))
        yield tensor, ready.pop(id(tensor))


def _views(share: dict[int, Ref], storage: UntypedStorage) -> dict[int, Tensor]:
    with plain_torch():
        return {key: ref.layout.over(storage) for key, ref in share.items()}


def _row_range(tensor: Tensor, wanted: slice) -> range:
    if not isinstance(wanted, slice):
        raise TypeError(f"rows must return a slice or None, not {type(wanted).__name__}")
    if tensor.ndim == 0 or (wanted.step is not None and wanted.step < 1):
        raise ValueError(f"cannot take the rows {wanted} of a tensor of shape {tuple(tensor.shape)}")
    return range(tensor.shape[0])[wanted]


def _by_cell(tensors: Iterable[LazyTensor]) -> dict[Cell, list[LazyTensor]]:
    """In the order of their random numbers, so that a stream is run through once."""
    cells: dict[Cell, list[LazyTensor]] = {}
    for tensor in sorted(tensors, key=lambda tensor: last_draw(tensor._cell.version)):
        cells.setdefault(tensor._cell, []).append(tensor)
    return cells


def materialize(tensors: Iterable[Tensor], origin: Origin | None = None) -> None:
    """Turn lazy tensors, and any that share storage with them, into plain ones."""
    lazies = checked_lazy(tensors)
    cells = list(_by_cell(lazies))
    storages = replay_from(origin, lazies).storages([cell.version for cell in cells])
    for cell, storage in zip(cells, storages, strict=True):
        cell.settle(storage)


def lazy_tensors(module: nn.Module) -> list[Tensor]:
    """Every lazy tensor that a module holds: parameters, buffers, gradients, and attributes at any depth."""
    found: list[Tensor] = []
    seen: dict[int, object] = {}
    stack: list[object] = [module]
    while stack:
        item = stack.pop()
        if id(item) not in seen:
            seen[id(item)] = item
            if is_lazy(item):
                found.append(item)
            stack += reversed(_held_by(item))
    return found


def _held_by(item: object) -> list[object]:
    if isinstance(item, Tensor):
        return [*attributes(item).values(), item.grad if item.is_leaf else None]
    if isinstance(item, types.FunctionType):
        return [item.__closure__, item.__defaults__, item.__kwdefaults__]
    # These lead out of the model, to the rest of the program.
    if isinstance(item, type | types.ModuleType | types.FrameType | types.MethodType):
        return []
    return [held for held in gc.get_referents(item) if not isinstance(held, str | int | float)]
