"""The class of sharded weights, and of what is computed from them: DTensors that mean what the plain tensors would.

DTensor's own ops leave `grad.norm()` as one rank's term, drop a write to `weight[0]`, and refuse plain operands. Here
a pointwise op runs on the shards, a reduction combines the ranks' results at once, and any other op runs on gathered
tensors, after which each rank keeps its part of those that were written to or have a weight's shape.

Under autograd, as in `(output - weight[labels]).square().mean()`, a plain tensor may be a rank's own. So whatever is
computed from one stays plain, in forward and in backward, and a plain gradient that reaches a weight is averaged.
"""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from snugfit import _torch
from snugfit._torch import OpOverload, dtensor, local_shard
from snugfit._torch.arguments import Options, find, named, returned, substitute, written_arguments, written_tensors
from snugfit._torch.lazy import before_borrowing, hollow
from snugfit._torch.optim import allow_foreach
from snugfit.distributed import agreement
from snugfit.distributed.peer_failure import KNOWN_TO_ALL
from snugfit.distributed.ranks import Ranks
from snugfit.distributed.shard_spec import ShardSpec
from snugfit.distributed.whole_weights import Gatherer
from snugfit.errors import RankMismatchError
from snugfit.generators import default_generator
from snugfit.ir.placements import placements_of
from snugfit.ir.spec import dense_strides
from snugfit.ops.shard_kinds import ALONG_DIMS, NORMS, REDUCTIONS, Kind, Reduction, aten, kind_of, reads_values
from snugfit.spaces.home import memory_of

_WEIGHTS = weakref.WeakSet[object]()  # the memory of their shards, which `.data` and views share
_IS_TOTAL = "_is_total"  # an attribute of a reduction's result, until its gradient has a hook


class _LikePlain:
    """The dispatch of both classes, and the methods that torch does not send through its dispatcher."""

    __torch_function__ = dtensor.torch_function()

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: OpOverload, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(op, args, kwargs or {})

    def full_tensor(self: Any, *, grad_placements: Any = None) -> Tensor:
        if grad_placements or torch.compiler.is_compiling():
            given = _AsDTensor.apply(self) if isinstance(self, ShardedView) else self
            return DTensor.full_tensor(given, grad_placements=grad_placements)
        if torch.is_grad_enabled():
            _average_gradient(self)
        return _Whole.apply(self)  # type: ignore[no-any-return]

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
        sharded = _sharded_like(self, value, _is_weight(self))
        Tensor.data.__set__(self, sharded)  # type: ignore[attr-defined]
        _torch.take_over_shard(self, sharded)
        if isinstance(self, torch.nn.Parameter):
            note_weight(self)

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        found = Tensor.grad.__get__(self)  # type: ignore[union-attr]
        if found is None or (type(found) is ShardedTensor and dtensor.same_sharding(self, found)):
            return found  # type: ignore[no-any-return]
        # Autograd has stored what a hook returned, or a gradient with other placements.
        self.grad = found if dtensor.same_sharding(self, found) else shard(found, ShardSpec.of(self))
        return self.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        fits = isinstance(value, Tensor) and value.shape == self.shape  # or else torch has the error
        Tensor.grad.__set__(self, _sharded_like(self, value) if fits else value)  # type: ignore[union-attr, arg-type]

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @staticmethod
    def __tensor_unflatten__(*parts: Any) -> "ShardedTensor":  # type: ignore[override]
        """For `torch.compile`, as of an optimizer's step, which must get back the class that it was given."""
        plain = DTensor.__tensor_unflatten__(*parts)
        return dtensor.rewrapped(ShardedTensor, local_shard(plain), plain).requires_grad_(plain.requires_grad)  # type: ignore[return-value]

    def to_local(self, *, grad_placements: Any = None) -> Tensor:
        if torch.is_grad_enabled() and not (grad_placements or torch.compiler.is_compiling() or _is_split(self)):
            _average_gradient(self)
        return super().to_local(grad_placements=grad_placements)

    def backward(self, *args: Any, **kwargs: Any) -> None:
        _average_gradient(self)
        super().backward(*args, **kwargs)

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

    def __getattr__(self, name: str) -> Any:
        if name not in ("to_local", "redistribute", "placements", "device_mesh"):
            raise AttributeError(f"a view of a sharded tensor has no attribute {name!r}")
        try:
            return getattr(self.viewed if name == "device_mesh" else _AsDTensor.apply(self), name)
        except RuntimeError as error:
            raise AttributeError(
                f"no placement expresses this view, so it has no {name}. Take it of .to_local()"
            ) from error

    def __repr__(self) -> str:  # type: ignore[override]
        return f"a view of shape {tuple(self.shape)} of a sharded tensor, whose values .full_tensor() gathers"


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, tensor: Tensor) -> Tensor:
        return whole(tensor).detach()

    @staticmethod
    def backward(_ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _AsDTensor(torch.autograd.Function):
    """A view as DTensor's own rules take it."""

    @staticmethod
    def forward(_ctx: Any, view: ShardedView) -> Tensor:
        return view.taken_from(dtensor.rewrapped(DTensor, local_shard(view.viewed), view.viewed)).detach()

    @staticmethod
    def backward(_ctx: Any, gradient: Tensor) -> Tensor:
        return whole(gradient)


def _lend_memory(target: Tensor, source: Tensor) -> None:
    """As in `target.data = source`, after which a plain tensor points at whatever memory the source has."""
    if isinstance(source, _LikePlain) and not isinstance(target, _LikePlain):
        dtensor.put_memory_behind(source, whole(source))


@functools.cache
def _introduce_to_torch() -> None:
    allow_foreach(ShardedTensor)
    before_borrowing(_lend_memory)


def wrap(local: Tensor, spec: ShardSpec, shape: Sequence[int]) -> ShardedTensor:
    _introduce_to_torch()
    stride = dense_strides(shape, range(len(shape)))
    return dtensor.wrapped(ShardedTensor, local, spec.mesh, placements_of(spec.dims), shape, stride)


def shard(tensor: Tensor, spec: ShardSpec) -> ShardedTensor:
    return wrap(spec.own_view(whole(tensor).detach()).clone(memory_format=torch.contiguous_format), spec, tensor.shape)


def note_weight(weight: Tensor) -> None:
    """Mark it as a weight: if ranks write different values to one, rank 0's win."""
    _WEIGHTS.add(memory_of(local_shard(weight)))


@torch.no_grad()
def whole(tensor: Tensor) -> Tensor:
    """The plain tensor. For one that is not replicated, all ranks must call it."""
    if isinstance(tensor, ShardedView):
        return tensor.taken_from(whole(tensor.viewed))
    if not isinstance(tensor, DTensor) or dtensor.is_replicated(tensor):
        return local_shard(tensor)
    if not isinstance(tensor, ShardedTensor):
        return tensor.full_tensor()
    with Ranks.of(tensor.device_mesh).detector.in_step():
        return _gatherer(tensor).whole(tensor)


def _gatherer(tensor: DTensor) -> Gatherer:
    return Gatherer([tensor], agreement.meet(tensor.device_mesh, "gathering", tensor))


def _dispatch(op: OpOverload, args: Sequence[Any], kwargs: Options) -> Any:
    if torch.compiler.is_compiling():
        return _traced(op, args, kwargs)
    if torch.is_inference_mode_enabled():
        if dtensor.is_composite(op):
            return op.decompose(*args, **kwargs)
        if op.is_view and not args[0].is_inference():  # whose view shares its version counter, so must have one
            with torch.inference_mode(False), torch.no_grad():
                return _dispatch(op, args, kwargs)
    is_recorded = torch.is_grad_enabled() and any(each.requires_grad for each in _operands(args, kwargs))
    is_in_function = dtensor.is_in_autograd_function()
    if is_in_function or (is_recorded and reads_values(op)):
        for operand in _operands(args, kwargs):
            _average_gradient(operand)
        return _under_autograd(op, args, kwargs, is_forward=not is_in_function)
    if is_recorded and op is aten.ones_like.default and args[0].numel() == 1 and not args[0].is_leaf:
        return op(whole(args[0]), **kwargs)  # the gradient with which backward starts
    if dtensor.is_computing_gradients():
        return _under_autograd(op, args, kwargs, is_forward=False)
    return _BY_KIND[kind_of(op)](op, args, kwargs)


def _under_autograd(op: OpOverload, args: Sequence[Any], kwargs: Options, is_forward: bool) -> Any:
    """Keeps values that may differ between ranks out of split tensors, and in backward out of replicated ones too."""
    kind, operands, numbers = kind_of(op), _operands(args, kwargs), _numbers(args, kwargs)
    unsplit = [each for each in operands if not _is_split(each)]
    targets = [each for each in written_tensors(op, args, kwargs) if not _is_plain(each) and not _is_weight(each)]
    if targets:
        if is_forward and all(each.requires_grad and not _is_split(each) for each in targets):
            return _on_wholes(op, args, kwargs, is_own=True)
        if (unsplit or numbers) and not _are_same(targets[0], unsplit, numbers):
            raise _differing_write(targets[0])
    elif not written_arguments(op):
        if not reads_values(op) and op is not aten.detach.default:  # such as zeros, to scatter a gradient into
            return op(torch.empty(args[0].shape, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
        if any(map(_is_plain, operands)):
            return _on_wholes(op, args, kwargs, is_own=True)
        split = next(filter(_is_split, operands), None)
        is_mixed = split is not None and kind in (Kind.POINTWISE, Kind.FOREACH) and (unsplit or numbers)
        if is_mixed and ((is_forward and unsplit) or not _are_same(split, unsplit, numbers)):
            return _on_wholes(op, args, kwargs, is_own=True)
    return _BY_KIND[kind](op, args, kwargs)


def _average_gradient(tensor: Tensor) -> None:
    """Average the ranks' plain gradients when they reach a weight, or a total from which backward goes on in shards."""
    is_differentiable = isinstance(tensor, ShardedTensor) and tensor.requires_grad
    if is_differentiable and (vars(tensor).pop(_IS_TOTAL, False) or tensor.is_leaf):
        _torch.hook_first(tensor, functools.partial(_averaged, ShardSpec.of(tensor)))  # type: ignore[arg-type]


def _averaged(spec: ShardSpec, gradient: Tensor | None) -> Tensor | None:
    if gradient is None or type(gradient) is ShardedTensor or (isinstance(gradient, DTensor) and _is_split(gradient)):
        return None
    with Ranks.of(spec.mesh).detector.in_step():
        return shard(agreement.mean_over_ranks(spec.mesh, whole(gradient).detach().to_dense()), spec)


def _traced(op: OpOverload, args: Sequence[Any], kwargs: Options) -> Any:
    """`torch.compile` can record only DTensor's own collectives."""

    def as_dtensor(tensor: Tensor) -> Tensor:
        return dtensor.rewrapped(DTensor, local_shard(tensor), tensor) if type(tensor) is ShardedTensor else tensor

    summed = functools.partial(dtensor.summed, ShardedTensor)
    result = _call(op, args, kwargs, as_dtensor)
    return returned(op, args, kwargs) if written_arguments(op) else _torch.pytree.tree_map_only(DTensor, summed, result)


def _pointwise(op: OpOverload, args: Sequence[Any], kwargs: Options) -> Any:
    operands, target = _operands(args, kwargs), next(written_tensors(op, args, kwargs), None)
    if (like := _common_layout(operands, target)) is None:
        return _broadcasting(op, args, kwargs, target)
    result = _call(op, args, kwargs, local_shard)
    return _results_like(like, result) if target is None else returned(op, args, kwargs)


def _broadcasting(op: OpOverload, args: Sequence[Any], kwargs: Options, target: Tensor | None) -> Any:
    """A pointwise op whose operands are sharded differently. Each is cut to the shard of one of the result's shape."""
    operands = _operands(args, kwargs)
    shape = torch.broadcast_shapes(*(each.shape for each in operands))
    plain = [each for each in operands if _is_plain(each) and each.ndim]
    split = [each for each in operands if _is_split(each)]
    like: Any = next((each for each in split if type(each) is ShardedTensor and each.shape == shape), None)
    if target is not None and _is_plain(target) and target.shape == shape and like is not None and len(split) == 1:
        return _piece_by_piece(op, args, kwargs, like)
    like = like if target is None else target
    if type(like) is not ShardedTensor or like.shape != shape or not (like.ndim and like.is_contiguous()):
        return _on_wholes(op, args, kwargs)
    spec = ShardSpec.of(like)
    if plain and (target is None or None in spec.dims) and not _are_same(like, plain):
        return _on_wholes(op, args, kwargs)
    entries = spec.own_entries(shape)
    result = _call(op, args, kwargs, lambda x: local_shard(x) if dtensor.same_sharding(like, x) else _cut(x, entries))
    return _results_like(like, result) if target is None else returned(op, args, kwargs)


def _piece_by_piece(op: OpOverload, args: Sequence[Any], kwargs: Options, split: ShardedTensor) -> Any:
    """A pointwise write to a plain tensor, for which the one split operand is never whole."""
    with Ranks.of(split.device_mesh).detector.in_step():
        for entries, piece in _gatherer(split).pieces(split):
            _call(op, args, kwargs, lambda x: piece.to(split.device) if x is split else _cut(x, entries))  # noqa: B023
    return returned(op, args, kwargs)


def _foreach(op: OpOverload, args: Sequence[Any], kwargs: Options) -> Any:
    lists = [each for each in args if isinstance(each, list) and each]
    others = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    rows, is_in_place = list(zip(*lists, strict=True)), bool(written_arguments(op))
    likes = [_common_layout([*find(Tensor, row), *others], row[0] if is_in_place else None) for row in rows]
    if all(like is not None for like in likes):
        results = _call(op, args, kwargs, local_shard)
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
    if isinstance(args[0], ShardedView) and _is_rearranged(args[0]) and len(args) <= 2:
        args = args[0].viewed, *args[1:]
    tensors, order = list(find(Tensor, args[:1])), args[1] if len(args) > 1 else 2
    sharded = [each for each in tensors if _is_split(each)]
    is_flag = op in (aten.any.default, aten.all.default)
    if len(args) > 2 or order <= 0 or not sharded or not (is_flag or sharded[0].is_floating_point()):
        return (_along_dims if op in ALONG_DIMS else _on_wholes)(op, args, kwargs)
    if not all(type(each) is ShardedTensor and each.device_mesh == sharded[0].device_mesh for each in tensors):
        if isinstance(args[0], list):
            return [torch.linalg.vector_norm(each, order, **kwargs) for each in tensors]
        return _on_wholes(op, args, kwargs)
    norm = Reduction(0, lambda rows, dim: torch.linalg.vector_norm(rows, order, dim))
    neutral, combine = norm if op in NORMS else REDUCTIONS[op]
    shards = [_counted_once(each, neutral) for each in tensors]
    if op in (aten.sum.default, aten.mean.default):  # in half precision, a shard's sum may overflow
        dtypes = [kwargs.get("dtype") or tensors[0].dtype]
        total = shards[0].sum(dtype=torch.promote_types(dtypes[0], torch.float32))
        parts = [total / tensors[0].numel() if op is aten.mean.default else total]
    else:
        parts = list(find(Tensor, [op(shards if isinstance(args[0], list) else shards[0], *args[1:], **kwargs)]))
        dtypes = [part.dtype for part in parts]
    table = agreement.of_all_ranks(sharded[0].device_mesh, f"{op} of {sharded[0].shape}", torch.stack(parts))
    results = [_replicated(total.to(dtype), sharded[0]) for total, dtype in zip(combine(table, 0), dtypes, strict=True)]
    for result, source in zip(results, tensors, strict=True):
        if source.requires_grad and torch.is_grad_enabled() and _is_split(source):
            vars(result)[_IS_TOTAL] = True
    return results if isinstance(args[0], list) else results[0]


def _along_dims(op: OpOverload, args: Sequence[Any], kwargs: Options) -> Any:
    """Each shard is reduced to one entry along the dims. Those form a small split tensor, which is reduced again."""
    source, given = args[0], named(op, args, kwargs)
    order, is_mean = given.get("ord", 2), op is aten.mean.dim
    if type(source) is not ShardedTensor or not _is_split(source) or order <= 0 or source.is_complex():
        return _on_wholes(op, args, kwargs)
    form = op(torch.empty(source.shape, dtype=source.dtype, device="meta"), *args[1:], **kwargs)
    dims = [dim % source.ndim for dim in given.get("dim") or range(source.ndim)]
    spec, local, reduce = ShardSpec.of(source), local_shard(source), ALONG_DIMS[op]
    pieces = [
        math.prod(n for n, at in zip(spec.mesh.shape, spec.dims, strict=True) if at == dim)
        for dim in range(source.ndim)
    ]
    shape = [pieces[dim] if dim in dims else size for dim, size in enumerate(source.shape)]
    if reduce in (torch.amax, torch.amin):
        last = spec.entries(source.shape, [size - 1 for size in spec.mesh.shape])
        if any(last[dim].start >= last[dim].stop for dim in dims):  # an empty shard has no extreme
            return _on_wholes(op, args, kwargs)
    else:  # in half precision, a shard's sum may overflow
        dtype = torch.promote_types(form.dtype, torch.float32) if form.is_floating_point() else form.dtype
        reduce = functools.partial(reduce, dtype=dtype, **({"ord": order} if op in NORMS else {}))
    if not local.numel():
        local = local.new_zeros([1 if dim in dims else size for dim, size in enumerate(local.shape)])
    total = reduce(whole(wrap(reduce(local, dim=dims, keepdim=True).contiguous(), spec, shape)), dim=dims)
    total = total / math.prod(source.shape[dim] for dim in dims) if is_mean else total
    if given.get("keepdim"):
        total = total.view([1 if dim in dims else size for dim, size in enumerate(source.shape)])
    return _replicated(total.to(form.dtype), source)


def _draw(op: OpOverload, args: Sequence[Any], kwargs: Options) -> Any:
    """Shards differ and replicas agree, however the ranks were seeded. A weight is initialised as a plain one is."""
    like, given = args[0], kwargs.get("generator")
    is_init = bool(written_arguments(op)) and _is_weight(like)
    is_simple = len(_operands(args, kwargs)) == 1 and (kwargs.get("device") or like.device) == like.device
    if type(like) is not ShardedTensor or not _is_split(like) or not is_simple or is_init:
        return _on_wholes(op, args, kwargs)
    seed = torch.randint(1 << 62, (), generator=given, device=given.device if given else "cpu")
    first = [each.start for each in ShardSpec.of(like).own_entries(like.shape)]
    generator = given or default_generator(like.device)
    state = generator.get_state()
    try:
        generator.manual_seed(hash((int(agreement.from_rank_0(like.device_mesh, seed)), *first)))
        result = _call(op, args, kwargs, local_shard)
    finally:
        generator.set_state(state)
    return like if written_arguments(op) else _results_like(like, result)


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
    """As `new_zeros`. A result of the source's shape is sharded like it, as optimizers need. Others are plain."""
    source, shape, *rest = args
    like = source.viewed if isinstance(source, ShardedView) else source
    local = local_shard(like).new_empty(0, dtype=source.dtype)
    if tuple(shape) != like.shape:
        return op(local, shape, *rest, **kwargs)
    if not _is_split(like):
        return _replicated(op(local, shape, *rest, **kwargs), like)
    op, rest = (aten.new_empty.default, []) if op is aten.new_empty_strided.default else (op, rest)
    return _results_like(like, op(local, local_shard(like).shape, *rest, **kwargs))


def _unscaling(op: OpOverload, args: Sequence[Any], kwargs: Options) -> None:
    gradients, found_inf, _ = args
    _call(op, args, kwargs, local_shard)
    if sharded := list(filter(_is_split, gradients)):
        found_inf.copy_(agreement.of_all_ranks(sharded[0].device_mesh, str(op), found_inf).amax(0))


def _call(op: OpOverload, args: Sequence[Any], kwargs: Options, convert: Callable[[Tensor], Tensor]) -> Any:
    args, kwargs = substitute(Tensor, convert, (args, kwargs))
    return op(*args, **kwargs)


def _on_wholes(op: OpOverload, args: Sequence[Any], kwargs: Options, is_own: bool = False) -> Any:
    """With `is_own`, each rank keeps the values that it computes, and new tensors are plain."""
    operands = _operands(args, kwargs)
    ours: list[Any] = [each for each in operands if isinstance(each, _LikePlain)]
    plain = [each for each in operands if _is_plain(each) and each.ndim]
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

    targets = [each for each in map(_owner, written_tensors(op, args, kwargs)) if isinstance(each, DTensor)]
    replicated = [each for each in targets if None in ShardSpec.of(each).dims]
    differ = bool(plain and replicated) and not is_own and not _are_same(replicated[0], plain)
    if differ and not all(map(_is_weight, replicated)):
        raise _differing_write(replicated[0])
    result = _call(op, args, kwargs, taken)
    mesh, is_drawn = _owner(ours[0]).device_mesh, _torch.is_random(op) and not is_own
    for target in targets:
        values = agreement.from_rank_0(mesh, wholes[id(target)]) if differ or is_drawn else wholes[id(target)]
        local_shard(target).copy_(ShardSpec.of(target).own_view(values))
    if written_arguments(op) and all(each.alias_info for each in _torch.schema(op).returns):
        return returned(op, args, kwargs)
    if is_own:
        return result
    is_differentiated = dtensor.is_computing_gradients() or (
        torch.is_grad_enabled() and any(each.requires_grad for each in operands)
    )
    split = [] if is_differentiated else [_owner(each) for each in ours if _is_split(each)]
    specs = {each.shape: ShardSpec.of(each) for each in reversed(split)}
    fits = any(each.shape in specs for each in find(Tensor, [result]))
    if plain and not (split and _are_same(split[0], plain) and fits):
        return result

    def distributed(tensor: Tensor) -> Tensor:
        tensor = agreement.from_rank_0(mesh, tensor) if is_drawn else tensor
        return shard(tensor, specs[tensor.shape]) if tensor.shape in specs else _replicated(tensor, _owner(ours[0]))

    return _torch.pytree.tree_map_only(Tensor, distributed, result)


_BY_KIND = {
    Kind.POINTWISE: _pointwise,
    Kind.FOREACH: _foreach,
    Kind.REDUCTION: _reduction,
    Kind.ALONG_DIMS: _along_dims,
    Kind.DRAW: _draw,
    Kind.VIEW: _view,
    Kind.FACTORY: _factory,
    Kind.UNSCALING: _unscaling,
    Kind.OTHER: _on_wholes,
}


def _common_layout(operands: list[Tensor], written: Tensor | None) -> Any:
    """The operand whose sharding all others share, apart from replicated scalars, if there is one."""
    like = written if written is not None else max(operands, key=lambda each: (each.ndim, isinstance(each, DTensor)))
    # A replicated view has strides of its own, which the result need not share.
    if type(like) is not ShardedTensor or not like.is_contiguous():
        return None
    others = (each for each in operands if not dtensor.same_sharding(like, each))
    return like if all(each.ndim == 0 and not _is_split(each) for each in others) else None


def _cut(operand: Tensor, entries: list[slice]) -> Tensor:
    """The part of a broadcast operand that those entries of a pointwise op's result read."""
    pairs = zip(operand.shape, entries[len(entries) - operand.ndim :], strict=True)
    return whole(operand)[tuple(slice(min(each.stop - each.start, 1)) if size == 1 else each for size, each in pairs)]


def _sharded_like(like: ShardedTensor, value: Tensor, is_weight: bool = False) -> ShardedTensor:
    if dtensor.same_sharding(like, value) and local_shard(value).is_contiguous() and not value.storage_offset():
        return value if type(value) is ShardedTensor else dtensor.rewrapped(ShardedTensor, local_shard(value), value)
    spec = ShardSpec.of(like)
    if _is_plain(value) and None in spec.dims and not _are_same(like, [value]):
        if not is_weight:
            raise _differing_write(like)
        value = agreement.from_rank_0(spec.mesh, value.detach())
    return shard(value, spec)


def _are_same(like: Any, unsplit: Sequence[Tensor], numbers: Sequence[complex] = ()) -> bool:
    return agreement.are_same(_owner(like).device_mesh, map(local_shard, unsplit), numbers)


def _differing_write(target: Tensor) -> RankMismatchError:
    error = RankMismatchError(
        f"the ranks write different values to a tensor of shape {tuple(target.shape)} that they share, as they do all "
        "that is made from a weight. Keep a rank's own values in a plain tensor, such as one from torch.zeros"
    )
    setattr(error, KNOWN_TO_ALL, True)
    return error


def _counted_once(tensor: Any, neutral: float) -> Tensor:
    """The shard, or for an empty one and for all replicas but the first, something that changes no result."""
    local = local_shard(tensor)
    return local if local.numel() and ShardSpec.of(tensor).is_first_replica() else local.new_full((1,), neutral)


def _replicated(tensor: Tensor, like: Any) -> ShardedTensor:
    mesh = like.device_mesh
    return dtensor.wrapped(ShardedTensor, tensor, mesh, [Replicate()] * mesh.ndim, tensor.shape, tensor.stride())


def _results_like(like: Any, result: Any) -> Any:
    if isinstance(result, Tensor):
        return dtensor.rewrapped(ShardedTensor, result.contiguous(), like)
    return tuple(_results_like(like, each) for each in result)


def _operands(args: Sequence[Any], kwargs: Options) -> list[Any]:
    return list(find(Tensor, (*args, *kwargs.values())))


def _numbers(args: Sequence[Any], kwargs: Options) -> list[complex]:
    return [each for each in find((int, float, complex), (args, kwargs)) if type(each) in (int, float, complex)]


def _is_plain(tensor: Tensor) -> bool:
    return not isinstance(tensor, _LikePlain | DTensor)


def _is_rearranged(view: ShardedView) -> bool:
    """Whether it has each entry once, as after `flatten` or `t`."""
    order = sorted(range(view.ndim), key=view.stride, reverse=True)
    form = torch.empty_strided(view.shape, view.stride(), device="meta").permute(order)
    return view.dtype == view.viewed.dtype and view.numel() == view.viewed.numel() and form.is_contiguous()


def _is_weight(tensor: Tensor) -> bool:
    return memory_of(local_shard(_owner(tensor))) in _WEIGHTS


def _is_split(tensor: Tensor) -> bool:
    return isinstance(tensor, ShardedView) or (isinstance(tensor, DTensor) and not dtensor.is_replicated(tensor))


def _owner(tensor: Any) -> Any:
    return tensor.viewed if isinstance(tensor, ShardedView) else tensor
