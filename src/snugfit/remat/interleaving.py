"""Puts recomputed ops among those of backward, each just before it is needed."""

from collections.abc import Iterable, Iterator

from torch import fx

from snugfit.cost.kernels import Costs
from snugfit.ir.edit import reachable
from snugfit.ir.nodes import GRADIENT_SINKS, family, is_backward, is_pointwise, is_random
from snugfit.ir.schedule import Dataflow
from snugfit.ops.traits import CHEAP_TO_RECOMPUTE
from snugfit.remat.user_checkpoints import is_hidden_in

# Readers at most this many library kernels apart share one recomputed result, as a norm's three projections do.
_NEARBY = 2


class Recomputer:
    """Tracks what has been recomputed, through one schedule's backward."""

    def __init__(
        self,
        flow: Dataflow,
        costs: Costs,
        recomputed: frozenset[fx.Node],
        repeatable: list[fx.Node],
        fusable: set[fx.Node],
    ) -> None:
        self._flow, self._recomputed, self._fusable = flow, recomputed, fusable
        self._cheap = _cheap_to_repeat(repeatable, flow, costs, recomputed)
        self._entered: set[tuple[int, ...]] = set()
        self._clock = 0  # counts library kernels
        self._last_read: dict[fx.Node, int] = {}  # for each op that has been recomputed

    def interleaved(self, ops: Iterable[fx.Node], region: tuple[int, ...]) -> Iterator[fx.Node]:
        # What an inner checkpoint holds is dropped again when the outer one is recomputed, as it is in eager.
        for inner in {region[:end] for end in range(2, len(region) + 1)} - self._entered:
            self._last_read = {op: at for op, at in self._last_read.items() if not is_hidden_in(inner, op, self._flow)}
            self._entered.add(inner)
        for op in ops:
            for due in sorted(reachable([op], self._missing), key=self._flow.index.__getitem__):
                self._last_read |= dict.fromkeys(self._sources(due), self._clock)
                if not (due in self._fusable or due.target in GRADIENT_SINKS or _is_light(due)):
                    self._clock += 1
                yield due

    def _sources(self, op: fx.Node) -> list[fx.Node]:
        return [producer for producer in self._flow.producers(op) if producer in self._recomputed]

    def _missing(self, op: fx.Node) -> list[fx.Node]:
        # A fused kernel recomputes a cheap argument at no cost, so an older result is never kept for it.
        oldest = self._clock - (0 if op in self._fusable else _NEARBY)
        return [
            source
            for source in self._sources(op)
            if source not in self._last_read or (source in self._cheap and self._last_read[source] < oldest)
        ]


def _is_light(op: fx.Node) -> bool:
    return not is_random(op) and (is_pointwise(op) or family(op) in CHEAP_TO_RECOMPUTE)


def _cheap_to_repeat(ops: list[fx.Node], flow: Dataflow, costs: Costs, recomputed: frozenset[fx.Node]) -> set[fx.Node]:
    """The pointwise ops whose arguments take less memory to keep than their result does."""
    cheap: set[fx.Node] = set()
    kept_for: dict[fx.Node, set[fx.Node]] = {}
    for op in filter(_is_light, sorted(ops, key=flow.index.__getitem__)):
        kept: set[fx.Node] = set()
        for value in flow.reads[op]:
            writer = flow.writer.get(value)
            if writer in cheap:
                kept |= kept_for[writer]
            elif writer in recomputed and not any(map(is_backward, flow.readers[value])):
                kept.add(value)
        if sum(map(costs.bytes, kept)) < sum(map(costs.bytes, flow.writes[op])):
            cheap.add(op)
            kept_for[op] = kept
    return cheap
