"""Puts a new parameter in the place of an old one, wherever the program holds it.

The object itself cannot become a DTensor, since Python cannot change a class to one with other `__slots__`.
"""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from snugfit import _torch, lazy


def retire(old: Tensor, new: nn.Parameter) -> None:
    """Free the old parameter's memory, pass its attributes and hooks on, and make it stand for the new one."""
    nothing = torch.empty(0, dtype=old.dtype, device=old.device)
    if lazy.is_lazy(old):
        lazy.settle(old, nothing)
    vars(new).update(vars(old))
    _torch.move_hooks(old, new)
    old.grad, old.data = None, nothing
    old.__class__ = _Forwarder
    vars(old)["successor"] = new


def replace_references(retired: tuple[Tensor, ...], shard: Callable[[Tensor], Tensor]) -> None:
    """Put each successor in every list and dict that holds its parameter: the modules', the optimizers' and the user's.

    `shard` lays out the state that an optimizer already keeps for a parameter.
    """
    successors = {id(old): vars(old)["successor"] for old in retired}
    for holder in gc.get_referrers(*retired) if retired else ():
        if isinstance(holder, list):
            holder[:] = [successors.get(id(item), item) for item in holder]
        elif isinstance(holder, dict):
            entries = tuple(holder.items())
            if any(id(key) in successors for key, _ in entries):
                holder.clear()
            for key, value in entries:
                if id(key) in successors and isinstance(value, dict):
                    value |= {name: shard(item) for name, item in value.items() if _is_state(name, item, key)}
                if id(key) in successors or id(value) in successors or key not in holder:
                    holder[successors.get(id(key), key)] = successors.get(id(value), value)


def _is_state(name: str, value: object, parameter: Tensor) -> bool:
    return type(value) is Tensor and value.shape == parameter.shape and name != "step"


class _Forwarder(nn.Parameter):
    """What is left of a replaced parameter, for references that cannot be changed, such as those in a tuple."""

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _torch.pytree.tree_map_only(cls, lambda old: vars(old)["successor"], (args, kwargs or {}))
        return function(*args, **kwargs)
