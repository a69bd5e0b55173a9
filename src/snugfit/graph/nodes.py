"""What a node of a step graph is.

A node is a placeholder, an op, a view of another node, or an item picked from an op with several results. Its `meta`
holds:

    spec        a `Spec`, a tuple of them (with `None` for results that are no tensors), or `None`
    slot        placeholders only: the `Slot` that is filled in on each call
    module      the path of the module that ran it
    source      the user's line, as "file:number"
    checkpoint  the user's region: () outside any, (1,) in the second, (1, 0) in the first one inside that
    recompute   inside a region, the `CheckpointPolicy` that the user gave it
    position    its place in forward. A backward node has the position, module and source of the op it serves
    backward    whether it runs in backward

Passes may also set:

    snapshot    it copies a placeholder before that is changed, so it is never moved or repeated
    unfused     it stays out of fused segments, so that it can run in place
    split_on    the axes of the mesh along which ranks compute different pieces of it
    displaced   it is a copy of an op from the other side of the pause, on its way into a loop
    traffic     it carries a weight or a gradient between ranks, and may be moved
    relaid      an argument's strides are not those that it was captured with
    orders      the order of dims in memory that generated code must make sure of, for each result by its index
    tuned       a matrix product for which the faster library is chosen
"""

import enum
import operator
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import fx

from snugfit import _torch
from snugfit._torch import OpOverload, schema
from snugfit.graph.spec import Spec

aten = torch.ops.aten

ORIGIN = ("module", "source", "checkpoint", "recompute", "position", "backward")


class Slot(NamedTuple):
    """Where a placeholder's tensor comes from: the `index`-th of its kind. A tuple, since each call hashes many."""

    kind: Literal["parameter", "buffer", "constant", "input", "tangent", "argument"]
    index: int  # type: ignore[assignment]
    name: str


class Primitive(enum.Enum):
    """The ops that snugfit adds to ATen's, with their arguments."""

    PAUSE = "pause"  # (outputs): returns to the caller, and resumes with the outputs' gradients
    HAND_OVER = "hand_over"  # (gradient, slot): gives a finished gradient to autograd
    TAKE = "take"  # (tensor, dim, outer, whole, start, count, order): a piece of a dim
    PUT = "put"  # (tensor, piece, dim, outer, whole, start, count): the reverse, in place
    # Each of these converts one tensor along one axis of a mesh. `Collectives` has their keywords.
    GATHER = "gather"
    ALL_REDUCE = "all_reduce"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"
    OWN_SHARD = "own_shard"
    OWN_TERM = "own_term"

    def __call__(self) -> None:
        raise AssertionError("fx wants callable targets, but only generated code runs a graph")

    @property
    def __name__(self) -> str:
        return str(self.value)


COLLECTIVES = {Primitive.GATHER, Primitive.ALL_REDUCE, Primitive.REDUCE_SCATTER, Primitive.ALL_TO_ALL}
CONVERSIONS = COLLECTIVES | {Primitive.OWN_SHARD, Primitive.OWN_TERM}
CONVOLUTIONS = (aten.convolution, aten.convolution_backward)
ADDRESSES_STORAGE = (aten.as_strided.default, aten.as_strided_scatter.default)

# The ops that a schedule may run on the memory of their first argument, if that is dead after them.
IN_PLACE: dict[Any, OpOverload] = {
    aten.add.Tensor: aten.add_.Tensor,
    aten.mul.Tensor: aten.mul_.Tensor,
    aten.div.Tensor: aten.div_.Tensor,
    aten.copy.default: aten.copy_.default,
    aten.index_add.default: aten.index_add_.default,
}


def spec(node: fx.Node) -> Spec:
    found = node.meta["spec"]
    assert isinstance(found, Spec), f"{node} is not one tensor"
    return found


def result_specs(node: fx.Node) -> tuple[Spec | None, ...]:
    found = node.meta["spec"]
    return found if isinstance(found, tuple) else (found,)


def is_weight(node: fx.Node) -> bool:
    return node.op == "placeholder" and node.meta["slot"].kind == "parameter"


def is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem


def is_view(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.is_view


def is_op(node: fx.Node) -> bool:
    """Whether the node does work. Views and items only give a name to memory that exists."""
    return node.op == "call_function" and not is_view(node) and not is_item(node)


def is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_random(node: fx.Node) -> bool:
    return _torch.is_random(node.target) and bool(arguments(node).get("dropout_p", 1))


def has_effect(node: fx.Node) -> bool:
    """Whether the node matters even if nothing uses its result."""
    return node.op == "call_function" and (node.meta["spec"] is None or node.target is Primitive.PAUSE)


def is_backward(node: fx.Node) -> bool:
    return bool(node.meta.get("backward"))


def operands(node: fx.Node) -> list[fx.Node]:
    """The node's tensor arguments in order, with repeats."""
    found: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), found.append)
    return found


def results(node: fx.Node) -> list[fx.Node | None]:
    """The node that names each of an op's results."""
    if not isinstance(node.meta["spec"], tuple):
        return [node if node.meta["spec"] else None]
    items = {item.args[1]: item for item in node.users}
    return [items.get(index) for index in range(len(node.meta["spec"]))]


def first(node: fx.Node) -> fx.Node:
    """The first argument: what a view is a view of, or an item an item of."""
    argument = node.args[0]
    assert isinstance(argument, fx.Node)
    return argument


def result_of(value: fx.Node) -> tuple[fx.Node, int]:
    """The node that a value is a result of, and which of its results it is."""
    return (first(value), cast(int, value.args[1])) if is_item(value) else (value, 0)


def slot_of(hand_over: fx.Node) -> Slot:
    """Whose gradient is handed over."""
    return cast(Slot, hand_over.args[1])


def storage(node: fx.Node) -> fx.Node:
    """The node that owns the memory behind this one."""
    while is_view(node):
        node = first(node)
    return node


def negates_lazily(node: fx.Node) -> bool:
    """Whether it is a view, such as a conjugate, that shows other values than its memory holds."""
    return is_view(node) and (family(node) in (aten._conj, aten._neg_view) or negates_lazily(first(node)))


def producer(node: fx.Node) -> fx.Node:
    """The op or placeholder that filled the memory behind this node."""
    return result_of(storage(node))[0]


def arguments(node: fx.Node) -> dict[str, Any]:
    """An op's arguments by name: those given, in order, and then the defaults."""
    if node.target in CONVERSIONS:
        return {"self": node.args[0], **node.kwargs}
    assert isinstance(node.target, OpOverload)
    formals = schema(node.target).arguments
    given = dict(zip((formal.name for formal in formals), node.args, strict=False)) | dict(node.kwargs)
    return given | {formal.name: formal.default_value for formal in formals if formal.name not in given}


def family(node: fx.Node) -> Any:
    """The op without its overload, such as `aten.add` for `aten.add.Tensor`."""
    return getattr(node.target, "overloadpacket", node.target)
