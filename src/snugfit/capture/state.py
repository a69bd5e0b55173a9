"""The Python state of a model, which a graph freezes: modes, attributes, hooks and configuration."""

import enum
import operator
import types
import weakref
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import nn

_PLAIN = (bool, int, float, str, bytes, type(None), enum.Enum, torch.dtype, torch.device)
_OPAQUE = (type, torch.Tensor, types.FunctionType, types.ModuleType)
# Settings sit near a module and in small containers. What lies further off is data, such as a vocabulary.
_DEPTH, _LENGTH = 3, 512
_REGISTRIES = ("_parameters", "_buffers", "_modules")


class ModelState:
    """A snapshot of a model's modules, and of the containers and plain objects that they hold."""

    def __init__(self, model: nn.Module) -> None:
        found: dict[int, tuple[str, Any]] = {}
        for path, module in model.named_modules():
            _collect(vars(module), path or type(model).__name__, found, _DEPTH)
        self._containers = list(found.values())
        self._copies = [container.copy() for _, container in self._containers]
        self._views = [c.values() if isinstance(c, dict) else c for _, c in self._containers]
        self._values = list(chain.from_iterable(self._views))
        self.parameters = dict(model.named_parameters())
        self.buffers = dict(model.named_buffers())
        # These are looked up afresh on each call, so what matters is their place and not their identity.
        members = chain(model.named_modules(), self.parameters.items(), self.buffers.items())
        self._names: dict[int, Any] = {
            id(member): (name, type(member) if isinstance(member, nn.Module) else None) for name, member in members
        }

    def is_current(self) -> bool:
        """Whether every watched value is still the same object. This runs on each call, so it stays in C."""
        values = list(chain.from_iterable(self._views))
        return len(values) == len(self._values) and all(map(operator.is_, values, self._values))

    def describe(self, stand_ins: Mapping[int, torch.Tensor] | None = None) -> dict[str, Hashable]:
        """Each watched value as it is now, by path. `stand_ins` maps the id of a tensor to one that counts as it."""
        names = self._names | {id(stand_in): self._names[real] for real, stand_in in (stand_ins or {}).items()}
        return {
            f"{path}.{key}": _token(value, names)
            for path, container in self._containers
            for key, value in _entries(container)
        }

    def restore(self) -> None:
        for (_, container), copy in zip(self._containers, self._copies, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(copy)


def _entries(container: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(container, dict):
        return iter(container.items())
    return enumerate(sorted(container, key=repr) if isinstance(container, set) else container)


def _collect(container: Any, path: str, found: dict[int, tuple[str, Any]], depth: int) -> None:
    found[id(container)] = (path, container)
    for key, value in _entries(container) if depth else ():
        inner = _container_in(value)
        if inner is not None and id(inner) not in found and (len(inner) <= _LENGTH or key in _REGISTRIES):
            _collect(inner, f"{path}.{key}", found, depth - 1)


def _container_in(value: Any) -> Any:
    if isinstance(value, dict | list | set):
        return value
    if isinstance(value, (*_PLAIN, *_OPAQUE, nn.Module)):
        return None
    attributes = getattr(value, "__dict__", None)
    return attributes if isinstance(attributes, dict) else None


def _token(value: Any, names: Mapping[int, Hashable], depth: int = 2) -> Hashable:
    """Text for what can be compared by value, and the name or identity of anything else."""
    if isinstance(value, (*_PLAIN, torch.SymInt)):
        return repr(value)
    if isinstance(value, tuple | list | dict | set) and len(value) <= _LENGTH and depth:
        return tuple(_token(item, names, depth - 1) for _, item in _entries(value))
    if isinstance(value, weakref.ref):  # a cache, such as an LSTM's of its own weights
        return None
    if id(value) in names:
        return names[id(value)]
    # A graph keeps the tensors that it reads alive, and holding any other would waste memory.
    return id(value) if isinstance(value, torch.Tensor) else _Identity(id(value), value)


@dataclass(frozen=True)
class _Identity:
    id: int
    value: object = field(compare=False)  # held, so that nothing else can take its id
