"""The class of offloaded weights and optimizer state. It means what the plain tensor would, on the same device.

A view shares the home. Any other op loads its operands, runs, and stores those that it has changed. Code that asks for
the memory itself, as `torch.save` and safetensors do, is given the home's, on the CPU.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from snugfit._torch import OpOverload, finish_collective, is_collective, move_hooks, pytree, schema
from snugfit._torch.arguments import Options, find, substitute, written_arguments, written_tensors
from snugfit._torch.lazy import (
    PARAMETER_FLAG,
    before_borrowing,
    expansion,
    no_torch_function,
    plain_torch,
    swap_contents,
)
from snugfit._torch.optim import allow_foreach
from snugfit.errors import PlanError
from snugfit.lazy.history import Layout
from snugfit.spaces.home import AtHome, Home, empty_like, is_offloaded, loaded, mapped, over, store
from snugfit.spaces.pieces import IN_PIECES

aten = torch.ops.aten

_OWN_ATTRIBUTES = ("_home", "_mapped", PARAMETER_FLAG)


def _on_value(name: str) -> Callable[..., Any]:
    """Torch calls some of these with dispatch off, as in `torch.tensor([weight])`."""

    def method(self: Tensor, *args: Any) -> Any:
        with plain_torch():
            return getattr(loaded(self), name)(*args)

    return method


class OffloadedTensor(AtHome):
    __torch_function__ = no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(kind is not cls for kind in types):  # such as a sharded tensor, which comes back with its shard
            return NotImplemented
        if torch.is_inference_mode_enabled() and (expand := expansion(op)):
            return expand(*args, **(kwargs or {}))
        with plain_torch():
            return _dispatch(op, args, kwargs or {})

    tolist = _on_value("tolist")
    __bool__ = _on_value("__bool__")
    __int__ = _on_value("__int__")
    __index__ = _on_value("__index__")
    __float__ = _on_value("__float__")
    __format__ = _on_value("__format__")

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        """Aliases keep the old values, as in eager. Values of another kind, as from `model.half()`, stay plain."""
        is_alike = (value.shape, value.dtype, value.device) == (self.shape, self.dtype, self.device)
        with plain_torch():
            if self._home.lent is not None:
                self._home.lent = loaded(value).detach()
            elif is_offloaded(value) and is_alike and Layout.of(value) == Layout.of(self):
                self._home = value._home
            elif is_alike and Layout.of(self).covers(self._home.extent.nbytes):
                self._home = empty_like(self).copy_(value)._home  # type: ignore[attr-defined]
            else:
                become_plain(self, loaded(value))

    def untyped_storage(self) -> torch.UntypedStorage:
        """It lives as long as the tensor, since callers go by its `id`."""
        self._mapped = mapped(self).untyped_storage()
        return self._mapped

    def data_ptr(self) -> int:
        return mapped(self).data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, since a write to it would go unseen."""
        array = loaded(self).requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def __dlpack__(self, *_args: Any, **_kwargs: Any) -> Any:
        raise BufferError("an offloaded tensor has no memory on its device. Export a clone() of it")

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a plain tensor on the CPU."""
        return _dressed_as(self, mapped(self), lambda attributes: attributes).__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        return _dressed_as(self, self.detach(), dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """The copy is offloaded too, since that of a whole model would not fit."""
        with plain_torch():
            twin = empty_like(self).copy_(self) if Layout.of(self).covers(self.nbytes) else self.clone()
        return _dressed_as(self, twin, functools.partial(copy.deepcopy, memo=memo))

    def __repr__(self) -> str:  # type: ignore[override]
        kind, space = _plain_class(self).__name__, self._home.extent.space.value
        return f"<{kind} of shape {tuple(self.shape)}, {self.dtype}, for {self.device}, offloaded to the {space}>"


def become_offloaded(tensor: Tensor, home: Home) -> None:
    """This very object, which is plain or lazy and fills its storage. The home has its values."""
    before_borrowing(_lend_memory)
    allow_foreach(OffloadedTensor)  # so that an optimizer takes the path that it was sized on
    is_parameter, layout = isinstance(tensor, nn.Parameter), Layout.of(tensor)
    with torch.inference_mode(False):
        _take_over(tensor, over(home, layout, tensor.device, OffloadedTensor), OffloadedTensor)
    vars(tensor).update(_home=home, **{PARAMETER_FLAG: True} if is_parameter else {})


def become_plain(tensor: AtHome, values: Tensor) -> None:
    _take_over(tensor, values.detach(), _plain_class(tensor))
    tensor.__dict__ = _attributes(tensor)


def _take_over(tensor: Tensor, other: Tensor, kind: type[Tensor]) -> None:
    """It keeps its identity, its attributes, its hooks and `requires_grad`, and its gradient if that still fits."""
    gradient, former = tensor.grad, type(tensor)
    swap_contents(tensor, other.requires_grad_(tensor.requires_grad))
    # An autograd graph may still hold what the object used to wrap, which must go on working.
    other.__class__, other.__dict__ = former, dict(vars(tensor))
    tensor.__class__ = kind
    move_hooks(tensor, tensor)
    if gradient is not None and (gradient.shape, gradient.dtype) == (tensor.shape, tensor.dtype):
        tensor.grad = gradient


def _plain_class(tensor: Tensor) -> type[Tensor]:
    return nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor


def _attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES}


def _dressed_as(tensor: Tensor, values: Tensor, copied: Callable[[dict[str, Any]], dict[str, Any]]) -> Tensor:
    is_parameter = isinstance(tensor, nn.Parameter)
    dressed = (
        nn.Parameter(values, tensor.requires_grad) if is_parameter else values.requires_grad_(tensor.requires_grad)
    )
    vars(dressed).update(copied(_attributes(tensor)))
    return dressed


def _lend_memory(target: Tensor, source: Tensor) -> None:
    """As in `target.data = source`, after which a plain tensor would point at memory that does not exist."""
    if is_offloaded(source) and not is_offloaded(target):
        raise PlanError("a plain tensor cannot share the memory of an offloaded one. Give it a clone(), or use copy_()")


def _dispatch(op: OpOverload, args: Sequence[Any], kwargs: Options) -> Any:
    name = op.overloadpacket.__name__
    if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
        raise PlanError(f"{op} would change the shape or the memory of an offloaded tensor. Assign to its .data")
    if is_collective(op) and name.startswith("recv"):  # waiting for it here could keep a send from starting
        raise PlanError("an offloaded tensor cannot be received into. Receive into a clone(), and use copy_()")
    if all(each._home.lent is not None for each in find(AtHome, (args, kwargs))):
        return _on_loaded(op, args, kwargs)
    if op.is_view or op is aten._unsafe_view.default:
        return _view(op, args, kwargs)
    if is_offloaded(args[0]) and (name.endswith("_like") or name.startswith("new_")):  # which read no values
        return op(_on_meta(args[0]), *args[1:], **kwargs | {"device": kwargs.get("device") or args[0].device})
    if op in IN_PIECES and (result := IN_PIECES[op](*args, **kwargs)) is not None:
        return result
    if name.startswith(("_foreach_", "_fused_")) and not schema(op).returns and len(args[0]) > 1:
        return _one_at_a_time(op, args, kwargs)
    return _on_loaded(op, args, kwargs)


def _view(op: OpOverload, args: Sequence[Any], kwargs: Options) -> Any:
    source = args[0]
    with torch.inference_mode(source.is_inference()):  # a view is an inference tensor exactly when its base is
        if op is aten.detach.default:  # which every call applies to every weight
            return over(source._home, Layout.of(source), source.device, OffloadedTensor)
        forms = op(*substitute(AtHome, _on_meta, args), **kwargs)
        return pytree.tree_map_only(
            Tensor, lambda form: over(source._home, Layout.of(form), source.device, OffloadedTensor), forms
        )


def _on_meta(tensor: AtHome) -> Tensor:
    return Layout.of(tensor).over(torch.UntypedStorage(tensor._home.extent.nbytes, device="meta"))


def _one_at_a_time(op: OpOverload, args: Sequence[Any], kwargs: Options) -> None:
    """An optimizer's kernel for many weights, which would not fit on the device together."""
    count = len(args[0])
    for at in range(count):
        own = [each[at : at + 1] if isinstance(each, list) and len(each) == count else each for each in args]
        _on_loaded(op, own, kwargs)


def _on_loaded(op: OpOverload, args: Sequence[Any], kwargs: Options) -> Any:
    offloaded = {id(each): each for each in find(AtHome, (args, kwargs))}
    values = {key: loaded(each) for key, each in offloaded.items()}
    plain_args, plain_kwargs = substitute(AtHome, lambda each: values[id(each)], (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    written: Iterable[Tensor] = written_tensors(op, args, kwargs)
    if is_collective(op) and op.overloadpacket.__name__ != "send":  # their schemas do not say what they write
        finish_collective(result)
        written = offloaded.values()
    for target in filter(is_offloaded, written):
        if values[id(target)].shape != target.shape:
            raise PlanError(f"{op} would change the shape of an offloaded tensor. Assign to its .data")
        store(target, values[id(target)]).wait()
    if not written_arguments(op):
        return result
    originals = {id(value): offloaded[key] for key, value in values.items()}
    return pytree.tree_map_only(Tensor, lambda each: originals.get(id(each), each), result)
