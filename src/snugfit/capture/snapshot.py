"""All the Python state that some objects can reach, so that a dry run of a user's code can be noticed and undone.

It follows containers, attributes, closures, and the globals that the user's own code names. The values in tensors are
not its business: a dry run works on stand-ins for those.
"""

import dis
import enum
import functools
import pickle
import random
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from snugfit import _torch
from snugfit.capture.closures import is_users, slots_of

_VALUES = (bool, int, float, complex, str, bytes, type(None))
_CONSTANTS = (*_VALUES, range, slice, enum.Enum, np.generic, torch.dtype, torch.device)
# What these compute depends on their arguments alone, or on a generator that capture watches.
_PURE = {"torch", "numpy", "transformers", "einops", "builtins", "math", "operator", "_operator", "functools", "typing"}
_HOLDERS = {"types", "argparse", "collections", "weakref", "abc"}  # their objects only hold values
_PURE |= _HOLDERS
# What a thread may be changing meanwhile must not be put back: a queue, a logger, snugfit's own machinery.
_SHARED = {*sys.stdlib_module_names, "snugfit"} - _HOLDERS
_IMPURE_BUILTINS = {"print", "open", "input", "eval", "exec", "globals", "__import__"}
_LENGTH, _ARRAY_BYTES = 4096, 1 << 20  # anything larger is data
_ABSENT = object()


class _Saved(NamedTuple):
    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], object]
    then: list[Any]

    def has_changed(self) -> bool:
        now = self.read()
        return len(now) != len(self.then) or not all(map(_is_same, now, self.then))


class Snapshot:
    """`opaque` names what it reached and cannot see into, such as an iterator, a file or a clock."""

    def __init__(self, *roots: object, ignored: Iterable[object] = ()) -> None:
        self.opaque: list[str] = []
        self._saved: list[_Saved] = []
        seen, pending = {id(each): each for each in ignored}, list(roots)
        while pending:
            value = pending.pop()
            if not issubclass(type(value), _CONSTANTS) and value is not _ABSENT and id(value) not in seen:
                seen[id(value)] = value
                try:
                    pending += self._visit(value)
                except Exception:  # a proxy may raise anything when it is looked at
                    self.opaque.append(f"a {type(value).__name__}")

    def has_changed(self) -> bool:
        return any(saved.has_changed() for saved in self._saved)

    def restore(self) -> None:
        for saved in self._saved:
            if saved.has_changed():
                saved.write(saved.then)

    def _visit(self, value: Any) -> Iterable[Any]:
        """Saves its own state, and returns what it refers to."""
        match value:
            case dict() | list() | set() | deque() | tuple() | frozenset():
                return [*self._items(value), getattr(value, "__dict__", None)]
            case types.FunctionType():
                return self._function(value)
            case types.MethodType():
                return value.__func__, value.__self__
            case types.BuiltinFunctionType() if not isinstance(value.__self__, types.ModuleType | None):
                return [value.__self__]  # such as a list's `append`
            case functools.partial():
                return value.func, value.args, value.keywords
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return value.fget, value.fset
            case functools.cached_property():
                return [value.func]
            case weakref.ref():
                return [value()]
            case type() if is_users(value):
                return self._class(value)
            case type() | types.ModuleType() | types.BuiltinFunctionType():
                self._note_unless_pure(value)
                return ()
            case torch.Tensor():
                return [vars(value)]
            case torch.Generator() | random.Random() | np.random.RandomState() | np.random.Generator() | np.ndarray():
                self._hidden_state(value)
                return ()
            case _ if isinstance(value, _Cached):
                self._save(lambda: [value.cache_info().misses], lambda _: value.cache_clear())
                return [value.__wrapped__]
        return self._object(value)

    def _items(self, container: Any) -> list[Any]:
        def read() -> list[Any]:
            return list(chain.from_iterable(container.items()) if isinstance(container, dict) else container)

        def write(items: list[Any]) -> None:
            container.clear()
            if isinstance(container, dict):
                for key, item in zip(items[::2], items[1::2], strict=True):
                    container[key] = item
            else:
                (container.update if isinstance(container, set) else container.extend)(items)

        items = read() if isinstance(container, tuple | frozenset) else self._save(read, write)
        is_by_weight = isinstance(container, dict) and isinstance(next(iter(container), None), torch.Tensor)
        if len(container) <= _LENGTH or is_by_weight or all(type(item) in _VALUES for item in items):
            return items
        self.opaque.append(f"a long {type(container).__name__}")
        return []

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))
        outer = [self._variable(cell, "cell_contents") for cell in function.__closure__ or ()]
        yield from outer
        if not is_users(function):
            return self._note_unless_pure(function)
        instructions = list(_instructions(function.__code__))
        for name in {each.argval for each in instructions if each.opname.endswith("_GLOBAL")}:
            outer.append(self._global(function.__globals__, name))
            if outer[-1] is _ABSENT and name in _IMPURE_BUILTINS:
                self.opaque.append(name)
        for name in {each.argval for each in instructions if each.opname == "IMPORT_NAME"}:
            if name.partition(".")[0] not in _PURE:
                self.opaque.append(name)
            outer.append(sys.modules.get(name))
        # Of the user's modules, only the attributes that it names.
        words, opened = {each.argval for each in instructions if each.opcode in dis.hasname}, set()
        for value in outer:
            if isinstance(value, types.ModuleType) and is_users(value) and value not in opened:
                opened.add(value)
                outer += [self._global(vars(value), word) for word in words & vars(value).keys()]
        yield from (value for value in outer if not (isinstance(value, types.ModuleType) and value in opened))
        return None

    def _class(self, cls: type) -> list[Any]:
        def names() -> list[str]:
            return [name for name in vars(cls) if not name.startswith(("__", "_abc_"))]

        def remove_others(kept: list[str]) -> None:
            for name in set(names()) - set(kept):
                delattr(cls, name)

        methods = [vars(cls).get(name) for name in ("__init__", "__call__", "__getattr__", "__getitem__")]
        return [*cls.__bases__, *methods, *(self._variable(cls, name) for name in self._save(names, remove_others))]

    def _object(self, value: object) -> list[Any]:
        kind, attributes = type(value), getattr(value, "__dict__", None)
        package = _package(kind)
        is_shared = package in _SHARED and not is_users(kind)
        is_shared |= any(isinstance(each, threading.Thread) for each in (value, *(attributes or {}).values()))
        if is_shared or (attributes is None and not is_users(kind)):
            if package != "torch" or isinstance(value, Iterator):  # and not an op
                self.opaque.append(f"a {kind.__name__}")
            return []
        slots = [self._variable(value, name) for name in slots_of(value)]
        return [attributes, *slots, kind]

    def _hidden_state(self, value: Any) -> None:
        def save(get: Callable[[], Any], put: Callable[[Any], object]) -> None:
            self._save(lambda: [pickle.dumps(get())], lambda saved: put(pickle.loads(saved[0])))

        def torch_state() -> Any:
            with _torch.modes_off():
                return value.get_state().numpy()

        match value:
            case torch.Generator():
                save(torch_state, lambda state: value.set_state(torch.from_numpy(state)))
            case random.Random() if not isinstance(value, random.SystemRandom):
                save(value.getstate, value.setstate)
            case np.random.RandomState():
                save(value.get_state, value.set_state)
            case np.random.Generator():
                save(lambda: value.bit_generator.state, functools.partial(setattr, value.bit_generator, "state"))
            case np.ndarray() if value.nbytes <= _ARRAY_BYTES and not value.dtype.hasobject:
                save(lambda: value, functools.partial(np.copyto, value))
            case _:
                self.opaque.append(f"a {type(value).__name__}")

    def _variable(self, owner: Any, name: str) -> Any:
        """A class's attribute, a slot, or the content of a closure's cell."""

        def read() -> list[Any]:
            try:
                return [vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)]
            except (KeyError, AttributeError, ValueError):
                return [_ABSENT]

        def write(saved: list[Any]) -> None:
            delattr(owner, name) if saved[0] is _ABSENT else setattr(owner, name, saved[0])

        value = self._save(read, write)[0]
        return None if isinstance(value, types.MemberDescriptorType) else value

    def _global(self, scope: dict[str, Any], name: str) -> Any:
        def write(saved: list[Any]) -> None:
            scope.pop(name) if saved[0] is _ABSENT else scope.update({name: saved[0]})

        return self._save(lambda: [scope.get(name, _ABSENT)], write)[0]

    def _save(self, read: Callable[[], list[Any]], write: Callable[[list[Any]], object]) -> list[Any]:
        self._saved.append(_Saved(read, write, read()))
        return self._saved[-1].then

    def _note_unless_pure(self, code: Any) -> None:
        if _package(code) not in _PURE:
            self.opaque.append(code.__name__)


_Cached = type(functools.cache(len))


def _package(code: Any) -> str:
    name = code.__name__ if isinstance(code, types.ModuleType) else code.__module__
    return str(name).partition(".")[0]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        yield from (
            _instructions(instruction.argval) if isinstance(instruction.argval, types.CodeType) else [instruction]
        )


def _is_same(now: object, then: object) -> bool:
    return now is then or (type(now) is type(then) and type(now) in _VALUES and now == then)
