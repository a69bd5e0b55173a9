"""Finds what can leave the device in one schedule, and when.

A tensor is needed only at the steps that use it. In each gap between two of those it can be away:

    step           0 1 2 3 4 5 6 7 8 9
    activation       w r . . . . r           stored after 2, loaded for 7
    weight         . r . . . . . r u .       loaded for 1 and for 7, stored after its update
    its state      . . . . . . . . u .

One more step stands for the time between two calls.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import fx

from snugfit.cost.kernels import Costs
from snugfit.ir.nodes import Primitive, aten, first, is_weight, slot_of, spec, storage
from snugfit.ir.offload import Kind
from snugfit.ir.schedule import LiveRange, Phase, Schedule, Step
from snugfit.offload.streaming import padding, updated_in_rows
from snugfit.offload.terms import Terms
from snugfit.spaces.extent import PAGE

LEAST_BYTES = PAGE  # of a tensor that is worth moving


class Gap(NamedTuple):
    """A run of steps. The one before it and the one at its stop use the tensor, if it exists then."""

    start: int
    stop: int


@dataclass(eq=False)
class Stay:
    """One life of a tensor, in a schedule that offloads nothing."""

    kind: Kind
    value: fx.Node  # for optimizer state, the weight
    sizes: Sequence[int]  # of its tensors
    nbytes: int  # that those take on the device
    padding: int  # and beside that once they are loaded
    life: Gap
    uses: list[int]
    changes: frozenset[int] = frozenset()  # the uses after which it must be stored
    used_up_by: fx.Node | None = None  # the update on the host that it is the gradient for
    gaps: list[Gap] = field(default_factory=list)


@dataclass(eq=False)
class Movable:
    """What leaves together: a weight goes with its casts, which are then loaded and not computed."""

    stays: list[Stay]
    name: str = ""  # of the weight, if it has a home
    streamed_at: Sequence[int] = ()  # the steps that read it in pieces, or update it so

    @property
    def kind(self) -> Kind:
        return self.stays[0].kind

    @property
    def casts(self) -> dict[torch.dtype, int]:
        """With their bytes."""
        return {spec(each.value).dtype: each.sizes[0] for each in self.stays if each.kind == "cast"}


def is_weight_cast(op: fx.Node) -> bool:
    """To fewer bits, as under autocast."""
    if op.target is not aten._to_copy.default or not is_weight(first(op)):
        return False
    cast, weight = spec(op), spec(first(op))
    return cast.dtype.itemsize < weight.dtype.itemsize and (cast.stride, cast.device) == (weight.stride, weight.device)


def weights_kept_by(step: Step) -> list[fx.Node]:
    """On the device: those that it returns or changes. A call may never be resumed to store them."""
    changed = [storage(first(step.ops[0]))] if step.target is aten.copy_.default else []
    return list(filter(is_weight, step.reads if step.target is Primitive.PAUSE else changed))


class Movables:
    def __init__(self, schedule: Schedule, graph: fx.Graph, costs: Costs, terms: Terms) -> None:
        self._steps, self._costs, self._terms = schedule.steps, costs, terms
        self._nodes = {slot_of(node).name: node for node in graph.find_nodes(op="placeholder") if is_weight(node)}
        self._reads, self._updates = defaultdict[fx.Node, set[int]](set), defaultdict[fx.Node, set[int]](set)
        self._updates_in_rows: dict[fx.Node, int] = {}
        self._staying: set[fx.Node] = set()
        for index, step in enumerate(schedule.steps):
            self._note_weights(index, step)
        self._casts = defaultdict[fx.Node, list[LiveRange]](list)
        gradients = {storage(first(op)) for step in self._steps if step.target is Primitive.UPDATE for op in step.ops}
        self.temporaries: list[Movable] = []
        for life in filter(self._is_the_graphs_own, schedule.live_ranges()):
            if self._is_travelling_cast(life):
                self._casts[first(life.value)].append(life)
            elif self._steps[life.reads[-1]].phase is Phase.ON_HOST:
                self.temporaries.append(Movable([self._sent_to_its_update(life)]))
            elif costs.bytes(life.value) >= LEAST_BYTES:
                stay = self._stay("gradient" if life.value in gradients else "activation", life, [life.start])
                self.temporaries += [Movable([stay])] * bool(stay.gaps)

    def state(self) -> Iterator[Movable]:
        for name, weight in self._nodes.items():
            sizes = self._terms.weights[name].state
            if sum(sizes) >= LEAST_BYTES or (sizes and name in self._terms.fixed.state):
                stay = self._at_home("state", weight, sizes, self._updates[weight], self._updates[weight])
                yield Movable([stay], name, self._in_rows(weight))

    def weights(self, streamed: Mapping[fx.Node, Sequence[int]]) -> Iterator[Movable]:
        """`streamed` has the steps that read each in pieces."""
        for name, weight in self._nodes.items():
            if not self.may_leave(weight):
                continue
            casts, changes = self._casts[weight], self._updates[weight]
            uses = self._reads[weight] - {*streamed.get(weight, ()), *(life.start for life in casts)} | changes
            stay = self._at_home("weight", weight, [spec(weight).nbytes(self._costs.sizes)], uses, changes)
            streamed_at = sorted({*streamed.get(weight, ()), *self._in_rows(weight)})
            yield Movable([stay, *(self._stay("cast", life, []) for life in casts)], name, streamed_at)

    def may_leave(self, weight: fx.Node) -> bool:
        name = slot_of(weight).name
        is_large = self._costs.bytes(weight) >= LEAST_BYTES or name in self._terms.fixed.weights
        return self._terms.weights[name].may_leave and is_large and weight not in self._staying

    def _note_weights(self, index: int, step: Step) -> None:
        for weight in filter(is_weight, () if step.target is Primitive.GRAD_BUFFER else step.reads):
            self._reads[weight].add(index)
        self._staying.update(weights_kept_by(step))
        if step.target is Primitive.UPDATE and step.phase is Phase.NOW:
            for op in step.ops:
                self._updates[self._nodes[slot_of(op).name]].add(index)
        elif name := updated_in_rows(step):
            self._updates_in_rows[self._nodes[name]] = index

    def _in_rows(self, weight: fx.Node) -> list[int]:
        return [self._updates_in_rows[weight]] if weight in self._updates_in_rows else []

    def _is_the_graphs_own(self, life: LiveRange) -> bool:
        """Dropping what the caller or autograd holds would free nothing."""
        users = (self._steps[index].target for index in (life.start, *life.reads))
        is_shared = any(target in (Primitive.PAUSE, Primitive.GRAD_READY) for target in users)
        return bool(life.reads) and not is_shared and spec(life.value).device == self._terms.device

    def _is_travelling_cast(self, life: LiveRange) -> bool:
        is_cast = self._terms.keeps_casts and not self._steps[life.start].fused and is_weight_cast(life.value)
        return is_cast and self.may_leave(first(life.value))

    def _stay(self, kind: Kind, life: LiveRange, made_at: list[int]) -> Stay:
        value, costs = life.value, self._costs
        sizes, steps = [spec(value).nbytes(costs.sizes)], Gap(life.start, life.stop + 1)
        return self._with_gaps(
            Stay(kind, value, sizes, costs.bytes(value), padding(costs), steps, made_at + life.reads)
        )

    def _sent_to_its_update(self, life: LiveRange) -> Stay:
        stay = self._stay("gradient", replace(life, reads=life.reads[:-1]), [life.start])
        stay.used_up_by = next(op for op in self._steps[life.stop].ops if storage(first(op)) is life.value)
        return stay

    def _at_home(self, kind: Kind, weight: fx.Node, sizes: Sequence[int], uses: set[int], changes: set[int]) -> Stay:
        nbytes, extra = sum(map(self._costs.device.allocated, sizes)), len(sizes) * padding(self._costs)
        life = Gap(0, len(self._steps) + 1)
        return self._with_gaps(Stay(kind, weight, sizes, nbytes, extra, life, sorted(uses), frozenset(changes)))

    def _with_gaps(self, stay: Stay) -> Stay:
        """A collective has its tensors in use until it is waited for."""
        edges = [stay.life.start - 1, *stay.uses, stay.life.stop]
        phases = [self._steps[use].phase for use in stay.uses]
        in_flight = itertools.accumulate(((each is Phase.START) - (each is Phase.WAIT) for each in phases), initial=0)
        for at, ((before, after), is_in_flight) in enumerate(zip(itertools.pairwise(edges), in_flight, strict=True)):
            needs_a_load = at == 0 and stay.kind in ("weight", "cast", "state")
            if (after > before + 1 and not is_in_flight) or needs_a_load:
                stay.gaps.append(Gap(before + 1, after))
        return stay
