"""Liveness: drops the ops whose results nothing reads, frees each storage after its last use, and reuses dead ones."""

from collections.abc import Iterator, Sequence

from torch import fx

from snugfit.cost.kernels import Costs
from snugfit.ir.nodes import Primitive, first, has_effect, is_random, negates_lazily, operands, spec, storage
from snugfit.ir.schedule import Call, Dataflow, Phase, Step, dead_after
from snugfit.ops.traits import IN_PLACE


class Liveness:
    """Turns calls into steps, for any schedule of one graph."""

    def __init__(self, flow: Dataflow, costs: Costs, fusable: set[fx.Node]) -> None:
        self._flow, self._fusable = flow, fusable
        self._overwritten = {op: storage(first(op)) for op in flow.ops if _can_overwrite(op, flow, costs)}
        self._outputs = {value for op in flow.ops if op.target is Primitive.PAUSE for value in flow.reads[op]}

    def steps(self, calls: Sequence[Call]) -> list[Step]:
        live, steps = set(self._outputs), []  # the caller holds the outputs to the end
        for call in reversed(calls):
            if call.ops[0].target is Primitive.TOTAL_NORM:  # what a second pass makes again is not what it was given
                live |= self._outputs
            if ops := tuple(self._needed(call.ops, live))[::-1]:
                steps.append(self._step(ops, call, live))
        return steps[::-1]

    def _needed(self, ops: list[fx.Node], live: set[fx.Node]) -> Iterator[fx.Node]:
        """Last first. An op of forward is dead if only backward reads its results, and recomputes them."""
        read: set[fx.Node] = set()
        for op in reversed(ops):
            writes = self._flow.writes[op]
            if not (live.isdisjoint(writes) and read.isdisjoint(writes)) or has_effect(op) or is_random(op):
                yield op
                read.update(self._flow.reads[op])

    def _step(self, ops: tuple[fx.Node, ...], call: Call, live: set[fx.Node]) -> Step:
        flow, fused = self._flow, len(ops) > 1 and ops[0] in self._fusable
        made = {value: None for op in ops for value in flow.writes[op]}
        reads = tuple(dict.fromkeys(value for op in ops for value in flow.reads[op] if value not in made))
        writes = tuple(value for value in made if value in live or not fused)
        if call.phase is Phase.WAIT:  # its results were allocated at its start
            reads, writes = (*made, *reads), ()
        frees = tuple(value for value in dead_after(reads, writes, live) if value in flow.writer)
        in_place = not fused and self._overwritten.get(ops[0]) in frees
        return Step(ops, call.place, reads, writes, frees, fused, in_place, phase=call.phase)


def _can_overwrite(op: fx.Node, flow: Dataflow, costs: Costs) -> bool:
    """Whether the op may run on the memory of its first argument, once that is dead."""
    if op.target not in IN_PLACE or not isinstance(op.args[0], fx.Node):
        return False
    target, *others = map(storage, operands(op))
    # The caller owns an input or a tangent, and autograd a ready gradient. A chunk may be a view of its whole.
    if target not in flow.writer or flow.writer[target].target in (Primitive.PAUSE, Primitive.TAKE):
        return False
    if any(reader.target is Primitive.GRAD_READY for reader in flow.readers[target]):
        return False
    alike = spec(first(op)).is_like(spec(op)) and not negates_lazily(first(op))
    return alike and target not in others and costs.bytes(target) == costs.bytes(op)
