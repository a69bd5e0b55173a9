"""The variables that a step's code reads from outside itself, such as a loss weight that the training loop anneals."""

import dis
import functools
import inspect
import site
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

_DEPTH, _LENGTH = 8, 64
_INSTALLED = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]),
)


class OuterVariables:
    """Iterates over their present values.

    They are found from the code: its closure's variables and its globals, and within those the attributes and keys that
    it names, as in `config.loss["weight"]`. Functions of its own module that it calls are followed too, and so
    is all of the user's own code: other modules, methods, hooks, and functions that a module keeps as attributes.
    """

    def __init__(self, forward: Callable[..., Any], modules: Mapping[nn.Module, str]) -> None:
        self._getters: dict[str, Callable[[], Any]] = {}
        self._seen: set[tuple[Any, ...]] = set()
        self._opened: dict[tuple[Any, ...], Any] = {}
        self._add_callable(forward, "forward")
        for cls in dict.fromkeys(type(module) for module in modules):
            if not cls.__module__.startswith("torch."):
                self._add_class(cls, self._add_callable(cls.forward, cls.__name__))
        for module, path in modules.items():
            for name, held in vars(module).items():
                hooks = held.values() if name.endswith("_hooks") and isinstance(held, dict) else [held]
                for index, hook in enumerate(hooks):
                    if callable(hook) and is_users(hook):
                        self._add_callable(hook, f"{path}.{name}[{index}]")
        self.names = list(self._getters)

    def __iter__(self) -> Iterator[Any]:
        return map(_value_or_none, self._getters.values())

    def _add_class(self, cls: type, words: list[str]) -> list[str]:
        """Its methods, and its settings, which no instance's snapshot sees. Returns the words with the methods'."""
        words = list(words)
        for word in words:
            member: Any = inspect.getattr_static(cls, word, None)
            member = getattr(member, "fget", getattr(member, "__func__", member))
            if isinstance(member, int | float | str):
                self._getters[f"{cls.__name__}.{word}"] = functools.partial(getattr, cls, word)
            elif inspect.isfunction(member) and is_users(member):
                inner = self._add_callable(member, f"{cls.__name__}.{word}") or _mentions(member.__code__)[1]
                words += [each for each in dict.fromkeys(inner) if each not in words]
        return words

    def _add_callable(self, outer: Any, label: str, of_its_result: Sequence[str] = ()) -> list[str]:
        """Returns the attributes and keys that it reads. Its caller may read more, of an object that it returns."""
        given: dict[str, Any] = {}
        if isinstance(outer, functools.partial):
            outer, given = outer.func, {"args": outer.args, **outer.keywords}
        if not inspect.isroutine(outer) and not isinstance(outer, nn.Module):
            outer = outer.__call__
        function = inspect.unwrap(getattr(outer, "__func__", outer))
        owner = getattr(outer, "__self__", None)
        key = function, id(owner), *map(id, given.values())
        if not isinstance(function, types.FunctionType) or key in self._seen:
            return []
        self._seen.add(key)
        (scoped, words, of_results), scope = _mentions(function.__code__), function.__globals__
        given |= {"self": owner, "defaults": function.__defaults__, **(function.__kwdefaults__ or {})}
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        getters = {name: functools.partial(given.get, name) for name, value in given.items() if value is not None}
        getters |= {name: functools.partial(scope.get, name) for name in scoped if name in scope}
        getters |= {name: functools.partial(getattr, cell, "cell_contents") for name, cell in cells}
        for name, getter in getters.items():
            named = words if name == "self" else [*words, *of_its_result]
            self._add_value(f"{label}: {name}", getter, named, _Code(scope, of_results), _DEPTH)
        return words

    def _add_value(self, label: str, getter: Callable[[], Any], words: list[str], code: "_Code", depth: int) -> None:
        value = _value_or_none(getter)
        if isinstance(value, types.ModuleType | type) and not is_users(value):
            return
        self._getters[label] = getter
        if not depth or (id(value), *words) in self._opened or isinstance(value, nn.Module | Tensor):
            return
        self._opened[id(value), *words] = value
        is_nearby = isinstance(value, functools.partial) or getattr(value, "__module__", None) == code.scope.get(
            "__name__"
        )
        if callable(value) and not isinstance(value, type) and (is_nearby or is_users(value)):
            self._add_callable(value, label, code.of_results)
        if is_users(cls := value if isinstance(value, type) else type(value)):
            words = self._add_class(cls, words)
        if isinstance(value, list | tuple | deque) and len(value) <= _LENGTH:
            self._getters[f"{label} length"] = value.__len__
            inner = {str(index): functools.partial(value.__getitem__, index) for index in range(len(value))}
        elif isinstance(value, set) and len(value) <= _LENGTH:
            self._getters[f"{label} length"] = value.__len__
            inner = {repr(member): functools.partial(value.__contains__, member) for member in value}
        else:
            entries = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            keys = [word for word in words if word in entries]
            if not keys and isinstance(value, dict) and len(value) <= _LENGTH:  # then its keys are computed
                self._getters[f"{label} length"], keys = value.__len__, list(value)
            inner = {str(key): functools.partial(entries.get, key) for key in keys}
            inner |= {word: functools.partial(getattr, value, word, None) for word in words if word in slots_of(value)}
        for name, inner_getter in inner.items():
            self._add_value(f"{label}.{name}", inner_getter, words, code, depth - 1)


class _Code(NamedTuple):
    scope: dict[str, Any]
    of_results: list[str]


def slots_of(value: Any) -> list[str]:
    """The attributes of an object of the user's that no `__dict__` shows."""
    classes = filter(is_users, type(value).__mro__)
    return [name for cls in classes for name, each in vars(cls).items() if isinstance(each, types.MemberDescriptorType)]


@functools.cache
def _mentions(code: types.CodeType) -> tuple[list[str], list[str], list[str]]:
    """The globals that the code reads, the attributes and keys, and those of its calls' results.

    The last are kept apart, or `model(x).loss` would seem to read a trainer's own `self.loss`.
    """
    found = scoped, words, of_results = list[str](), list[str](), list[str]()
    results: set[str] = set()
    on_result = False
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if name == "LOAD_GLOBAL":
            scoped.append(argument)
        elif name == "STORE_FAST" and on_result:
            results.add(argument)
        elif isinstance(argument, types.CodeType):
            for ours, inner in zip(found, _mentions(argument), strict=True):
                ours += inner
        elif name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST") and isinstance(argument, str):
            (of_results if on_result else words).append(argument)
        on_result = name.startswith("CALL") or (name.startswith("LOAD_FAST") and argument in results)
    return found


def is_users(code: Any) -> bool:
    """Whether a module, class or callable comes from outside the installed libraries, whose globals are no settings."""
    code = code.func if isinstance(code, functools.partial) else code
    name = code.__name__ if isinstance(code, types.ModuleType) else getattr(code, "__module__", None)
    return isinstance(name, str) and _is_users_module(name)


@functools.cache
def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or bool(file and not any(Path(file).is_relative_to(each) for each in _INSTALLED))


def _value_or_none(getter: Callable[[], Any]) -> Any:
    try:
        return getter()
    except (ValueError, IndexError):  # a closure's variable that has no value yet, or a list that has shrunk
        return None
