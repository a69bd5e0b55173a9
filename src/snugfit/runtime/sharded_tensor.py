"""The class of sharded weights, and of what is computed from them: DTensors that mean what the plain tensors would.

DTensor's own ops leave `grad.norm()` as one rank's term, drop a write to `weight[0]`, and refuse plain operands. Here
a pointwise op runs on the shards, a reduction combines the ranks' results at once, and any other op runs on gathered
tensors, after which each rank keeps its part of those that were written to. A plain operand is a whole tensor.
"""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from snugfit import _torch
from snugfit._torch import OpOverload, dtensor, local_shard
from snugfit._torch.lazy import before_borrowing, hollow
from snugfit.errors import RankMismatchError
from snugfit.graph.spec import dense_strides
from snugfit.runtime.op_arguments import Options, mapped, returned, tensors_in, written_arguments, written_tensors
from snugfit.runtime.op_kinds import NORMS, REDUCTIONS, Kind, Reduction, aten, is_random, kind_of
from snugfit.runtime.places import Place
from snugfit.runtime.ranks import Occasion, Ranks
from snugfit.runtime.whole_weights import Gatherer
from snugfit.search.sharding.pins import placements_of


class _LikePlain:
    """What torch does outside of its dispatcher."""

    __torch_function__ = dtensor.torch_function()

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: OpOverload, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(op, args, kwargs or {})

    def tolist(self: Any) -> Any:
        return whole(self).tolist()

    def numpy(self: Any, *, force: bool = False) -> Any:
        """Read-only where it is a copy, since a write to it could not reach the shards."""
        array = whole(self).detach().requires_grad_(self.requires_grad).numpy(force=force)
        if _is_split(self):
            array.flags.writeable = False
        return array

    # `torch.tensor([norm, ...])` calls these with `__torch_dispatch__` turned off.
    def __float__(self: Any) -> float:
        return float(whole(self))

    def __index__(self: Any) -> int:
        return whole(self).__index__()

    def __bool__(self: Any) -> bool:
        return bool(whole(self))

    def __format__(self: Any, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else object.__format__(self, spec)


class ShardedTensor(_LikePlain, DTensor):  # type: ignore[misc]
    """It has no `__slots__`, since `async_save` copies those that `tensor.__slots__` names, which must be DTensor's."""

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        """DTensor's own does nothing, slowly."""

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined, no-any-return]

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.ndim != self.ndim and not dtensor.is_replicated(self):
            raise ValueError(f"a sharded weight of {self.ndim} dims cannot take data of shape {tuple(value.shape)}")
        laid = _laid_like(self, value)
        Tensor.data.__set__(self, laid)  # type: ignore[attr-defined]
        _torch.take_over_shard(self, laid)

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        found = Tensor.grad.__get__(self)  # type: ignore[union-attr]
        if found is None or (type(found) is ShardedTensor and dtensor.lie_alike(self, found)):
            return found  # type: ignore[no-any-return]
        # Autograd has stored that of a term computed outside the step, such as a penalty.
        self.grad = found if dtensor.lie_alike(self, found) else lay(found, Place.of(self))
        return self.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        fits = isinstance(value, Tensor) and value.shape == self.shape  # or else torch has the error
        Tensor.grad.__set__(self, _laid_like(self, value) if fits else value)  # type: ignore[union-attr, arg-type]

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @staticmethod
    def __tensor_unflatten__(*parts: Any) -> "ShardedTensor":  # type: ignore[override]
        """For `torch.compile`, as of an optimizer's step, which must get back the class that it was given."""
        plain = DTensor.__tensor_unflatten__(*parts)
        return dtensor.rewrapped(ShardedTensor, local_shard(plain), plain).requires_grad_(plain.requires_grad)  # type: ignore[return-value]

    def data_ptr(self) -> int:
        """Torch copies a wrapper rightly only if this is 0, and would otherwise add the offset of a view."""
        return 0

    def __repr__(self) -> str:  # type: ignore[override]
        """Never a collective, since a debugger or a log may ask on one rank."""
        return repr(local_shard(self)) if dtensor.is_replicated(self) else super().__repr__()  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a DTensor, which `torch.load` accepts without snugfit."""
        plain = dtensor.rewrapped(DTensor, local_shard(self), self).requires_grad_(self.requires_grad)
        vars(plain).update(vars(self))
        return plain.__reduce_ex__(protocol)


class ShardedView(_LikePlain, Tensor):  # type: ignore[misc]
    """A view of a sharded tensor, which is taken anew from the gathered tensor whenever it is used."""

    viewed: ShardedTensor
    taken_from: Callable[[Tensor], Tensor]

    def full_tensor(self) -> Tensor:
        return whole(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"a view of shape {tuple(self.shape)} of a sharded tensor, whose values .full_tensor() gathers"


def _lend_memory(target: Tensor, source: Tensor) -> None:
    """As in `target.data = source`, after which a plain tensor points at whatever memory the source has."""
    if isinstance(source, _LikePlain) and not isinstance(target, _LikePlain):
        dtensor.put_memory_behind(source, whole(source))


dtensor.allow_foreach(ShardedTensor)
before_borrowing(_lend_memory)


def wrap(local: Tensor, place: Place, shape: Sequence[int]) -> ShardedTensor:
    stride = dense_strides(shape, range(len(shape)))
    return dtensor.wrapped(ShardedTensor, local, place.mesh, placements_of(place.dims), shape, stride)


def lay(tensor: Tensor, place: Place) -> ShardedTensor:
    return wrap(place.own_part(whole(tensor).detach()), place, tensor.shape)


@torch.no_grad()
def whole(tensor: Tensor) -> Tensor:
    """The plain tensor. For one that is not replicated, all ranks must call it."""
    if isinstance(tensor, ShardedView):
        return tensor.taken_from(whole(tensor.viewed))
    if not isinstance(tensor, DTensor) or dtensor.is_replicated(tensor):
        return local_shard(tensor)
    if not isinstance(tensor, ShardedTensor):
        return tensor.full_tensor()
    with Ranks.of(tensor.device_mesh).contact.in_step():
        return Gatherer([tensor], _meet(tensor, "gathering", tensor.shape)).whole(tensor)


def _dispatch(op: OpOverload, args: Sequence[Any], kwargs: Options) -> Any:
    if torch.compiler.is_compiling():
        return _traced(op, args, kwargs)
    if torch.is_inference_mode_enabled():
        if dtensor.is_composite(op):
            return op.decompose(*args, **kwargs)
        if op.is_view and not args[0].is_inference():  # whose view shares its version counter, so must have one
            with torch.inference_mode(False), torch.no_grad():
                return _dispatch(op, args, kwargs)
    return _BY_KIND[kind_of(op)](op, args, kwargs)


def _traced(op: OpOverload, args: Sequence[Any], kwargs: Options) -> Any:
    """`torch.compile` can record only DTensor's own collectives."""

    def as_dtensor(tensor: Tensor) -> Tensor:
        return dtensor.rewrapped(DTensor, local_shard(tensor), tensor) if type(tensor) is ShardedTensor else tensor

    summed = functools.partial(dtensor.summed, ShardedTensor)
    its_args, its_kwargs = mapped(as_dtensor, args, kwargs)
    result = op(*its_args, **its_kwargs)
    return returned(op, args, kwargs) if written_arguments(op) else _torch.pytree.tree_map_only(DTensor, summed, result)


def _pointwise(op: OpOverload, args: Sequence[Any], kwargs: Options) -> Any:
    written = list(written_tensors(op, args, kwargs))
    target = written[0] if written else None
    like = _common_layout(list(tensors_in((*args, *kwargs.values()))), target)
    if like is None and isinstance(target, ShardedTensor) and target.ndim:
        args, kwargs = mapped(lambda each: _cut_for(target, each), args, kwargs)
        like = _common_layout(list(tensors_in((*args, *kwargs.values()))), target)
    if like is None:
        return _on_wholes(op, args, kwargs)
    result = _on_shards(op, args, kwargs)
    return returned(op, args, kwargs) if written else _results_like(like, result)


def _foreach(op: OpOverload, args: Sequence[Any], kwargs: Options) -> Any:
    lists = [each for each in args if isinstance(each, list) and each]
    others = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    rows, is_in_place = list(zip(*lists, strict=True)), bool(written_arguments(op))
    likes = [_common_layout([*tensors_in(row), *others], row[0] if is_in_place else None) for row in rows]
    if all(like is not None for like in likes):
        results = _on_shards(op, args, kwargs)
        return results and list(map(_results_like, likes, results))
    if len(rows) == 1:
        return _on_wholes(op, args, kwargs)
    # One row at a time, so that no more than one weight is ever whole.
    done = [
        op(*(each[at : at + 1] if isinstance(each, list) else each for each in args), **kwargs)
        for at in range(len(rows))
    ]
    return None if is_in_place else [result for (result,) in done]


def _reduction(op: OpOverload, args: Sequence[Any], kwargs: Options) -> Any:
    tensors, order = list(tensors_in(args[:1])), args[1] if len(args) > 1 else 2
    sharded = [each for each in tensors if _is_split(each)]
    is_flag = op in (aten.any.default, aten.all.default)
    if len(args) > 2 or order <= 0 or not sharded or not (is_flag or sharded[0].is_floating_point()):
        return _on_wholes(op, args, kwargs)
    if not all(type(each) is ShardedTensor and each.device_mesh == sharded[0].device_mesh for each in tensors):
        if isinstance(args[0], list):
            return [torch.linalg.vector_norm(each, order, **kwargs) for each in tensors]
        return _on_wholes(op, args, kwargs)
    norm = Reduction(0, lambda table, dim: torch.linalg.vector_norm(table, order, dim))
    neutral, combine = norm if op in NORMS else REDUCTIONS[op]
    shards = [_counted_once(each, neutral) for each in tensors]
    if op in (aten.sum.default, aten.mean.default):  # in half precision, a shard's sum may overflow
        dtypes = [kwargs.get("dtype") or tensors[0].dtype]
        total = shards[0].sum(dtype=torch.promote_types(dtypes[0], torch.float32))
        parts = [total / tensors[0].numel() if op is aten.mean.default else total]
    else:
        parts = list(tensors_in([op(shards if isinstance(args[0], list) else shards[0], *args[1:], **kwargs)]))
        dtypes = [part.dtype for part in parts]
    totals = combine(_of_all_ranks(torch.stack(parts), sharded[0], op), 0)
    results = [_replicated(total.to(dtype), sharded[0]) for total, dtype in zip(totals, dtypes, strict=True)]
    return results if isinstance(args[0], list) else results[0]


def _view(op: OpOverload, args: Sequence[Any], kwargs: Options) -> Any:
    source, *rest = args
    if not _is_split(source):
        return _on_wholes(op, args, kwargs)
    is_view = isinstance(source, ShardedView)
    # As a plain view does, it keeps its memory when the tensor is given other `.data`.
    viewed = source.viewed if is_view else dtensor.rewrapped(ShardedTensor, local_shard(source), source)
    earlier = source.taken_from if is_view else lambda tensor: tensor

    def take(tensor: Tensor) -> Any:
        return op(earlier(tensor), *rest, **kwargs)

    def made(form: Tensor, take: Callable[[Tensor], Tensor]) -> ShardedView:
        view = hollow(ShardedView, form.shape, form.stride(), int(form.storage_offset()), form.dtype, source.device)
        view.viewed, view.taken_from = viewed, take
        return view

    forms = take(torch.empty(viewed.shape, dtype=viewed.dtype, device="meta"))
    if isinstance(forms, Tensor):
        return made(forms, take)
    return [made(form, lambda tensor, at=at: take(tensor)[at]) for at, form in enumerate(forms)]  # type: ignore[misc]


def _factory(op: OpOverload, args: Sequence[Any], kwargs: Options) -> Any:
    """One of the same shape is sharded alike, as an optimizer's state must be."""
    source, shape, *rest = args
    like = source.viewed if isinstance(source, ShardedView) else source
    local = local_shard(like).new_empty(0, dtype=source.dtype)
    if tuple(shape) != like.shape or not _is_split(like):
        return _replicated(op(local, shape, *rest, **kwargs), like)
    op, rest = (aten.new_empty.default, []) if op is aten.new_empty_strided.default else (op, rest)
    return _results_like(like, op(local, local_shard(like).shape, *rest, **kwargs))


def _unscaling(op: OpOverload, args: Sequence[Any], kwargs: Options) -> None:
    gradients, found_inf, _ = args
    _on_shards(op, args, kwargs)
    if sharded := list(filter(_is_split, gradients)):
        found_inf.copy_(_of_all_ranks(found_inf, sharded[0], op).amax(0))


def _on_shards(op: OpOverload, args: Sequence[Any], kwargs: Options) -> Any:
    args, kwargs = mapped(local_shard, args, kwargs)
    return op(*args, **kwargs)


def _on_wholes(op: OpOverload, args: Sequence[Any], kwargs: Options) -> Any:
    operands = list(tensors_in((*args, *kwargs.values())))
    ours: list[Any] = [each for each in operands if isinstance(each, _LikePlain)]
    plain = [each for each in operands if not isinstance(each, _LikePlain | DTensor)]
    if op is aten.is_same_size.default:
        return args[0].shape == args[1].shape
    if op is aten.is_pinned.default:
        return local_shard(_owner(args[0])).is_pinned()
    if torch.Tag.inplace_view in op.tags or (_torch.is_collective(op) and any(map(_is_split, ours))):
        raise TypeError(f"{op} cannot be applied to a sharded tensor. Apply it to .full_tensor() or .to_local()")
    wholes = {id(owner): owner for owner in map(_owner, operands)}
    wholes = {key: whole(owner) for key, owner in wholes.items()}

    def taken(tensor: Tensor) -> Tensor:
        return tensor.taken_from(wholes[id(tensor.viewed)]) if isinstance(tensor, ShardedView) else wholes[id(tensor)]

    plain_args, plain_kwargs = mapped(taken, args, kwargs)
    result = op(*plain_args, **plain_kwargs)
    _refuse_own_gradients(op, ours, plain, result)
    may_differ = is_random(op) or any(each.ndim for each in plain)
    for owner in map(_owner, written_tensors(op, args, kwargs)):
        if isinstance(owner, DTensor):
            values = _from_rank_0(wholes[id(owner)], owner) if may_differ else wholes[id(owner)]
            local_shard(owner).copy_(values[tuple(Place.of(owner).own_entries(owner.shape))])
    if written_arguments(op) and all(each.alias_info for each in _torch.schema(op).returns):
        return returned(op, args, kwargs)
    if any(each.ndim or each.requires_grad for each in plain):
        return result
    like = _owner(ours[0])
    return _torch.pytree.tree_map_only(
        Tensor, lambda each: _replicated(_from_rank_0(each, like) if may_differ else each, like), result
    )


_BY_KIND = {
    Kind.POINTWISE: _pointwise,
    Kind.FOREACH: _foreach,
    Kind.REDUCTION: _reduction,
    Kind.VIEW: _view,
    Kind.FACTORY: _factory,
    Kind.UNSCALING: _unscaling,
    Kind.OTHER: _on_wholes,
}


def _refuse_own_gradients(op: OpOverload, ours: list[Any], plain: list[Tensor], result: Any) -> None:
    """A weight that meets a batch outside the step would get the gradient of this rank's rows alone."""
    trained = [each for each in ours if each.requires_grad] if torch.is_grad_enabled() else []
    results = [each for each in tensors_in([result]) if each.is_floating_point()]
    if not (trained and results) or op is aten.index.Tensor:
        return
    is_entry_by_entry = kind_of(op) in (Kind.POINTWISE, Kind.FOREACH) or results[0].ndim == 0
    if any(each.ndim and not (is_entry_by_entry and each.shape == trained[0].shape) for each in plain):
        raise RuntimeError(
            f"{op} got mixed torch.Tensor and DTensor with gradients on, as when the model itself is called after it "
            "was sharded. Call the compiled module, or use gathered() or torch.no_grad()"
        )


def _common_layout(operands: list[Tensor], written: Tensor | None) -> Any:
    """An operand that all others lie like, apart from scalars that all ranks hold. Otherwise None."""
    like = written if written is not None else max(operands, key=lambda each: (each.ndim, isinstance(each, DTensor)))
    if not isinstance(like, DTensor):
        return None
    for each in operands:
        if not dtensor.lie_alike(like, each):
            is_scalar = each.ndim == 0 and not _is_split(each)
            if not is_scalar or (each.requires_grad and not isinstance(each, DTensor)):
                return None
    # A replicated view has strides of its own, which the result need not share.
    return like if like.is_contiguous() and type(like) is ShardedTensor else None


def _cut_for(target: ShardedTensor, operand: Tensor) -> Tensor:
    """The operand's entries for this rank's shard of the tensor that is written to."""
    if operand.ndim == 0 or dtensor.lie_alike(target, operand):
        return whole(operand) if operand.ndim == 0 else operand
    return _laid_like(target, operand.expand(target.shape) if operand.shape != target.shape else operand)


def _laid_like(like: ShardedTensor, value: Tensor) -> ShardedTensor:
    """Replicas must stay equal, so of a plain tensor they all take rank 0's."""
    if dtensor.lie_alike(like, value) and local_shard(value).is_contiguous() and not value.storage_offset():
        return value if type(value) is ShardedTensor else dtensor.rewrapped(ShardedTensor, local_shard(value), value)
    place = Place.of(like)
    is_plain = not isinstance(value, _LikePlain | DTensor)
    return lay(_from_rank_0(value.detach(), like) if is_plain and None in place.dims else value, place)


def _counted_once(tensor: Any, neutral: float) -> Tensor:
    """The shard, or for an empty one and for all replicas but the first, something that changes no result."""
    local = local_shard(tensor)
    return local if local.numel() and Place.of(tensor).is_first_replica() else local.new_full((1,), neutral)


def _of_all_ranks(values: Tensor, like: Any, op: OpOverload) -> Tensor:
    ranks = _meet(like, str(op), (like.shape, len(values.flatten())))
    return ranks.stacked(values.reshape(1, -1).to(ranks.device)).view(-1, *values.shape).to(values.device)


def _from_rank_0(tensor: Tensor, like: Any) -> Tensor:
    ranks = _meet(like, "writing", tensor.shape)
    room = torch.empty(tensor.shape, dtype=tensor.dtype, device=ranks.device) if ranks.rank else tensor
    return ranks.broadcast(room.to(ranks.device)).to(tensor.device)


def _meet(tensor: DTensor, purpose: str, sizes: object) -> Ranks:
    """Before any message, so that a rank that does this alone gets an error in place of a hang."""
    ranks = Ranks.of(tensor.device_mesh)
    digests = ranks.exchange([zlib.crc32(f"{purpose}{sizes}{tensor.dtype}".encode())], Occasion.USING_A_SHARDED_TENSOR)
    if digests.count(digests[0]) < len(digests):
        raise RankMismatchError(
            f"the ranks use different sharded tensors: rank {ranks.rank} is at {purpose} for one of shape "
            f"{tuple(tensor.shape)}. All must go through them in the same order"
        )
    return ranks


def _replicated(tensor: Tensor, like: Any) -> ShardedTensor:
    mesh = like.device_mesh
    return dtensor.wrapped(ShardedTensor, tensor, mesh, [Replicate()] * mesh.ndim, tensor.shape, tensor.stride())


def _results_like(like: Any, result: Any) -> Any:
    if isinstance(result, Tensor):
        return dtensor.rewrapped(ShardedTensor, result.contiguous(), like)
    return tuple(_results_like(like, each) for each in result)


def _is_split(tensor: Tensor) -> bool:
    return isinstance(tensor, ShardedView) or (isinstance(tensor, DTensor) and not dtensor.is_replicated(tensor))


def _owner(tensor: Any) -> Any:
    return tensor.viewed if isinstance(tensor, ShardedView) else tensor
