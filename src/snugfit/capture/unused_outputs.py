"""Keeps an output that the caller does not differentiate out of the gradients.

Eager skips the backward of such an output. One graph serves every choice of outputs, so here it runs on zeros, and
zero times the infinite slope of a metric like 0/0 is NaN. So wherever the gradient of some outputs meets that of
others, it passes a gate, which gives zeros unless one of its own outputs was used.

The gates are set through one more output, which the caller never sees. Its gradient has an entry for each gate.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from snugfit.graph.edit import descendants
from snugfit.graph.nodes import Primitive, Slot, result_of, slot_of
from snugfit.graph.step import StepGraph

Outputs: TypeAlias = frozenset[int]  # by their indices


class Gates:
    def __init__(self, outputs: Mapping[int, Tensor]) -> None:
        """`outputs` are the differentiable ones, with their autograd graph."""
        served = _outputs_served(outputs) if len(outputs) > 1 else {}
        meeting = {
            node: [child is not None and served[child] != own for child, _ in node.next_functions]
            for node, own in served.items()
        }
        self._gated = [(node, served[node], edges) for node, edges in meeting.items() if any(edges)]
        self.outputs: tuple[Outputs, ...] = tuple(dict.fromkeys(own for _, own, _ in self._gated))

    def install(self, settings: Tensor) -> None:
        """A gate is open if its entry of `settings` is above zero."""
        is_open = functools.cache(lambda gate: settings[gate] > 0)
        for node, outputs, edges in self._gated:
            node.register_hook(functools.partial(_gate, functools.partial(is_open, self.outputs.index(outputs)), edges))


def gradients_reached(step: StepGraph, has_gates: bool) -> dict[int, frozenset[Slot]]:
    """For each differentiable output, the gradients that depend on it. Ask before chunking, as a loop hides that."""
    hand_overs = set(step.calls(Primitive.HAND_OVER))
    tangents = {result_of(tangent)[1]: tangent for tangent in step.pause.users}
    if has_gates:
        del tangents[len(step.outputs) - 1]
    # A gradient that depends on no tangent, as a custom backward may give, belongs to every output.
    constant = hand_overs - descendants(tangents.values())
    return {
        index: frozenset(map(slot_of, descendants([tangent]) & hand_overs | constant))
        for index, tangent in tangents.items()
    }


def _gate(
    is_open: Callable[[], Tensor], edges: Sequence[bool], gradients: Sequence[Tensor | None], _: object
) -> tuple[Tensor | None, ...]:
    return tuple(
        torch.where(is_open().to(gradient.device), gradient, 0) if is_gated and gradient is not None else gradient
        for gradient, is_gated in zip(gradients, edges, strict=True)
    )


def _outputs_served(outputs: Mapping[int, Tensor]) -> dict[Node, Outputs]:
    """For each autograd node, the outputs whose backward runs it."""
    served: dict[Node, Outputs] = defaultdict(frozenset)
    for index, output in outputs.items():
        served[get_gradient_edge(output).node] |= {index}
    parents, pending = Counter[Node](), list(served)
    while pending:
        for child in _children(pending.pop()):
            if not parents[child] and child not in served:
                pending.append(child)
            parents[child] += 1
    ready = [node for node in served if not parents[node]]
    while ready:
        node = ready.pop()
        for child in _children(node):
            served[child] |= served[node]
            parents[child] -= 1
            if not parents[child]:
                ready.append(child)
    return served


def _children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]
