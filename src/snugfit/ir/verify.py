"""What must hold of a step graph between passes."""

import functools
from collections import Counter
from collections.abc import Iterator, Set

from torch import fx

from snugfit._torch import OpOverload, schema
from snugfit.ir.attributes import attrs
from snugfit.ir.nodes import Primitive, first, has_effect, is_backward, is_item, result_of, result_specs, slot_of, spec
from snugfit.ir.sizes import names_in
from snugfit.ir.spec import Spec
from snugfit.ir.step import CHUNK, START, Loop, StepGraph


def verify(step: StepGraph) -> Iterator[str]:
    """A line for each fault."""
    yield from _graph_faults(step.graph, step.sizes.keys())
    if len(step.calls(Primitive.PAUSE)) != 1:
        yield "there is not exactly one pause"
        return
    for node in step.graph.nodes:
        if not is_backward(node) and any(map(is_backward, node.all_input_nodes)):
            yield f"{node} is in forward, and reads a result of backward"
    owners, ready = step.placeholders, [*step.calls(Primitive.GRAD_READY), *step.calls(Primitive.UPDATE)]
    yield from (f"{slot.name} has {n} gradients" for slot, n in Counter(map(slot_of, ready)).items() if n > 1)
    for node in ready:
        gradient, owner = spec(first(node)).at(step.sizes), spec(owners[slot_of(node)]).at(step.sizes)
        if slot_of(node).kind != "constant" and (gradient.shape, gradient.dtype) != (owner.shape, owner.dtype):
            yield f"the gradient of {slot_of(node).name} has another shape or dtype"


def _graph_faults(graph: fx.Graph, symbols: Set[str]) -> Iterator[str]:
    earlier: set[fx.Node] = set()
    for node in graph.nodes:
        if not earlier.issuperset(node.all_input_nodes):
            yield f"{node} reads a node that is later, or in another graph"
        earlier.add(node)
        if (node.op == "placeholder") != (attrs(node).slot is not None):
            yield f"{node} must have a slot if, and only if, it is a placeholder"
        if unbound := _symbols_in(result_specs(node)) - symbols:
            yield f"{node} has sizes without a bound: {sorted(unbound)}"
        if is_item(node) and result_specs(first(node))[result_of(node)[1]] != spec(node):
            yield f"{node} disagrees with its op about its spec"
        if isinstance(node.target, OpOverload) and schema(node.target).is_mutable and not has_effect(node):
            yield f"{node} changes a tensor in place, and may be removed as unused"
        if isinstance(node.target, Loop):
            yield from _graph_faults(node.target.body, symbols | {CHUNK.name, START.name})


@functools.lru_cache(maxsize=1 << 12)
def _symbols_in(specs: tuple[Spec | None, ...]) -> set[str]:
    return names_in(*(size for each in specs if each for size in each.shape + each.stride))
