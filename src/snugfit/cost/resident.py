"""The memory that is there whatever the schedule: weights, gradients, optimizer state and inputs."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from snugfit.capture.call import CallForm
from snugfit.cost.device import MIB, Device
from snugfit.cost.kernels import Costs
from snugfit.cost.optimizer import OptimizerCost, OptimizerProfile
from snugfit.ir.nodes import family, is_op, result_specs, spec
from snugfit.ir.spec import Spec
from snugfit.ir.step import StepGraph
from snugfit.ops.traits import MATMULS

_HEAP = 1 * MIB  # tensors rounded up to pages, their Python objects, and oneDNN's descriptors
_BLAS = 2 * MIB  # each thread's packed panels. oneDNN, which has the 16-bit products, uses torch's allocator
_GLOO = 4 * MIB  # its requests, and its threads' heaps
_NORM_SCALARS = 12  # the total norm, the loss's scale, and what follows from them
_SMALL_STEP, _RAMP = 16 * MIB, 16  # above that size, a byte of scratch comes with each 16 of tensors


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
    return Training((not optimizer.is_in_graph) + cost.state / size, cost.seconds / size)


def resident_memory(step: StepGraph, costs: Costs, form: CallForm, optimizer: OptimizerProfile) -> Resident:
    """Of one rank's step."""
    placeholders = step.placeholders
    copies = [1 if each.dense else 2 for each in form.inputs]
    inputs = [costs.bytes(node) * copies[slot.index] for slot, node in placeholders.items() if slot.kind == "input"]
    weights = [costs.bytes(node) for slot, node in placeholders.items() if slot.kind != "input"]
    trained = [
        node for slot, node in placeholders.items() if slot.kind == "parameter" and slot.name in optimizer.trained
    ]
    resident = Resident(
        weights=sum(weights),
        gradients=sum(map(costs.bytes, trained)),
        inputs=sum(inputs),
        optimizer=optimizer.cost(parameter_specs(step), costs.device),
        reserve=costs.device.reserve,
    )
    resident = replace(resident, reserve=resident.reserve + _library_scratch(step, costs, resident))
    if not optimizer.is_in_graph:
        return resident
    # The schedule then has the gradients and the optimizer's work, like any other tensors and ops.
    scalars = _NORM_SCALARS * costs.device.allocated(8 * costs.cluster.size)
    return replace(resident, gradients=0, optimizer=OptimizerCost(resident.optimizer.state + scalars))


def _library_scratch(step: StepGraph, costs: Costs, resident: Resident) -> int:
    """What a process on the CPU takes beside its tensors, which a container's limit counts and torch's allocator not.

    Kernels' workspace that does come from that allocator is measured. This cannot be, since the resident set never
    repeats exactly. The libraries touch only as much of their buffers as the operands fill, so a small step needs none.
    """
    if costs.device.type != "cpu":
        return 0
    ops = list(filter(is_op, step.graph.nodes))
    made = (each for op in ops for each in result_specs(op) if each)
    uses_blas = any(family(op) in MATMULS and spec(op).dtype.itemsize > 2 for op in ops)
    size = resident.always + resident.gradients + max((each.nbytes(costs.sizes) for each in made), default=0)
    most = _HEAP + _BLAS * torch.get_num_threads() * uses_blas + _GLOO * (costs.cluster.size > 1)
    return min(max(size - _SMALL_STEP, 0) // _RAMP, most)


def parameter_specs(step: StepGraph) -> dict[str, Spec]:
    return {
        slot.name: spec(node).at(step.sizes) for slot, node in step.placeholders.items() if slot.kind == "parameter"
    }
