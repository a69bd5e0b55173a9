"""The model is captured on plain tensors, so a subclass that computes in its own way would silently stop doing so."""

import functools

from torch import Tensor, nn

from snugfit import _torch
from snugfit.errors import CaptureError
from snugfit.lazy.tensor import LazyTensor
from snugfit.spaces.tensor import OffloadedTensor

# Overriding these changes how a tensor is made, moved, copied or shown, and not what a step computes with it.
_HARMLESS = {
    *("__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__slots__", "__firstlineno__"),
    *("__static_attributes__", "__new__", "__init__", "__init_subclass__", "__repr__", "__str__", "__format__"),
    *("__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__hash__", "cuda", "cpu"),
    *("to", "__setattr__", "__delattr__"),
}


def refuse_subclass(name: str, tensor: Tensor) -> None:
    if overridden := _overridden(type(tensor), _torch.local_shard(tensor) is not tensor):
        raise CaptureError(
            f"{name} is a {type(tensor).__name__}, whose own {overridden} a compiled step would not run. Tensor "
            "subclasses that change what ops compute, such as quantized weights, are not supported: use plain weights, "
            "with the logic in a module's forward or in torch.nn.utils.parametrize"
        )
    if _torch.local_shard(tensor) is not tensor:
        refuse_subclass(name, _torch.local_shard(tensor))


@functools.cache
def _overridden(kind: type[Tensor], is_sharded: bool) -> str | None:
    ours = (nn.Parameter, LazyTensor, OffloadedTensor, _torch.FakeTensor)
    own = [each for each in kind.__mro__ if not any(issubclass(base, each) for base in ours)]
    names = {
        name
        for each in ([] if is_sharded else own)
        for name, value in vars(each).items()
        if hasattr(Tensor, name) and hasattr(value, "__get__") and value is not nn.Parameter.__torch_function__
    }
    return min(names - _HARMLESS, key=lambda name: (not name.startswith("__torch"), name), default=None)
