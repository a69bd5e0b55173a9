"""A training step as one graph, and the loops that a graph may contain."""

from dataclasses import dataclass

from torch import fx

from snugfit.ir.attributes import Slot, attrs
from snugfit.ir.nodes import Primitive, slot_of, spec
from snugfit.ir.sizes import Size, Sizes, symbol
from snugfit.ir.spec import Spec

GLOBAL_BATCH = symbol("global_batch")  # on a mesh, the rows of all ranks together
CHUNK = symbol("chunk")  # inside a loop, the size of the current chunk
START = symbol("start")  # and where it starts
SYMBOL_NAMES = tuple(map(str, (GLOBAL_BATCH, CHUNK, START)))
_LARGE = 4500  # nodes, as in a transformer of about 20 layers


@dataclass(frozen=True)
class StepGraph:
    """Forward, a pause that returns the outputs and receives their gradients, and backward.

    The graph is functional, apart from the `copy_` nodes that write changed buffers back.
    """

    graph: fx.Graph
    sizes: Sizes  # each symbol's upper bound

    @property
    def pause(self) -> fx.Node:
        (node,) = self.calls(Primitive.PAUSE)
        return node

    @property
    def has_backward(self) -> bool:
        return bool(self.calls(Primitive.GRAD_READY) or self.calls(Primitive.UPDATE))

    @property
    def is_large(self) -> bool:
        """Whether the search should trade a little of a plan's speed for much of its own time."""
        return len(self.graph.nodes) > _LARGE

    @property
    def outputs(self) -> list[fx.Node]:
        return list(self.pause.args)  # type: ignore[arg-type]

    @property
    def placeholders(self) -> dict[Slot, fx.Node]:
        return {slot_of(node): node for node in self.graph.find_nodes(op="placeholder")}

    def calls(self, target: object) -> list[fx.Node]:
        return self.graph.find_nodes(op="call_function", target=target)  # type: ignore[arg-type, no-any-return]

    def outline(self) -> list[str]:
        """A line for each node, equal on two ranks exactly when their graphs are."""
        numbers = {node: number for number, node in enumerate(self.graph.nodes)}
        return [_outline(node, numbers) for node in numbers]


@dataclass(frozen=True, eq=False)
class Loop:
    """An op that runs `body` once for each chunk of a factor of size `extent`.

    The body's placeholders are the node's arguments and then its results, which the body fills or adds to. A loop over
    the rows of a weight has no results.
    """

    body: fx.Graph
    extent: Size
    sums: tuple[bool, ...]  # which results are added to, and so start as zeros
    widest: Spec  # of the tensors that exist only in chunks
    __name__ = "loop"

    def __call__(self) -> None:
        raise AssertionError("fx wants callable targets, but only generated code runs a graph")


def update_in(op: fx.Node) -> fx.Node | None:
    """The node that updates a weight: the op itself, or one in its loop."""
    if isinstance(op.target, Loop):
        return next(iter(op.target.body.find_nodes(op="call_function", target=Primitive.UPDATE_ROWS)), None)
    return op if op.target is Primitive.UPDATE else None


def _outline(node: fx.Node, numbers: dict[fx.Node, int]) -> str:
    if node.op == "placeholder":
        return f"{slot_of(node).name} of shape {list(spec(node).shape)} and {spec(node).dtype}"
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: f"#{numbers[operand]}")
    options = {name: value for name, value in kwargs.items() if name != "device"}
    return f"{node.target.__name__}{args}{options or ''} in {attrs(node).module or 'the model'}"  # type: ignore[union-attr]
