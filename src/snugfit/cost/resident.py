"""The memory that is there whatever the schedule: weights, gradients, optimizer state and inputs."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from snugfit.capture.call import CallForm
from snugfit.cost.device import Device
from snugfit.cost.kernels import Costs
from snugfit.cost.optimizer import OptimizerCost, OptimizerProfile
from snugfit.graph.nodes import spec
from snugfit.graph.spec import Spec
from snugfit.graph.step import StepGraph


@dataclass(frozen=True)
class Resident:
    weights: int  # with buffers and constants
    gradients: int
    inputs: int
    optimizer: OptimizerCost
    reserve: int
    building: int = 0  # the largest lazy weight that is sharded, which may exist whole while its shard is cut

    @property
    def always(self) -> int:
        return self.weights + self.inputs + self.optimizer.state + self.reserve


class Training(NamedTuple):
    """What a byte of a trainable weight brings with it."""

    bytes: float  # of gradient and optimizer state
    seconds: float  # in the optimizer's step


def training_cost(optimizer: OptimizerProfile, device: Device) -> Training:
    cost = optimizer.cost(optimizer.wholes, replace(device, call_seconds=0.0))
    size = max(sum(optimizer.wholes[name].nbytes({}) for name in optimizer.trained), 1)
    return Training(1 + cost.state / size, cost.seconds / size)


def resident_memory(step: StepGraph, costs: Costs, form: CallForm, optimizer: OptimizerProfile) -> Resident:
    """Of one rank's step."""
    placeholders = step.placeholders
    copies = [1 if each.dense else 2 for each in form.inputs]
    inputs = [costs.bytes(node) * copies[slot.index] for slot, node in placeholders.items() if slot.kind == "input"]
    weights = [costs.bytes(node) for slot, node in placeholders.items() if slot.kind != "input"]
    trained = [
        node for slot, node in placeholders.items() if slot.kind == "parameter" and slot.name in optimizer.trained
    ]
    return Resident(
        weights=sum(weights),
        gradients=sum(map(costs.bytes, trained)),
        inputs=sum(inputs),
        optimizer=optimizer.cost(parameter_specs(step), costs.device),
        reserve=costs.device.reserve,
    )


def parameter_specs(step: StepGraph) -> dict[str, Spec]:
    return {
        slot.name: spec(node).at(step.sizes) for slot, node in step.placeholders.items() if slot.kind == "parameter"
    }
