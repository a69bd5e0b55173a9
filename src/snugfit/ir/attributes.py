"""All that a node carries beside its op and its arguments. Passes tell each other nothing in any other way."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Literal, NamedTuple, TypeAlias

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from snugfit.ir.spec import Spec

GatherKey: TypeAlias = tuple[str, int]  # a weight's name, and the number of one of its all-gathers


class Slot(NamedTuple):
    """Where a placeholder's tensor comes from: the `index`-th of its kind. A tuple, since each call hashes many."""

    kind: Literal["parameter", "buffer", "constant", "input", "tangent", "argument"]
    index: int  # type: ignore[assignment]
    name: str


class ParamComm(NamedTuple):
    """Marks a collective of a weight or of its gradient, and the casts and copies that go with it."""

    weight: str
    is_gradient: bool
    is_small: bool
    number: int  # among the marked ops of that weight


class UpdateCost(NamedTuple):
    """What the optimizer's step takes for one weight."""

    nbytes: int  # of the weight
    state: int
    temporaries: int
    seconds: float
    traffic: int  # the bytes that it reads and writes


@dataclass(slots=True)
class Attributes:
    # Where it comes from. A backward node has the origin of the forward op that it serves.
    module: str = ""  # the path of the module that ran it
    source: str = "<unknown>:0"  # the user's line
    checkpoint: tuple[int, ...] = ()  # the user's region: (1,) in the second, and (1, 0) in the first one inside that
    recompute: CheckpointPolicy | None = None  # what the user, or a pass, demands
    position: int = -1  # in forward. A placeholder has none
    backward: bool = False

    # What it is.
    spec: Spec | tuple[Spec | None, ...] | None = None  # a tuple for several results, with None for any but tensors
    slot: Slot | None = None  # of a placeholder
    no_grad: bool = False  # it was recorded with gradients off
    update_cost: UpdateCost | None = None  # of an update, if it were for all of its weight

    # What passes have decided.
    snapshot: bool = False  # it copies a placeholder before that is changed, so it is never moved or repeated
    unfused: bool = False  # it stays out of fused segments, so that it can run in place
    split_on: tuple[int, ...] = ()  # the axes of the mesh along which ranks compute different pieces of it
    displaced: bool = False  # it is a copy of an op from the other side of the pause, on its way into a loop
    param_comm: ParamComm | None = None  # so it may be prefetched or put off
    relaid: bool = False  # an argument's strides are not those that it was captured with
    orders: Mapping[int, tuple[int, ...]] | None = None  # by result, the order of dims that generated code enforces
    tuned: bool = False  # a matmul for which the faster library is chosen

    def copy(self) -> "Attributes":
        return Attributes(*_ALL_FIELDS(self))  # several times faster than `dataclasses.replace`

    def origin(self) -> "Attributes":
        """For a new node that comes from the same place."""
        return Attributes(self.module, self.source, self.checkpoint, self.recompute, self.position, self.backward)


_ALL_FIELDS = operator.attrgetter(*(each.name for each in fields(Attributes)))


def attrs(node: fx.Node) -> Attributes:
    return node.meta["snugfit"]  # type: ignore[no-any-return]


def attach(node: fx.Node, attributes: Attributes) -> fx.Node:
    node.meta["snugfit"] = attributes
    return node
