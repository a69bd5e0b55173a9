"""One piece of Python state as it was, which can list its changes and undo them."""

import functools
import itertools
import operator
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

VALUES = (bool, int, float, complex, str, bytes, type(None))
ABSENT: Any = object()


class Change(NamedTuple):
    label: str  # such as "Counting.calls"
    # A rebound variable, a container's items, or state that changes by use, such as an iterator's position.
    kind: Literal["variable", "items", "hidden"]
    owner: Any
    word: str  # by which code names the variable or the owner
    key: str | None  # of a dict's item
    undo: Callable[[], object]


class SavedContainer:
    """A shallow copy. It goes through the built-in type's methods, because a subclass may forbid or extend them."""

    def __init__(self, owner: Any, label: str, word: str, is_attributes: bool = False) -> None:
        self._owner, self._label, self._word, self._is_attributes = owner, label, word, is_attributes
        bases = (OrderedDict, dict, list, set, deque, bytearray)
        self._base: Any = next((base for base in bases if isinstance(owner, base)), dict)
        self._is_mapping = issubclass(self._base, dict)
        self.then = self._read()

    def changes(self) -> Iterator[Change]:
        now = self._read()
        if _are_same(now, self.then) or (self._base is set and set(now) == set(self.then)):
            return
        if not self._is_mapping:
            yield Change(self._label, "items", self._owner, self._word, None, self._refill)
            return
        old, new = dict(pairs(self.then)), dict(pairs(now))
        for key in old | new:
            if not _is_same(new.get(key, ABSENT), old.get(key, ABSENT)):
                yield self._change(key, functools.partial(self._write, key, old.get(key, ABSENT)))
        # A key that is put back comes last, and the order of hooks or of submodules matters.
        if isinstance(self._owner, dict) and not _are_same([key for key in new if key in old], list(old)):
            yield Change(self._label, "items", self._owner, self._word, None, self._reorder)

    def replace(self, old: object, new: object) -> None:
        if self._base is not set:
            for key, item in pairs(self._read()) if self._is_mapping else enumerate(self._read()):
                if item is old:
                    self._write(key, new)

    def _change(self, key: Any, undo: Callable[[], object]) -> Change:
        if self._is_attributes:
            return Change(f"{self._label}.{key}", "variable", self._owner, key, None, undo)
        name = key if isinstance(key, str) else None
        return Change(subscript(self._label, key), "items", self._owner, self._word, name, undo)

    def _read(self) -> list[Any]:
        """A mapping's keys and values alternate. One call into C reads it all, so no other thread gets in between."""
        if self._is_mapping:
            return list(itertools.chain.from_iterable(self._base.items(self._owner)))
        return list(self._base.__iter__(self._owner))

    def _write(self, key: Any, value: Any) -> None:
        if value is not ABSENT:
            self._base.__setitem__(self._owner, key, value)
        elif self._base.__contains__(self._owner, key):
            self._base.__delitem__(self._owner, key)

    def _refill(self) -> None:
        self._base.clear(self._owner)
        (set.update if self._base is set else self._base.extend)(self._owner, self.then)

    def _reorder(self) -> None:
        for key in self.then[::2]:
            if self._base.__contains__(self._owner, key):
                value = self._base.__getitem__(self._owner, key)
                self._write(key, ABSENT)
                self._write(key, value)


class SavedClass(SavedContainer):
    def _read(self) -> list[Any]:
        items = list(vars(self._owner).items())
        return [each for item in items if not item[0].startswith(("__", "_abc_")) for each in item]

    def _write(self, key: Any, value: Any) -> None:
        delattr(self._owner, key) if value is ABSENT else setattr(self._owner, key, value)


class SavedVariable:
    """A global, a slot, or the content of a closure's cell."""

    def __init__(self, owner: Any, name: str, label: str) -> None:
        self._owner, self._name, self._label = owner, name, label
        self._attribute = "cell_contents" if isinstance(owner, types.CellType) else name
        self.then = self._read()

    def changes(self) -> Iterator[Change]:
        if not _is_same(self._read(), self.then):
            yield Change(self._label, "variable", self._owner, self._name, None, lambda: self._write(self.then))

    def replace(self, old: object, new: object) -> None:
        if self._read() is old:
            self._write(new)

    def _read(self) -> Any:
        if type(self._owner) is dict:
            return self._owner.get(self._name, ABSENT)
        try:
            return object.__getattribute__(self._owner, self._attribute)
        except (AttributeError, ValueError):
            return ABSENT

    def _write(self, value: Any) -> None:
        if type(self._owner) is dict:
            self._owner.pop(self._name, None) if value is ABSENT else self._owner.update({self._name: value})
        elif value is ABSENT:
            object.__delattr__(self._owner, self._attribute)
        else:
            object.__setattr__(self._owner, self._attribute, value)


class SavedHidden:
    def __init__(self, change: Change, read: Callable[[], Any]) -> None:
        self._change, self._read, self._then = change, read, read()

    def changes(self) -> Iterator[Change]:
        if self._read() != self._then:
            yield self._change


def pairs(items: list[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(items[::2], items[1::2], strict=True)


def subscript(label: str, key: object) -> str:
    return f"{label}[{key!r}]" if type(key) in VALUES else f"{label}[...]"


def _are_same(now: list[Any], then: list[Any]) -> bool:
    return len(now) == len(then) and (all(map(operator.is_, now, then)) or all(map(_is_same, now, then)))


def _is_same(now: object, then: object) -> bool:
    return now is then or (type(now) is type(then) and type(now) in VALUES and now == then)
