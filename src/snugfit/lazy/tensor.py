"""The tensor that the program holds while its value does not exist, and how it turns into a plain one."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeGuard

import torch
from torch import Tensor, UntypedStorage, nn

from snugfit._torch import move_hooks
from snugfit._torch.arguments import find
from snugfit._torch.lazy import (
    PARAMETER_FLAG,
    hollow,
    no_torch_function,
    plain_torch,
    set_sign_bits,
    swap_contents,
    view_base,
)
from snugfit.errors import SnugfitError
from snugfit.lazy import devices
from snugfit.lazy.history import Layout, Ref, Version
from snugfit.lazy.replay import Replay, peek

set_data: Callable[[Tensor, Tensor], None] = Tensor.data.__set__  # type: ignore[attr-defined]


class Cell:
    """A storage that does not exist yet: its present contents, and the tensors that share it."""

    __slots__ = ("_users", "record", "version")

    def __init__(self, version: Version, record: Callable[..., Any]) -> None:
        self.version, self.record = version, record  # `Recorder.record`, for the ops that follow
        self._users: list[weakref.ref[LazyTensor]] = []

    def tensor(self, layout: Layout, base: Tensor | None = None) -> "LazyTensor":
        if base is not None and base.is_inference() != torch.is_inference_mode_enabled():
            with torch.inference_mode(base.is_inference()):  # a view is an inference tensor exactly when its base is
                return self.tensor(layout)
        device = devices.told_to_torch(self.version.device)
        tensor = hollow(LazyTensor, layout.shape, layout.stride, layout.offset, layout.dtype, device)
        set_sign_bits(tensor, layout.conj, layout.neg)
        self.adopt(tensor)
        return tensor

    def adopt(self, tensor: "LazyTensor") -> None:
        tensor._cell = self
        self._users.append(weakref.ref(tensor))

    def settle(self, storage: UntypedStorage, lender: Tensor | None = None) -> None:
        """Make every tensor that shares the cell a plain one over `storage`. For `lender`, see `lend_memory`."""
        alive = {id(user): user for ref in self._users if is_lazy(user := ref()) and user._cell is self}
        self._users = []
        # Bases go first, so that their views can be taken again. Afterwards a view no longer knows its base.
        for user, base in [(user, view_base(user)) for user in sorted(alive.values(), key=lambda t: not t.is_leaf)]:
            with plain_torch(), torch.inference_mode(user.is_inference()), torch.enable_grad():
                layout = Layout.of(user)
                if user.is_leaf:
                    value = layout.over(storage)
                elif base is not None and id(base) in alive and base.dtype == layout.dtype:
                    value = base.as_strided(layout.shape, layout.stride, layout.offset)
                else:
                    value = _Severed.apply(torch.empty(0, requires_grad=True), lambda: layout.over(storage))  # noqa: B023
                former = settle(user, value)
                if user is lender:  # torch is about to copy the pointer from what the object wrapped when it was called
                    set_data(former, user)
                    weakref.finalize(user, id, former)  # which keeps that alive


class _Severed(torch.autograd.Function):
    """Stands for the autograd history of a value that was computed from lazy parameters."""

    @staticmethod
    def forward(_context: Any, _anchor: Tensor, value: Callable[[], Tensor]) -> Tensor:
        return value()

    @staticmethod
    def backward(_context: Any, *_gradients: Tensor) -> None:
        raise SnugfitError(
            "this tensor was computed from parameters while they were lazy, so no gradient can reach them through it. "
            "Compute it in forward, or after materialising"
        )


def _on_value(name: str) -> Callable[..., Any]:
    """A method that reads the value. Torch calls some of these with dispatch off, as in `torch.tensor([lazy])`."""

    def method(self: "LazyTensor", *args: Any) -> Any:
        with plain_torch():
            return getattr(Layout.of(self).over(peek([self._cell.version])[0]), name)(*args)

    return method


def _on_memory(name: str) -> Callable[..., Any]:
    """A method that hands out memory, through which the tensor could be changed unseen. So it is built first."""

    def method(self: "LazyTensor", *args: Any, **kwargs: Any) -> Any:
        return getattr(self.materialize(), name)(*args, **kwargs)

    return method


class LazyTensor(Tensor):
    _cell: Cell
    _plain_class: type[Tensor] | None = None

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Outside the context, and on other threads, a lazy tensor goes on recording."""
        return next(find(LazyTensor, (args, kwargs)))._cell.record(op, args, kwargs or {}, inside=False)

    def materialize(self) -> Tensor:
        """Turn this object, and those that share its storage, into plain tensors."""
        self._cell.settle(next(Replay().storages([self._cell.version])))
        return self

    item = _on_value("item")
    tolist = _on_value("tolist")
    __bool__ = _on_value("__bool__")
    __int__ = _on_value("__int__")
    __index__ = _on_value("__index__")
    __float__ = _on_value("__float__")
    __complex__ = _on_value("__complex__")

    numpy = _on_memory("numpy")
    untyped_storage = _on_memory("untyped_storage")
    apply_ = _on_memory("apply_")
    map_ = _on_memory("map_")
    __dlpack__ = _on_memory("__dlpack__")
    __reduce_ex__ = _on_memory("__reduce_ex__")

    def data_ptr(self) -> int:
        # `nn.LSTM` asks when it is moved to a GPU, and takes equal addresses as a reason to leave its weights alone.
        return 0 if devices.is_absent(self.device) else self.materialize().data_ptr()

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._cell.version.device

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return self.device.type == "cuda"

    @property
    def is_cpu(self) -> bool:  # type: ignore[override]
        return self.device.type == "cpu"

    def get_device(self) -> int:
        return -1 if self.is_cpu else self.device.index

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return devices.call_with_stand_ins(Tensor.to, (self, *args), kwargs)

    def cuda(self, *args: Any, **kwargs: Any) -> Any:
        return devices.call_with_stand_ins(Tensor.cuda, (self, *args), kwargs)

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        if is_lazy(value):
            set_data(self, value)
            value._cell.adopt(self)
        elif isinstance(value, Tensor) and type(value.data) is Tensor:
            settle(self, value.data)
        else:
            raise TypeError(f"a lazy tensor's data must be a lazy or plain tensor, not {type(value).__name__}")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """As in eager, a parameter is cloned, and other tensors keep their attributes and their shared storage."""
        if isinstance(self, nn.Parameter):
            return as_parameter(_plain_class(self), self.data.clone(), self.requires_grad)
        if not self.is_leaf:
            raise RuntimeError("only tensors that are leaves of the autograd graph can be deep-copied")
        cell, _ = memo.setdefault(id(self._cell), (Cell(self._cell.version, self._cell.record), self._cell))
        twin: Tensor = cell.tensor(Layout.of(self)).requires_grad_(self.requires_grad)
        memo[id(self)] = twin
        twin.grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy(attributes(self), memo))
        return twin

    def __repr__(self) -> str:  # type: ignore[override]
        kind = _plain_class(self).__name__
        return f"<lazy {kind} of shape {tuple(self.shape)}, {self.dtype}, on {self.device}>"

    def __format__(self, spec: str) -> str:
        return format(repr(self) if self.ndim else self.item(), spec)


def is_lazy(tensor: object) -> TypeGuard[LazyTensor]:
    return isinstance(tensor, LazyTensor)


def checked_lazy(tensors: Iterable[Tensor]) -> list[LazyTensor]:
    """Each of the tensors once."""
    lazies: dict[int, LazyTensor] = {}
    for tensor in tensors:
        if not is_lazy(tensor):
            raise TypeError(f"expected lazy tensors, and got a plain {type(tensor).__name__}")
        lazies[id(tensor)] = tensor
    return list(lazies.values())


def ref_of(tensor: LazyTensor) -> Ref:
    return Ref(tensor._cell.version, Layout.of(tensor))


def attributes(tensor: Tensor) -> dict[str, Any]:
    """What the program has set on a tensor."""
    return {name: value for name, value in vars(tensor).items() if name not in ("_cell", PARAMETER_FLAG)}


def forget_history(tensor: Tensor) -> None:
    """For an object that was lazy, and has been given other contents."""
    vars(tensor).pop("_cell", None)


def is_alone(tensor: Tensor) -> bool:
    """Whether a lazy tensor is of a plain class, and all that its storage holds."""
    assert is_lazy(tensor)
    layout = Layout.of(tensor)
    return type(tensor) is LazyTensor and not layout.offset and layout.covers(tensor._cell.version.nbytes)


def storage_of(tensor: Tensor) -> Cell:
    assert is_lazy(tensor)
    return tensor._cell


def as_parameter(cls: type[Tensor], data: Tensor, requires_grad: bool) -> Tensor:
    """`cls(data)` for a lazy tensor. Left to itself, `nn.Parameter` would forget a subclass."""
    parameter = data.detach().requires_grad_(requires_grad)
    setattr(parameter, PARAMETER_FLAG, True)
    if cls is not nn.Parameter:
        parameter.__class__ = _lazy_class(cls)
    return parameter


@functools.cache
def _lazy_class(cls: type[Tensor]) -> type[Tensor]:
    return type(cls.__name__, (LazyTensor, cls), {"_plain_class": cls})


def _plain_class(tensor: LazyTensor) -> type[Tensor]:
    return tensor._plain_class or (nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor)


def lend_memory(target: Tensor, source: Tensor) -> None:
    """As in `target.data = source`. A plain tensor needs memory to point at, so a lazy source is built."""
    if is_lazy(source) and not is_lazy(target):
        source._cell.settle(next(Replay().storages([source._cell.version])), lender=source)


def settle(tensor: Tensor, value: Tensor) -> Tensor:
    """Turn this one lazy object into a plain tensor or parameter over the memory of the plain tensor `value`.

    It keeps its identity, attributes, hooks and `requires_grad`, and its gradient if that still fits. Returns a
    lazy tensor around what the object used to wrap.
    """
    assert is_lazy(tensor)
    gradient = tensor.grad if tensor.is_leaf else None
    with plain_torch():
        other = value.detach().requires_grad_(tensor.requires_grad) if value.is_leaf else value
    cell, cls = tensor._cell, _plain_class(tensor)
    swap_contents(tensor, other)
    # An autograd graph may still hold what the object used to wrap, and that must stay a working lazy tensor.
    other.__class__, vars(other)["_cell"] = LazyTensor, cell
    tensor.__class__, tensor.__dict__ = cls, attributes(tensor)  # type: ignore[assignment]
    move_hooks(tensor, tensor)
    if gradient is not None and (gradient.shape, gradient.dtype) == (tensor.shape, tensor.dtype):
        tensor.grad = gradient
    return other
