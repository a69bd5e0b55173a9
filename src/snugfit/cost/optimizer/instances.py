"""Finds the optimizers in what a user gives, and copies them, so that a trial step leaves theirs as they are."""

import contextlib
import copy
import functools
import inspect
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from torch import Tensor, nn

from snugfit._torch.optim import STEP_HOOKS
from snugfit.optim.partial import Optimizer

Convert: TypeAlias = Callable[[Tensor, Tensor | None], Tensor]  # given a tensor, and the weight whose state it is

_DEPTH = 2  # of plain objects. Those further from an optimizer are the program's, such as its logger's handlers
_SHARED = (type, types.FunctionType, types.ModuleType, nn.Module)


def optimizers_in(value: object) -> list[Optimizer]:
    """Those at any depth of lists, tuples and dicts, as Lightning's `configure_optimizers` returns them."""
    return list({id(each): each for each in _found(value)}.values())


def copied(optimizers: list[Optimizer], convert: Convert) -> list[Optimizer]:
    """`deepcopy` would drop all attributes but three, as `Optimizer.__getstate__` does."""
    return _Copier(convert).copy(optimizers, _DEPTH, None)  # type: ignore[no-any-return]


def without_state(optimizers: list[Optimizer], convert: Convert) -> list[Optimizer]:
    copier = _Copier(convert)
    for optimizer in optimizers:
        copier.copies[id(optimizer.state)] = _emptied(optimizer.state)
    return copier.copy(optimizers, _DEPTH, None)  # type: ignore[no-any-return]


def rebuilt(optimizers: list[Optimizer], convert: Convert) -> list[Optimizer]:
    """New ones with the same groups, for those that keep facts about their state outside it, as L-BFGS does."""

    def new(optimizer: Optimizer) -> Optimizer:
        groups, defaults = _Copier(convert).copy((optimizer.param_groups, optimizer.defaults), _DEPTH, None)
        accepted = inspect.signature(type(optimizer)).parameters
        return type(optimizer)(groups, **{name: value for name, value in defaults.items() if name in accepted})

    return list(map(new, optimizers))


def tensors_beside_state(optimizer: Optimizer) -> list[Tensor]:
    """Those that it can reach other than as the weights of its groups, or through its `state`."""
    found: list[Tensor] = []
    copier = _Copier(lambda tensor, _: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    for usual in (optimizer.state, *(group["params"] for group in optimizer.param_groups)):
        copier.copies[id(usual)] = usual
    copier.copy(optimizer, _DEPTH, None)
    return found


def _found(value: Any) -> Iterator[Optimizer]:
    if _is_optimizer(value):
        inner = getattr(value, "optimizer", None)
        # Accelerate's and Lightning's wrappers only pass calls on, and whether they do depends on their loop.
        is_proxy = _is_optimizer(inner) and "param_groups" not in vars(value) and value.state is inner.state  # type: ignore[union-attr]
        yield from _found(inner) if is_proxy else [value]
    elif isinstance(value, list | tuple | Mapping | Iterator):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _found(item)


def _is_optimizer(value: object) -> bool:
    return not isinstance(value, type) and hasattr(value, "param_groups") and hasattr(value, "step")


def _emptied(container: Any) -> Any:
    """Of the same class, and with the same default or greatest length."""
    empty = copy.copy(container)
    empty.clear()
    return empty


class _Copier:
    def __init__(self, convert: Convert) -> None:
        self.copies: dict[int, Any] = {}
        self._convert = convert

    def copy(self, value: Any, depth: int, weight: Tensor | None) -> Any:
        if id(value) in self.copies:
            return self.copies[id(value)]
        if isinstance(value, Tensor):
            return self._convert(value, weight)
        if isinstance(value, dict):
            new = self.copies[id(value)] = _emptied(value)
            for key, item in value.items():
                new[self.copy(key, depth, None)] = self.copy(item, depth, key if isinstance(key, Tensor) else weight)
        elif isinstance(value, list | deque | set):
            new = self.copies[id(value)] = _emptied(value)
            (new.update if isinstance(value, set) else new.extend)(self._each(value, depth, weight))
        elif isinstance(value, tuple):
            new = getattr(value, "_make", type(value))(self._each(value, depth, weight))
        elif isinstance(value, types.MethodType | types.FunctionType | functools.partial):
            new = self._rebound(value)
        elif _is_optimizer(value):
            new = self._object(value, _DEPTH, weight)
        else:
            new = self._object(value, depth - 1, weight) if depth and _is_plain(value) else value
        return new

    def _each(self, values: Iterable[Any], depth: int, weight: Tensor | None) -> list[Any]:
        return [self.copy(value, depth, weight) for value in values]

    def _rebound(self, value: Any) -> Any:
        """A callable that works on the copies, where this one works on the originals."""
        if id(value) in self.copies:
            return self.copies[id(value)]
        if isinstance(value, types.MethodType):
            return types.MethodType(self._rebound(value.__func__), self._rebound(value.__self__))
        if isinstance(value, functools.partial):
            keywords = {name: self._rebound(each) for name, each in value.keywords.items()}
            return functools.partial(self._rebound(value.func), *map(self._rebound, value.args), **keywords)
        if isinstance(value, weakref.ref) and id(value()) in self.copies:
            return weakref.ref(self.copies[id(value())])
        if not (isinstance(value, types.FunctionType) and value.__closure__):
            return value
        cells = tuple(types.CellType() for _ in value.__closure__)
        new = self.copies[id(value)] = types.FunctionType(value.__code__, value.__globals__, closure=cells)
        new.__defaults__, new.__kwdefaults__ = value.__defaults__, value.__kwdefaults__
        for cell, original in zip(cells, value.__closure__, strict=True):
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                cell.cell_contents = self._rebound(original.cell_contents)
        vars(new).update(vars(value))
        return new

    def _object(self, value: object, depth: int, weight: Tensor | None) -> object:
        new = self.copies[id(value)] = object.__new__(type(value))
        for name, item in vars(value).items():
            if name in STEP_HOOKS:
                vars(new)[name] = _emptied(item)
            elif not (name == "step" and inspect.isfunction(item)):  # a scheduler's wrapper, silent like a hook
                vars(new)[name] = self.copy(item, depth, weight)
        return new


def _is_plain(value: object) -> bool:
    """Whether its attributes are all there is to it."""
    kind = type(value)
    is_special = isinstance(value, _SHARED) or hasattr(kind, "__del__") or hasattr(kind, "__slots__")
    return hasattr(value, "__dict__") and kind.__new__ is object.__new__ and not is_special
