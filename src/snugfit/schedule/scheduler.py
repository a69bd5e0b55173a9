"""From decisions to a schedule: the order of ops, the recomputation among them, fused segments, and frees."""

import itertools
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from torch import fx

from snugfit.cost.kernels import Costs
from snugfit.ir.attributes import attrs
from snugfit.ir.layers import repeated_layers
from snugfit.ir.nodes import UPDATES, Primitive, is_backward
from snugfit.ir.schedule import Call, Dataflow, Phase, Place, Schedule, Step
from snugfit.ir.step import Loop
from snugfit.remat.blocks import Blocks
from snugfit.remat.interleaving import Recomputer
from snugfit.remat.min_cut import recomputation_choices
from snugfit.remat.nested import NestedRemat
from snugfit.schedule.fusion import fuse, is_fusable
from snugfit.schedule.gradients import GradientPolicy, GradientSinks
from snugfit.schedule.liveness import Liveness
from snugfit.schedule.prefetch import prefetch

_BODY_PRICES = (3,)  # at which a loop recomputes only what a fused kernel can make on the way


@dataclass(frozen=True)
class Decisions:
    """All that the search chooses for one graph."""

    blocks: Blocks
    recomputed: frozenset[fx.Node]
    chunks: Mapping[fx.Node, int]  # each loop's largest chunk
    repeating: frozenset[int] = frozenset()  # the blocks that recompute a cheap result for each distant reader
    prefetch_depth: Mapping[int, float] = field(default_factory=dict)  # by block, in layers
    depths: Mapping[int, int] = field(default_factory=dict)  # by block, under nested remat
    drops_skips: bool = False  # under nested remat, a tensor is freed between two readers that are far apart
    gradients: GradientPolicy = field(default_factory=GradientPolicy)
    prompt: frozenset[int] = frozenset()  # the blocks that update each weight at once, and not their layer's together


class Scheduler:
    """Makes the schedules of one graph."""

    def __init__(
        self,
        graph: fx.Graph,
        costs: Costs,
        fusing: bool,
        variant: str = "",
        is_large: bool = False,
        unfused: Container[fx.Node] = (),
    ) -> None:
        """For a large graph fewer options are tried."""
        self.graph, self.is_large = graph, is_large
        self.flow, self.costs, self.variant = Dataflow(graph), costs, variant
        self.fusable = {op for op in self.flow.ops if is_fusable(op) and op not in unfused} if fusing else set()
        self.has_param_comm = any(attrs(op).param_comm for op in self.flow.ops)
        self._fusing, self._layers = fusing, repeated_layers(graph)
        self._liveness = Liveness(self.flow, costs, self.fusable)
        self.sinks = GradientSinks(graph, self.flow, costs)
        self._bodies: dict[tuple[Loop, int], Schedule] = {}
        self._cheap_in_body: dict[Loop, frozenset[fx.Node]] = {}

    def schedule(self, decisions: Decisions) -> Schedule:
        calls = list(self._with_remat(decisions))
        again = self.sinks.second_pass(calls, decisions.gradients)
        calls, again = (self._with_prefetch(each, decisions) for each in (calls, again))
        calls = self.sinks.placed(calls, again, decisions.gradients, decisions.prompt)
        steps = tuple(
            self.in_chunks(step, decisions.chunks[step.ops[0]]) if isinstance(step.target, Loop) else step
            for step in self._liveness.steps(calls)
        )
        recomputed = frozenset(op for step in steps if step.backward for op in step.ops if not is_backward(op))
        return Schedule(steps, recomputed)

    def _with_remat(self, decisions: Decisions) -> Iterator[Call]:
        """The graph's ops, with the recomputed ones again among those of backward, in fused groups."""
        flow, blocks = self.flow, decisions.blocks
        repeatable = [op for op in decisions.recomputed if blocks[op] in decisions.repeating]
        recomputer = Recomputer(flow, self.costs, decisions.recomputed, repeatable, self.fusable)
        nested = NestedRemat(flow, blocks, decisions.depths, decisions.drops_skips) if decisions.depths else None
        for place, run in itertools.groupby(flow.ops, lambda op: self._place(op, blocks)):
            ops = list(run)
            inputs = nested.before(place.block) if nested and place.backward else []
            for (_, layer), rerun in itertools.groupby(inputs, lambda op: (blocks[op], self._layers[op])):
                yield from self._fused(rerun, place._replace(layer=layer, role="nested_remat"))
            yield from self._fused(recomputer.interleaved(ops, place.region) if place.backward else ops, place)

    def _with_prefetch(self, calls: list[Call], decisions: Decisions) -> list[Call]:
        """Nothing is in flight at the pause."""
        if not self.has_param_comm:
            return calls
        halves = itertools.groupby(calls, lambda call: call.place.backward)
        depths = decisions.prefetch_depth
        return [call for _, half in halves for call in prefetch(half, self.flow, self.costs, depths)]

    def _fused(self, ops: Iterable[fx.Node], place: Place) -> list[Call]:
        return [Call(group, place) for group in fuse(list(ops), self.flow, self.costs, self.fusable)]

    def _place(self, op: fx.Node, blocks: Blocks) -> Place:
        backward, region = is_backward(op), attrs(op).checkpoint
        layer = "" if op.target is Primitive.PAUSE else self._layers[op]
        return Place(backward, blocks[op], layer, region if backward and len(region) > 1 else ())

    def in_chunks(self, step: Step, chunk: int) -> Step:
        """A loop with that size of chunks, and the schedule of its body."""
        loop = step.target
        if (loop, chunk) not in self._bodies:
            inner = Scheduler(loop.body, self.costs.in_chunk(chunk), self._fusing)
            blocks = dict.fromkeys(inner.flow.ops, 0)
            if loop not in self._cheap_in_body:
                prices = _BODY_PRICES if self._fusing else ()
                choices = recomputation_choices(inner.flow, blocks, inner.costs, inner.fusable, prices)
                self._cheap_in_body[loop] = choices[-1]
            repeating = frozenset({0} if self._fusing else ())
            self._bodies[loop, chunk] = inner.schedule(Decisions(blocks, self._cheap_in_body[loop], {}, repeating))
        body = self._bodies[loop, chunk]
        if step.phase is Phase.MEASURE:
            steps = (replace(each, phase=step.phase) if each.target in UPDATES else each for each in body.steps)
            body = replace(body, steps=tuple(steps))
        return replace(step, body=body, chunk=chunk)
