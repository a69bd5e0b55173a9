"""Makes the optimizer's step a part of the graph, so that a gradient is a tensor like any other.

grad_ready(gradient, weight)   ->   update(gradient, weight)
"""

from collections.abc import Mapping

from snugfit.ir.attributes import Attributes, UpdateCost, attach, attrs
from snugfit.ir.edit import add_call
from snugfit.ir.nodes import Primitive, slot_of
from snugfit.ir.passes import Pass
from snugfit.ir.step import StepGraph


def putting_updates_in_graph(costs: Mapping[str, UpdateCost], needs_norm: bool) -> Pass:
    def put_updates_in_graph(step: StepGraph) -> None:
        graph = step.graph
        for ready in step.calls(Primitive.GRAD_READY):
            if slot_of(ready).kind == "parameter":
                with graph.inserting_before(ready):
                    update = attach(add_call(graph, Primitive.UPDATE, ready.args, None, ready), attrs(ready))
                attrs(update).update_cost = costs[slot_of(ready).name]
                graph.erase_node(ready)
        if needs_norm and step.calls(Primitive.UPDATE):
            attach(add_call(graph, Primitive.TOTAL_NORM, (), None, step.pause), Attributes(position=0, backward=True))

    return put_updates_in_graph
