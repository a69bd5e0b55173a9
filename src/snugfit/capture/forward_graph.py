"""Turns a recording of forward alone into an ordinary fx graph, which runs on the model's own attributes."""

from dataclasses import dataclass

import torch
from torch import fx

from snugfit import _torch
from snugfit.capture.recording import Recording
from snugfit.errors import CaptureError
from snugfit.graph.nodes import is_item, is_view


@dataclass(frozen=True, eq=False)
class Constant:
    """A call that gives a tensor which the model uses but does not register, so that the model need not change."""

    tensor: torch.Tensor
    __name__ = "constant"

    def __call__(self) -> torch.Tensor:
        return self.tensor


def forward_graph(recording: Recording) -> fx.Graph:
    """Weights become `get_attr` nodes, and take the origin of their first use. `meta["val"]` has each fake result."""
    _refuse_gradient_hooks(recording.graph)
    for node in reversed(recording.graph.nodes):  # autograd leaves many, where it saves tensors
        if (is_view(node) or is_item(node)) and not node.users and node not in recording.outputs:
            recording.graph.erase_node(node)

    graph, twins = fx.Graph(), dict[fx.Node, fx.Node]()
    calls = [node for node in recording.graph.nodes if node.op == "call_function"]
    outside = {"module": "", "source": calls[0].meta["source"] if calls else "<unknown>:0", "checkpoint": ()}
    for node in sorted(
        (n for n in recording.graph.nodes if n.op == "placeholder"), key=lambda n: n.meta["slot"].kind != "input"
    ):
        slot = node.meta["slot"]
        if slot.kind == "input":
            twins[node] = graph.placeholder(slot.name if slot.name.isidentifier() else "input")
        elif slot.kind == "constant":
            twins[node] = graph.call_function(Constant(recording.constants[slot.index]))
        else:
            twins[node] = graph.create_node("get_attr", slot.name)
        used_at = {key: min(node.users).meta[key] for key in ("module", "source")} if node.users else {}
        twins[node].meta.update(outside | (used_at if slot.kind != "input" else {}), val=node.meta["val"])
    for node in calls:
        twins[node] = graph.node_copy(node, twins.__getitem__)
    graph.output(fx.map_arg(recording.outputs, twins.__getitem__)).meta.update(outside)
    return graph


def _refuse_gradient_hooks(graph: fx.Graph) -> None:
    for node in graph.nodes:
        value, owner = node.meta["val"], getattr(node.target, "__self__", None)
        hooked = isinstance(value, torch.Tensor) and _torch.has_gradient_hooks(value)
        if hooked or getattr(owner, "__name__", "") == "BackwardHookFunction":
            raise CaptureError(
                f"{node.meta.get('source', 'an input')}: this tensor has a backward hook, which a graph of forward "
                "alone cannot keep. snugfit.compile, which captures backward too, does keep it"
            )
