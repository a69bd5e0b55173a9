"""The private torch APIs behind a subclass of DTensor, each with the reason. Checked on torch 2.11 to 2.14."""

import contextlib
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from snugfit._torch import TorchDispatchMode

T = TypeVar("T", bound=Tensor)

_VIEW_ATTRIBUTES = ("data", "T", "mT", "H", "mH", "real", "imag")


def wrapped(cls: type[T], local: Tensor, mesh: Any, placements: Any, shape: Any, stride: Any) -> T:
    """`from_local` always makes a plain DTensor."""
    spec = DTensorSpec(mesh, tuple(placements), TensorMeta(torch.Size(shape), tuple(stride), local.dtype))
    return cls(local, spec, requires_grad=False)  # type: ignore[call-overload, no-any-return]


def rewrapped(cls: type[T], local: Tensor, like: Any) -> T:
    """A DTensor around `local` that is sharded as `like` is. Sharing the spec makes `same_sharding` fast."""
    spec = like._spec
    if local.dtype is not spec.tensor_meta.dtype:
        spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=local.dtype))
    return cls(local, spec, requires_grad=False)  # type: ignore[call-overload, no-any-return]


def summed(cls: type[T], tensor: DTensor) -> T:
    """A result of DTensor's own ops as a `cls`, all-reduced if it is partial."""
    tensor = tensor.redistribute(placements=[Replicate() if each.is_partial() else each for each in tensor.placements])
    return rewrapped(cls, tensor._local_tensor, tensor)


def same_sharding(one: Any, other: Any) -> bool:
    """Whether both are DTensors of one shape, of which each rank holds the same entries."""
    ours, theirs = getattr(one, "_spec", None), getattr(other, "_spec", None)
    if ours is None or theirs is None or ours is theirs:
        return ours is not None and theirs is not None
    return bool(ours.placements == theirs.placements and ours.shape == theirs.shape and ours.mesh == theirs.mesh)


def is_replicated(tensor: DTensor) -> bool:
    return tensor._spec.is_replicated()


def torch_function() -> Any:
    """The `__torch_function__` with which a subclass of DTensor gets all ops in its own `__torch_dispatch__`.

    Torch 2.11 gives them to DTensor's instead, unless a mode takes them first.
    """
    return classmethod(_under_a_mode) if torch.__version__ < "2.12" else torch._C._disabled_torch_function_impl


def _under_a_mode(cls: Any, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
    is_metadata = function.__name__ == "__get__" and function.__self__.__name__ not in _VIEW_ATTRIBUTES
    has_mode = is_metadata or torch._C._len_torch_dispatch_stack()
    with torch._C.DisableTorchFunctionSubclass(), contextlib.nullcontext() if has_mode else _Dispatching(cls):
        result = function(*args, **(kwargs or {}))
    is_dtensors_own = has_mode and not is_metadata and type(result) is DTensor and issubclass(cls, DTensor)
    return summed(cls, result) if is_dtensors_own else result


class _Dispatching(TorchDispatchMode):
    def __init__(self, cls: Any) -> None:
        super().__init__()
        self._dispatch = cls.__torch_dispatch__

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not any(getattr(each.__torch_dispatch__, "__func__", None) is self._dispatch.__func__ for each in types):
            return op(*args, **(kwargs or {}))
        if is_composite(op):
            with self:
                return op.decompose(*args, **(kwargs or {}))
        with torch._C._EnableTorchFunction():
            return self._dispatch(op, types, args, kwargs)


def put_memory_behind(wrapper: Tensor, values: Tensor) -> None:
    """Give a wrapper the storage of a plain tensor that has its strides."""
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        wrapper.set_(values.untyped_storage(), values.storage_offset(), values.shape, values.stride())


def is_computing_gradients() -> bool:
    """Whether backward is in an op's derivative. A weight's hooks, which may run an optimizer, are not."""
    node = torch._C._current_autograd_node()
    return node is not None and not isinstance(node, torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def is_in_autograd_function() -> bool:
    """Whether this is the `forward` of one, which unlike `no_grad` also turns forward-mode gradients off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_composite(op: Any) -> bool:
    """Such an op reaches `__torch_dispatch__` only in inference mode."""
    return op._can_decompose()  # type: ignore[no-any-return]
