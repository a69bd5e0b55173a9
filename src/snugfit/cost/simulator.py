"""Walks a schedule and returns its memory timeline and its time. Its peak is the one that a plan promises."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import torch

from snugfit.cost.kernels import Costs
from snugfit.cost.resident import Resident
from snugfit.ir.nodes import COLLECTIVES, Primitive, first, is_random, slot_of, storage
from snugfit.ir.schedule import Phase, Schedule, Step

Workspace: TypeAlias = Callable[[Step, Costs], int]

_GENERATOR_BYTES = torch.Generator().get_state().nbytes  # the CPU's; a GPU's is far smaller
_DMA_OVERLAP = {"cpu": 0.85, "cuda": 1.0}  # the cores that compute also serve the disk


def total_bytes(resident: Resident, live: int = 0, gradients: int | None = None) -> int:
    """The memory in use at one moment. Every peak is the largest of some of these. By default all gradients exist."""
    return resident.always + (resident.gradients if gradients is None else gradients) + live


@dataclass(frozen=True)
class Timeline:
    """Each list has an entry for each step."""

    resident: Resident
    seconds: list[float]
    live: list[int]  # what the step graph itself holds at the step's worst moment, workspace included
    ready_gradients: list[int]  # the weights' gradients that are ready before it
    waiting: int  # held between forward and backward
    returned: int  # the outputs and the inputs' gradients, which outlive the step

    def memory(self, accumulating: bool) -> list[int]:
        """Total bytes at each step. When `accumulating`, every gradient exists from the start."""
        pairs = zip(self.live, self.ready_gradients, strict=True)
        return [total_bytes(self.resident, live, None if accumulating else ready) for live, ready in pairs]

    @property
    def optimizer_peak(self) -> int:
        return total_bytes(self.resident, self.resident.optimizer.temporaries + self.returned)

    @property
    def outside_peak(self) -> int:
        """The worse of the optimizer's step and of building a lazy weight, which comes before any optimizer state."""
        building = total_bytes(self.resident, self.resident.building, gradients=0) - self.resident.optimizer.state
        return max(self.optimizer_peak, building)

    def peak(self, accumulating: bool) -> int:
        return max(self.outside_peak, *self.memory(accumulating))


def simulate(schedule: Schedule, costs: Costs, resident: Resident, workspace: Workspace | None = None) -> Timeline:
    """Without a `workspace`, kernels' scratch memory is the cost model's estimate."""
    rng_states = _GENERATOR_BYTES * sum(map(is_random, schedule.recomputed))
    seconds, live, ready_gradients = [], [], []
    weight_gradients = input_gradients = waiting = returned = 0
    for step, step_seconds, worst, held in _walk(schedule, costs, workspace):
        if step.target is Primitive.GRAD_BUFFER:
            weight_gradients += costs.bytes(first(step.ops[0]))
        seconds.append(step_seconds)
        live.append(worst + input_gradients + rng_states)
        ready_gradients.append(weight_gradients)
        if step.target is Primitive.PAUSE:
            waiting = live[-1] - sum(map(costs.bytes, step.writes))
        for op in step.ops if step.target is Primitive.GRAD_READY else ():
            if slot_of(op).kind == "parameter":
                weight_gradients += costs.bytes(storage(first(op)))
            else:
                input_gradients += costs.bytes(storage(first(op)))
        returned = held + input_gradients
    return Timeline(resident, seconds, live, ready_gradients, waiting, returned)


def _walk(schedule: Schedule, costs: Costs, workspace: Workspace | None) -> Iterator[tuple[Step, float, int, int]]:
    """Each step with its time, the bytes held at its worst moment, and those held after it."""
    held, clock = 0, _Clock(costs)
    in_flight: dict[object, int] = {}  # the buffers of each bucket that has been started
    for step in schedule.steps:
        written = sum(map(costs.bytes, step.writes))
        if step.body:
            seconds, extra = loop_cost(step, costs, workspace)
        elif step.traffic and step.transfer:
            seconds, extra = clock.transfer(step), 0
        elif step.target in COLLECTIVES:
            seconds, extra = clock.transfer(step), 0 if step.phase is Phase.WAIT else costs.workspace(step)
        else:
            seconds, extra = costs.step_seconds(step), workspace(step, costs) if workspace else costs.workspace(step)
        worst = held + extra + (0 if step.in_place else written)
        held += written - sum(map(costs.bytes, step.frees))
        if (traffic := step.traffic) is not None:
            worst += traffic.borrows + max(traffic.holds, 0)
            held, seconds = held + traffic.holds, seconds + traffic.stalls
        clock.now += seconds
        if step.phase is Phase.START:
            held += in_flight.setdefault(step.transfer or step.ops[0], extra)
        elif step.phase is Phase.WAIT:
            held -= in_flight.pop(step.transfer or step.ops[0])
        yield step, seconds, worst, held


def loop_cost(step: Step, costs: Costs, workspace: Workspace | None = None) -> tuple[float, int]:
    """Its time, and what it holds beside its results. Many schedules share a loop, so the answer is cached."""
    key = step.target, step.chunk, step.phase, workspace
    if key not in costs.loops:
        assert step.body
        _, seconds, worst, _ = zip(*_walk(step.body, costs.in_chunk(step.chunk), workspace), strict=True)
        zeroing = sum(map(costs.memory_seconds, itertools.compress(step.writes, step.target.sums)))
        costs.loops[key] = step.chunks(costs.sizes) * sum(seconds) + zeroing, max(worst)
    return costs.loops[key]


class _Clock:
    """The device's time, beside that of each link, to a space or along an axis, which carries one thing at a time."""

    def __init__(self, costs: Costs) -> None:
        self.now, self._costs = 0.0, costs
        self._free_at: dict[int | str, float] = {}
        self._arrivals: dict[object, float] = {}

    def transfer(self, step: Step) -> float:
        """How long a step of collectives, or of a load or a store, stalls the device."""
        busy, key, device = 0.0, step.transfer or step.ops[0], self._costs.device
        if step.phase is not Phase.WAIT:
            overlap = _DMA_OVERLAP[device.type] if step.transfer else device.overlap
            local, links = self._costs.transfer_seconds(step)
            busy = local + (1 - overlap) * sum(links.values())
            for axis, seconds in links.items():
                self._free_at[axis] = max(self._free_at.get(axis, 0.0), self.now + busy) + overlap * seconds
            self._arrivals[key] = max(self._free_at[axis] for axis in links)
        return busy if step.phase is Phase.START else max(self._arrivals.pop(key) - self.now, 0.0)
