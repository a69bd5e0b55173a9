"""Taking the tensors out of any Python value, and putting others back.

Pickle does the walking, because it already knows every container, dataclass and cache object that a model may take or
return. The bytes never leave the process.
"""

import io
import pickle
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

_SHARED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, torch.nn.Module)

NO_TENSORS = b"."  # the skeleton of a value that is kept whole


@dataclass(frozen=True)
class Structure:
    """A value without its tensors. Two are equal when the values differ in nothing else."""

    skeleton: bytes
    shared: tuple[Any, ...]  # what is kept by reference

    def filled(self, leaves: Sequence[Any]) -> Any:
        if self.skeleton == NO_TENSORS:
            return self.shared[0]
        return leaves[0] if not self.skeleton else _Filler(self, leaves).load()


_ONE_TENSOR = Structure(b"", ())  # by far the most common value, and pickle would be much of a small step's time


def flatten(value: Any, with_repeats: bool = True) -> tuple[list[Any], Structure]:
    """The tensors in a value, and the rest of it."""
    if isinstance(value, torch.Tensor):
        return [value], _ONE_TENSOR
    if value is None or type(value) in (bool, int, float, str):
        return [], Structure(NO_TENSORS, (value,))
    stream = io.BytesIO()
    walker = _Walker(stream, with_repeats)
    try:
        walker.dump(value)
    except (TypeError, AttributeError, RuntimeError, pickle.PicklingError) as error:
        raise TypeError(f"a compiled step takes and returns only values that can be copied: {error}") from None
    return walker.leaves, Structure(stream.getvalue(), tuple(walker.shared))


class _Walker(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, with_repeats: bool) -> None:
        super().__init__(stream)
        self._with_repeats, self._places = with_repeats, dict[int, int]()
        self.leaves: list[Any] = []
        self.shared: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, torch.Tensor):
            if self._with_repeats or id(value) not in self._places:
                self._places[id(value)] = len(self.leaves)
                self.leaves.append(value)
            return self._places[id(value)]
        if isinstance(value, _SHARED):
            self.shared.append(value)
            return -len(self.shared)
        return None


class _Filler(pickle.Unpickler):
    def __init__(self, structure: Structure, leaves: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(structure.skeleton))
        self._leaves, self._shared = leaves, structure.shared

    def persistent_load(self, index: int) -> Any:
        return self._leaves[index] if index >= 0 else self._shared[-index - 1]
