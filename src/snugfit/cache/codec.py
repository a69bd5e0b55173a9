"""An executable as JSON, without pickle. Decoding builds only containers, values and snugfit's own data classes.

A composite value is a list that begins with its kind. An object goes once into a table, and is then known by its row:

    (Slot("input", 0, "x"), 2)    ->    ["snugfit.ir.attributes.Slot", "input", 0, "x"],    ["tuple", ["row", 0], 2]

The table starts with the `given` objects, which both sides already have.
"""

import enum
import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import sympy
import torch

from snugfit import _torch
from snugfit.capture.tape.stand_in import Metadata, metadata
from snugfit.ir.spec import Spec

_KINDS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: (lambda *items, kind=kind: kind(items)) for kind in (list, tuple, frozenset, torch.Size)},
    "dict": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "complex": complex,
    "torch": lambda name: getattr(torch, name),
    "device": torch.device,
    "tensor": lambda spec, values: spec.empty({}).copy_(torch.tensor(values, dtype=spec.dtype).view(spec.shape)),
    "Symbol": lambda name, assumptions: sympy.Symbol(name, **assumptions),
    "Rational": sympy.Rational,
    "Float": sympy.Float,
    "sympy": lambda name, *args: _torch.size_function(name)(*args),
}


def encode(value: object, given: Sequence[object]) -> list[Any]:
    """The table, whose last row is the value. Raises `TypeError` if it holds anything else than data."""
    rows = {id(each): row for row, each in enumerate(given)}
    table: list[Any] = []
    alive = []  # so that no id is used twice

    def encoded(value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, np.generic):
            return value.item()
        if id(value) not in rows:
            kind, parts = _taken_apart(value)
            entry = [kind, *map(encoded, parts)]
            if kind in ("list", "tuple", "dict"):
                return entry
            table.append(entry)
            alive.append(value)
            rows[id(value)] = len(given) + len(table) - 1
        return ["row", rows[id(value)]]

    last = encoded(value)
    return [*table, last]


def decode(table: Sequence[Any], given: Sequence[object]) -> Any:
    rows = list(given)

    def decoded(entry: Any) -> Any:
        if type(entry) is not list:
            return entry
        kind, *parts = entry
        return rows[parts[0]] if kind == "row" else _maker(kind)(*map(decoded, parts))

    for entry in table:
        rows.append(decoded(entry))
    return rows[-1]


def _taken_apart(value: Any) -> tuple[str, Sequence[Any]]:
    kind = type(value)
    if kind in (list, tuple, frozenset, torch.Size):
        return kind.__name__, value
    if kind.__module__.startswith("snugfit."):
        name = f"{kind.__module__}.{kind.__name__}"
        if isinstance(value, enum.Enum | tuple):
            return name, value if isinstance(value, tuple) else [value.value]
        if is_dataclass(value):
            return name, [getattr(value, each.name) for each in fields(value) if each.init]
    match value:
        case Mapping():
            return "dict", [each for item in value.items() for each in item]
        case complex():
            return "complex", [value.real, value.imag]
        case torch.dtype() | torch.layout() | torch.memory_format():
            return "torch", [str(value).removeprefix("torch.")]
        case torch.device():
            return "device", [str(value)]
        case torch.Tensor():
            return "tensor", [Spec.of(value), value.tolist()]
        case sympy.Symbol():
            return "Symbol", [value.name, value.assumptions0]
        case sympy.Rational():
            return "Rational", [value.p, value.q]
        case sympy.Float():
            return "Float", [float(value)]
        case sympy.Basic() if value.args and _torch.size_function(kind.__name__) is kind:
            return "sympy", [kind.__name__, *value.args]
    raise TypeError(f"a {kind.__name__} is not data")


@functools.cache
def _maker(kind: str) -> Callable[..., Any]:
    if not kind.startswith("snugfit."):
        return _KINDS[kind]
    found = pkgutil.resolve_name(kind)
    if not (isinstance(found, type) and (is_dataclass(found) or issubclass(found, enum.Enum | tuple))):
        raise TypeError(f"{kind} is not data")
    if found is Metadata or not is_dataclass(found):
        return metadata if found is Metadata else found  # equal ones must be the same object
    names = [each.name for each in fields(found) if each.init]
    return lambda *values: found(**dict(zip(names, values, strict=True)))
