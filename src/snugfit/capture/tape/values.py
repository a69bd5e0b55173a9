"""The calls that need the values in a tensor. Those that depend on no weight are worked out on the spot."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit._torch.tape import untraced
from snugfit.capture.tape.log import Unknowable
from snugfit.capture.tape.origins import user_line
from snugfit.capture.tape.stand_in import StandIn
from snugfit.capture.tape.tracer import Tracer
from snugfit.errors import CaptureError

Kwargs = Mapping[str, Any]

_OVERWRITING = ("normal_", "uniform_", "bernoulli_", "exponential_", "random_")  # the old values do not matter


def read(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
    """Make the call on real tensors."""
    refs = [tracer.look_up(tensor)[0] for tensor in _tensors((args, kwargs))]
    with untraced():
        try:
            values = iter(tracer.log.values(refs))
        except Unknowable:
            raise _refusal(function) from None
        real_args, real_kwargs = map_tensors((args, kwargs), lambda _: next(values))
        return function(*real_args, **real_kwargs)


def as_an_array(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
    array = read(tracer, function, args, kwargs)
    is_the_memory = is_up_to_date(tracer, args[0])
    return tracer.arrays.lent(array if is_the_memory else array.copy(), tracer.look_up(args[0])[0], is_the_memory)


def shown(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
    """Printing a tensor works even if it has no values yet, unless a format asks for a number."""
    tensor, *options = args
    if is_up_to_date(tracer, tensor):
        return directly(tracer, function, args, kwargs)
    if tracer.log.needs_weights(tracer.look_up(tensor)[0]) and not any(options):
        return f"tensor(<not computed yet>, size={tuple(tensor.shape)}, dtype={tensor.dtype})"
    return read(tracer, function, args, kwargs)


def is_up_to_date(tracer: Tracer, tensor: Tensor) -> bool:
    """Whether it is a real tensor, and no step so far is to change it."""
    source = tracer.reals.get(id(tensor))
    return type(tensor) is not StandIn and (source is None or source[0] not in tracer.log.written)


def directly(_tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
    with untraced():
        return function(*args, **kwargs)


def from_the_host(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
    """`torch.tensor` and its like. The data is an input of the plan, so other data costs no other plan."""
    if function is Tensor.new_tensor:
        like, *args = args
        function, kwargs = torch.tensor, {"dtype": like.dtype, "device": like.device, **kwargs}
    if isinstance(args[0] if args else kwargs.get("data"), Tensor):
        return tracer.call(function, args, kwargs)
    if args and isinstance(args[0], np.ndarray):
        args = [args[0].copy(), *args[1:]]  # Python may go on to change it before the plan has read it
    options = {name: value for name, value in kwargs.items() if name != "requires_grad"}
    made = tracer.call(Tensor.clone, [read(tracer, function, args, options)])
    return tracer.__torch_function__(Tensor.requires_grad_, (), [made]) if kwargs.get("requires_grad") else made


def computed(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
    """Make the call now, and give its results to the plan as constants."""
    name, options = _name(function), dict(kwargs)
    if (out := options.pop("out", None)) is not None:
        return _copied_into(tracer, out, computed(tracer, function, args, options))
    if name.endswith("_") and not name.endswith("__"):
        target, *rest = args or [options.pop("tensor")]  # as `nn.init` passes it
        old = _uninitialized(tracer, target) if name in _OVERWRITING else read(tracer, Tensor.clone, [target], {})
        return _copied_into(tracer, target, read(tracer, functools.partial(function, old), rest, options))
    if name.endswith("_like"):
        function, args = functools.partial(function, _uninitialized(tracer, args[0])), args[1:]
    is_differentiable = torch.is_grad_enabled() and any(each.requires_grad for each in _tensors((args, options)))

    def constant(result: Tensor) -> Any:
        if is_differentiable and result.is_floating_point():
            raise _refusal(function)
        return tracer.call(Tensor.clone, [result])

    return map_tensors(read(tracer, function, args, options), constant)


def with_numbers(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
    """For a tensor that is given in place of a number, as in `x[:n]` and `torch.arange(n)`."""
    replaced = []

    def number(tensor: Tensor) -> Any:
        is_first = bool(args) and tensor is args[0]
        if tensor.numel() != 1 or (is_first and function.__name__ not in ("arange", "linspace", "zeros", "ones")):
            return tensor
        if tensor.requires_grad or (tensor.ndim and function in (Tensor.__getitem__, Tensor.__setitem__)):
            return tensor
        replaced.append(tensor)
        return read(tracer, Tensor.item, [tensor], {})

    plain_args, plain_kwargs = map_tensors((args, kwargs), number)
    return tracer.call(function, plain_args, plain_kwargs) if replaced else computed(tracer, function, args, kwargs)


def with_counts(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
    """For a result whose size depends on values. Where it can, the op stays in the plan, and is told that size."""
    if not args or "out" in kwargs:
        return computed(tracer, function, args, kwargs)
    name, first = _name(function), args[0]
    if name in ("__getitem__", "index"):
        index = args[1] if isinstance(args[1], tuple) or name == "index" else [args[1]]
        if any(map(_is_mask, index)):
            parts = [_positions(tracer, each) if _is_mask(each) else [each] for each in index]
            return tracer.call(function, [first, tuple(itertools.chain.from_iterable(parts))])
    elif name == "masked_select" and len(args) == 2:
        tensor, mask = tracer.call(torch.broadcast_tensors, args)
        return tracer.call(Tensor.__getitem__, [tensor, _positions(tracer, mask)])
    elif name in ("nonzero", "argwhere", "where") and first.ndim:
        return _positions(tracer, first) if name == "where" or kwargs.get("as_tuple") else _nonzero(tracer, first)
    elif name == "repeat_interleave" and len(args) > 1 and first.is_floating_point():
        dim = args[2] if len(args) > 2 else kwargs.get("dim")
        count = first.numel() if dim is None else first.shape[dim]
        size = read(tracer, lambda repeats: int(repeats.expand(count).sum()), args[1:2], {})
        return tracer.call(function, args, {**kwargs, "output_size": size})
    return computed(tracer, function, args, kwargs)


def with_index_tensors(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
    """A list of positions is data too."""

    def converted(index: Any) -> Any:
        return directly(tracer, torch.tensor, [index], {"device": args[0].device}) if is_positions(index) else index

    index = tuple(map(converted, args[1])) if isinstance(args[1], tuple) else converted(args[1])
    return tracer.call(function, [args[0], index, *args[2:]], kwargs)


def is_positions(index: Any) -> bool:
    return type(index) is list and bool(index) and all(isinstance(each, int) for each in index)


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        items = [map_tensors(item, change) for item in value]
        is_named_tuple = hasattr(value, "_make")
        return type(value)(*items) if is_named_tuple else type(value)(items)
    if isinstance(value, slice):
        return slice(*map_tensors((value.start, value.stop, value.step), change))
    return {key: map_tensors(item, change) for key, item in value.items()} if isinstance(value, dict) else value


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(value, found.append)
    return found


def _name(function: Any) -> str:
    """Without an ATen op's overload."""
    return str(function.__name__).partition(".")[0]


def _uninitialized(tracer: Tracer, like: Tensor) -> Tensor:
    metadata = tracer.look_up(like)[1]
    with untraced():
        return metadata.empty()


def _copied_into(tracer: Tracer, target: Tensor, value: Tensor) -> Any:
    if target.shape != value.shape:
        raise CaptureError(f"{user_line()}: a compiled step cannot resize this call's `out`. Use its result instead")
    is_leaf = target.is_a_leaf if type(target) is StandIn else target.is_leaf
    with torch.set_grad_enabled(torch.is_grad_enabled() and not is_leaf):  # `nn.init` may fill a weight
        return tracer.call(Tensor.copy_, [target, value])


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8) and index.ndim > 0


def _nonzero(tracer: Tracer, tensor: Tensor) -> Any:
    count = read(tracer, _count_nonzero, [tensor], {})
    return tracer.call(torch.nonzero_static, [tensor], {"size": count})


def _count_nonzero(tensor: Tensor) -> int:
    return int(tensor.count_nonzero())


def _positions(tracer: Tracer, mask: Tensor) -> Any:
    return tracer.call(Tensor.unbind, [_nonzero(tracer, mask), 1])


def _refusal(function: Any) -> CaptureError:
    name = getattr(function, "__name__", "").strip("_")
    return CaptureError(
        f"{user_line()}: this line needs the values in a tensor{f' ({name})' * name.isidentifier()} that depends on "
        "weights or gradients, and those are computed only after the model's Python has run. Use torch.where or a "
        "mask, or return the tensor and read it afterwards"
    )
