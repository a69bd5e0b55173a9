"""Where tensors live when they are off the device, and the transfers that a schedule has for them."""

import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import fx

from snugfit.ir.attributes import Attributes, attach
from snugfit.ir.nodes import Primitive, slot_of

Kind: TypeAlias = Literal["activation", "gradient", "weight", "cast", "state"]


class Space(enum.Enum):
    HOST = "host"
    DISK = "disk"


@dataclass(frozen=True)
class Homes:
    """What is off the device between steps, by the weights' names."""

    weights: Mapping[str, Space] = field(default_factory=dict)
    state: Mapping[str, Space] = field(default_factory=dict)  # the optimizer's
    casts: Mapping[str, tuple[torch.dtype, ...]] = field(default_factory=dict)  # kept beside a weight, for autocast

    def __bool__(self) -> bool:
        return bool(self.weights or self.state)

    def of(self, name: str) -> tuple[object, ...]:
        return self.weights.get(name), self.state.get(name), self.casts.get(name)


@dataclass(frozen=True)
class Footprint:
    """All that a plan puts in the spaces."""

    homes: Homes = field(default_factory=Homes)
    at_home: Mapping[Space, int] = field(default_factory=dict)  # bytes
    spilled: Mapping[Space, int] = field(default_factory=dict)  # by one call
    by_kind: Mapping[tuple[Space, Kind], int] = field(default_factory=dict)
    in_checkpoint: int = 0  # the bytes of frozen weights that need no room

    def __bool__(self) -> bool:
        return bool(self.homes or self.spilled)

    def bytes_in(self, space: Space) -> int:
        return self.at_home.get(space, 0) + self.spilled.get(space, 0)


@dataclass(frozen=True, eq=False)
class Transfer:
    """One load or store. Like a collective, it has a step that starts it and one that waits for it."""

    kind: Kind
    value: fx.Node  # for optimizer state, the weight
    key: str | int  # a weight's name, or the number of a spilled tensor
    space: Space
    nbytes: int
    lane: str  # which carries one transfer after another
    seconds: float


class Traffic(NamedTuple):
    """What offloading adds to a step."""

    transfer: Transfer | None = None
    holds: int = 0  # bytes that belong to no value of the graph, and are taken before the step or freed after it
    borrows: int = 0  # and those of the pieces in which it reads a tensor at its home
    stalls: float = 0.0  # the seconds for which it waits for those
    reads: int = 0  # the bytes of all of them
    writes: int = 0


def gradient_number(update: fx.Node) -> int:
    """Under which its gradient is spilled, if it runs on the host."""
    return ~slot_of(update).index


@functools.cache
def marker(direction: Primitive, backward: bool) -> fx.Node:
    """The op of a transfer's steps. Transfers are added to a finished schedule, and so are in no graph."""
    return attach(fx.Graph().call_function(direction), Attributes(backward=backward))
