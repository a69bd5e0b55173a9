"""A call's arguments as tokens, which can be hashed, and from which the call can be made again with other tensors.

A tensor's token is its `Metadata`. An int, and any other plain value, is its own. The rest are tuples that begin with
a type, since `1`, `1.0` and `True` are equal and mean different things:

    x[:, 1] * 0.5    ->    (Metadata, (tuple, (slice, None, None, None), 1)),    (Metadata, (float, "0x1.0p-1"))
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

import torch

from snugfit.capture.tape.stand_in import Metadata

Tokens: TypeAlias = tuple[Hashable, ...]
Number: TypeAlias = int | float

PLAIN = frozenset({int, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format})


def filled(tokens: Iterable[Any], tensor: Callable[[Metadata], Any], number: Callable[[Number], Any]) -> list[Any]:
    """The arguments, with what the two functions give for each tensor and each number in turn."""

    values = []
    for token in tokens:
        if type(token) is not tuple:
            value = tensor(token) if type(token) is Metadata else number(token) if type(token) is int else token
        elif token[0] is float:
            value = number(float.fromhex(token[1]))
        elif token[0] is object:
            value = token[2]
        else:
            items = filled(token[1:], tensor, number)
            value = slice(*items) if token[0] is slice else token[0](items)
        values.append(value)
    return values


def leaves(tokens: Iterable[Any]) -> tuple[tuple[Metadata, ...], tuple[Number, ...]]:
    """The tensors and the numbers, each in order."""
    tensors, numbers = list[Metadata](), list[Number]()
    filled(tokens, tensors.append, numbers.append)
    return tuple(tensors), tuple(numbers)


def outlined(token: Any) -> Any:
    """Without sizes, and without the values of numbers."""
    if type(token) is not tuple:
        return type(token) if type(token) in (Metadata, int) else token
    if token and token[0] in (float, object):
        return float if token[0] is float else token
    return tuple(map(outlined, token))
