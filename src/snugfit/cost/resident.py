"""The memory that is there whatever the schedule: weights, gradients, optimizer state and inputs."""

from collections.abc import Collection
from dataclasses import dataclass

from snugfit.capture.call import CallForm
from snugfit.cost.kernels import Costs
from snugfit.cost.optimizer import MakeOptimizer, OptimizerCost, optimizer_cost
from snugfit.graph.nodes import spec
from snugfit.graph.step import StepGraph


@dataclass(frozen=True)
class Resident:
    weights: int  # with buffers and constants
    gradients: int
    inputs: int
    optimizer: OptimizerCost
    reserve: int

    @property
    def always(self) -> int:
        return self.weights + self.inputs + self.optimizer.state + self.reserve


def resident_memory(
    step: StepGraph, costs: Costs, form: CallForm, trained: Collection[str], optimizer: MakeOptimizer | None
) -> Resident:
    """`trained` names the parameters that have gradients and optimizer state."""
    placeholders = step.placeholders
    copies = [1 if each.dense else 2 for each in form.inputs]
    inputs = [costs.bytes(node) * copies[slot.index] for slot, node in placeholders.items() if slot.kind == "input"]
    weights = [costs.bytes(node) for slot, node in placeholders.items() if slot.kind != "input"]
    trainable = [node for slot, node in placeholders.items() if slot.kind == "parameter" and slot.name in trained]
    return Resident(
        weights=sum(weights),
        gradients=sum(map(costs.bytes, trainable)),
        inputs=sum(inputs),
        optimizer=optimizer_cost(optimizer, [spec(node) for node in trainable], costs.device),
        reserve=costs.device.reserve,
    )
