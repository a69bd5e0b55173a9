"""The variables that a step's code reads from outside itself, such as a loss weight that the training loop anneals."""

import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

_DEPTH, _LENGTH = 3, 64


class OuterVariables:
    """Iterates over their present values.

    They are found from the code: its closure's variables and its globals, and within those the attributes and keys that
    it names, as in `config.loss["weight"]`. Functions of its own module that it calls are followed too.
    """

    def __init__(self, forward: Callable[..., Any], modules: Iterable[nn.Module]) -> None:
        self._getters: dict[str, Callable[[], Any]] = {}
        self._seen: set[tuple[Any, int]] = set()
        self._add_callable(forward, "forward")
        for cls in dict.fromkeys(type(module) for module in modules):
            if not cls.__module__.startswith("torch."):
                # A setting may sit on the class, where no instance's snapshot sees it.
                settings = (word for word in self._add_callable(cls.forward, cls.__name__) if _is_setting(cls, word))
                self._getters |= {f"{cls.__name__}.{word}": functools.partial(getattr, cls, word) for word in settings}
        self.names = list(self._getters)

    def __iter__(self) -> Iterator[Any]:
        return map(_value_or_none, self._getters.values())

    def _add_callable(self, outer: Any, label: str) -> list[str]:
        """Returns the attributes and keys that it reads."""
        given: dict[str, Any] = {}
        if isinstance(outer, functools.partial):
            outer, given = outer.func, {"args": outer.args, **outer.keywords}
        if not inspect.isroutine(outer) and not isinstance(outer, nn.Module):
            outer = outer.__call__
        function = inspect.unwrap(getattr(outer, "__func__", outer))
        owner = getattr(outer, "__self__", None)
        if not isinstance(function, types.FunctionType) or (function, id(owner)) in self._seen:
            return []
        self._seen.add((function, id(owner)))
        (scoped, words), scope = _mentions(function.__code__), function.__globals__
        given |= {"self": owner, "defaults": function.__defaults__}
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        getters = {name: functools.partial(given.get, name) for name, value in given.items() if value is not None}
        getters |= {name: functools.partial(scope.get, name) for name in scoped if name in scope}
        getters |= {name: functools.partial(getattr, cell, "cell_contents") for name, cell in cells}
        for name, getter in getters.items():
            self._add_value(f"{label}: {name}", getter, words, scope, _DEPTH)
        return words

    def _add_value(self, label: str, getter: Callable[[], Any], words: list[str], scope: Any, depth: int) -> None:
        value = _value_or_none(getter)
        if isinstance(value, types.ModuleType | type):
            return
        self._getters[label] = getter
        if not depth or isinstance(value, nn.Module | Tensor):
            return
        if callable(value) and (
            isinstance(value, functools.partial) or getattr(value, "__module__", None) == scope.get("__name__")
        ):
            self._add_callable(value, label)
        if isinstance(value, list | tuple) and len(value) <= _LENGTH:
            self._getters[f"{label} length"] = value.__len__
            inner = {str(index): functools.partial(value.__getitem__, index) for index in range(len(value))}
        else:
            entries = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            inner = {word: functools.partial(entries.get, word) for word in words if word in entries}
        for name, inner_getter in inner.items():
            self._add_value(f"{label}.{name}", inner_getter, words, scope, depth - 1)


@functools.cache
def _mentions(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that the code reads, and the attributes and keys.

    Those of a call's result are left out, or `model(x).loss` would seem to read a trainer's own `self.loss`.
    """
    scoped: list[str] = []
    words: list[str] = []
    results: set[str] = set()
    on_result = False
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if name == "LOAD_GLOBAL":
            scoped.append(argument)
        elif name == "STORE_FAST" and on_result:
            results.add(argument)
        elif isinstance(argument, types.CodeType):
            scoped, words = (ours + inner for ours, inner in zip((scoped, words), _mentions(argument), strict=True))
        elif name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST") and isinstance(argument, str) and not on_result:
            words.append(argument)
        on_result = name.startswith("CALL") or (name.startswith("LOAD_FAST") and argument in results)
    return scoped, words


def _is_setting(cls: type, name: str) -> bool:
    return isinstance(inspect.getattr_static(cls, name, None), int | float | str)


def _value_or_none(getter: Callable[[], Any]) -> Any:
    try:
        return getter()
    except (ValueError, IndexError):  # a closure's variable that has no value yet, or a list that has shrunk
        return None
