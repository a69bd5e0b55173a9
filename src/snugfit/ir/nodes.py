"""What a node of a step graph is: a placeholder, an op, a view, or an item of an op with several results."""

import enum
import operator
from typing import Any, cast

import torch
from torch import fx

from snugfit import _torch
from snugfit._torch import OpOverload, schema
from snugfit.ir.attributes import GatherKey, Slot, attrs
from snugfit.ir.spec import Spec

aten = torch.ops.aten


class Primitive(enum.Enum):
    """The ops that snugfit adds to ATen's, with their arguments."""

    PAUSE = "pause"  # (outputs): returns to the caller, and resumes with the outputs' gradients
    GRAD_READY = "grad_ready"  # (gradient, slot): gives a finished gradient to autograd
    GRAD_BUFFER = "buffer"  # (weight, slot): what a loop adds that weight's gradient to. It is `.grad` if it can be
    UPDATE = "update"  # (gradient, slot): steps the optimizer on that weight, and may overwrite the gradient
    UPDATE_ROWS = "update_rows"  # (piece of a gradient, slot, start): the same for some of its rows
    TOTAL_NORM = "total_norm"  # (): all gradients have been measured, and no update may come before it
    TAKE = "take"  # (tensor, dim, outer, whole, start, count, order): a piece of a dim
    PUT = "put"  # (tensor, piece, dim, outer, whole, start, count): the reverse, in place
    LOAD = "load"  # these two are only in schedules, whose steps say what travels
    STORE = "store"
    # Each of these converts one tensor along one axis of a mesh. `Collectives` has their keywords.
    ALL_GATHER = "all_gather"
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


COLLECTIVES = {Primitive.ALL_GATHER, Primitive.ALL_REDUCE, Primitive.REDUCE_SCATTER, Primitive.ALL_TO_ALL}
REDISTRIBUTIONS = COLLECTIVES | {Primitive.OWN_SHARD, Primitive.OWN_TERM}
UPDATES = {Primitive.UPDATE, Primitive.UPDATE_ROWS}
GRADIENT_SINKS = UPDATES | {Primitive.GRAD_READY}
ADDRESSES_STORAGE = (aten.as_strided.default, aten.as_strided_scatter.default)


def spec(node: fx.Node) -> Spec:
    found = attrs(node).spec
    assert isinstance(found, Spec), f"{node} is not one tensor"
    return found


def result_specs(node: fx.Node) -> tuple[Spec | None, ...]:
    found = attrs(node).spec
    return found if isinstance(found, tuple) else (found,)


def is_weight(node: fx.Node) -> bool:
    return node.op == "placeholder" and slot_of(node).kind == "parameter"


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
    return node.op == "call_function" and (attrs(node).spec is None or node.target is Primitive.PAUSE)


def is_backward(node: fx.Node) -> bool:
    return attrs(node).backward


def operands(node: fx.Node) -> list[fx.Node]:
    """The node's tensor arguments in order, with repeats."""
    found: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), found.append)
    return found


def results(node: fx.Node) -> list[fx.Node | None]:
    """The node that names each of an op's results."""
    if not isinstance(attrs(node).spec, tuple):
        return [node if attrs(node).spec else None]
    items = {item.args[1]: item for item in node.users}
    return [items.get(index) for index in range(len(result_specs(node)))]


def first(node: fx.Node) -> fx.Node:
    """The first argument: what a view is a view of, or an item an item of."""
    argument = node.args[0]
    assert isinstance(argument, fx.Node)
    return argument


def result_of(value: fx.Node) -> tuple[fx.Node, int]:
    """The node that a value is a result of, and which of its results it is."""
    return (first(value), cast(int, value.args[1])) if is_item(value) else (value, 0)


def slot_of(node: fx.Node) -> Slot:
    """The slot that fills a placeholder, or whose gradient a node such as `GRAD_READY` is about."""
    return attrs(node).slot or cast(Slot, node.args[1])


def gather_key(op: fx.Node) -> GatherKey | None:
    """Of a weight's all-gather."""
    comm = attrs(op).param_comm
    return (comm.weight, comm.number) if comm and not comm.is_gradient and op.target is Primitive.ALL_GATHER else None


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
    if node.target in REDISTRIBUTIONS:
        return {"self": node.args[0], **node.kwargs}
    assert isinstance(node.target, OpOverload)
    formals = schema(node.target).arguments
    given = dict(zip((formal.name for formal in formals), node.args, strict=False)) | dict(node.kwargs)
    return given | {formal.name: formal.default_value for formal in formals if formal.name not in given}


def family(node: fx.Node) -> Any:
    """The op without its overload, such as `aten.add` for `aten.add.Tensor`."""
    return getattr(node.target, "overloadpacket", node.target)
