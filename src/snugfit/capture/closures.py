"""The variables that a function reads from outside itself, such as a loss weight that the training loop anneals."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn


class OuterVariables:
    """Iterates over their present values.

    They are its closure's variables and its globals, and of each of those the attributes and keys that its code names,
    as in `args.weight` or `config["weight"]`. The same goes for the functions of its own module that it calls.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._getters: dict[str, Callable[[], Any]] = {}
        self._seen: set[types.FunctionType] = set()
        self._add_function(function)
        self.names = list(self._getters)

    def __iter__(self) -> Iterator[Any]:
        return map(_value_or_none, self._getters.values())

    def _add_function(self, outer: Callable[..., Any]) -> None:
        function = inspect.unwrap(outer.func if isinstance(outer, functools.partial) else outer)
        owner, function = getattr(function, "__self__", None), getattr(function, "__func__", function)
        if not isinstance(function, types.FunctionType) or function in self._seen:
            return
        self._seen.add(function)
        words, scope = _words(function.__code__), function.__globals__
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        getters: dict[str, Callable[[], Any]] = {"self": lambda: owner}
        getters |= {name: functools.partial(scope.get, name) for name in words if name in scope}
        getters |= {name: functools.partial(getattr, cell, "cell_contents") for name, cell in cells}
        for name, getter in getters.items():
            label, value = f"{name} in {function.__qualname__}", _value_or_none(getter)
            self._getters[label] = getter
            if isinstance(value, types.FunctionType) and value.__globals__ is scope:
                self._add_function(value)
            elif not isinstance(value, types.ModuleType | nn.Module | type):
                entries = value if isinstance(value, dict) else getattr(value, "__dict__", {})
                self._getters |= {
                    f"{word} of {label}": functools.partial(entries.get, word) for word in words if word in entries
                }


def _words(code: types.CodeType) -> list[str]:
    """The names and strings in a function's code, with those of the functions defined inside it."""
    inner = (word for constant in code.co_consts if isinstance(constant, types.CodeType) for word in _words(constant))
    return [*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str)), *inner]


def _value_or_none(getter: Callable[[], Any]) -> Any:
    with contextlib.suppress(ValueError):  # a closure's variable that has no value yet
        return getter()
    return None
