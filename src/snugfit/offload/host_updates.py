"""Moves updates to the host's processor, as ZeRO-Offload does (Ren et al. 2021, https://arxiv.org/abs/2101.06840).

Only the gradient then travels, where an update on the device takes the weight and its state there and back. But the
host's memory is slower, and the device waits for it.
"""

from collections.abc import Iterator
from dataclasses import replace

from torch import fx

from snugfit.ir.nodes import Primitive, first, slot_of, storage
from snugfit.ir.offload import Homes, Space
from snugfit.ir.schedule import Phase, Schedule, Step
from snugfit.offload import movables
from snugfit.offload.terms import Terms

_CALLERS = (Primitive.PAUSE, Primitive.GRAD_READY)  # whose tensors are not the graph's own


def with_updates_on_host(schedule: Schedule, terms: Terms) -> tuple[Schedule, Terms]:
    """The terms then have those weights and their state fixed on the host."""
    staying = {slot_of(each).name for step in schedule.steps for each in movables.weights_kept_by(step)}
    returned = {value for step in schedule.steps if step.target in _CALLERS for value in step.writes + step.reads}

    def can_move(op: fx.Node, step: Step) -> bool:
        name, gradient = slot_of(op).name, storage(first(op))
        is_elsewhere = {terms.fixed.weights.get(name), terms.fixed.state.get(name)} - {None, Space.HOST}
        is_own = gradient in step.frees and gradient not in returned
        return terms.weights[name].steps_on_host and is_own and not is_elsewhere and name not in staying

    def split(step: Step) -> Iterator[Step]:
        is_update = step.target is Primitive.UPDATE and step.phase is Phase.NOW
        moved = [op for op in step.ops if is_update and can_move(op, step)]
        if not moved:
            yield step
        for ops, phase in (
            (([op for op in step.ops if op not in moved], Phase.NOW), (moved, Phase.ON_HOST)) if moved else ()
        ):
            reads = tuple(dict.fromkeys(storage(first(op)) for op in ops))
            frees = tuple(value for value in step.frees if value in reads)
            yield from [replace(step, ops=tuple(ops), reads=reads, frees=frees, phase=phase)] * bool(ops)

    steps = tuple(part for step in schedule.steps for part in split(step))
    names = [slot_of(op).name for step in steps if step.phase is Phase.ON_HOST for op in step.ops]
    fixed = Homes(
        {**terms.fixed.weights, **dict.fromkeys(names, Space.HOST)},
        {**terms.fixed.state, **{name: Space.HOST for name in names if terms.weights[name].state}},
    )
    return replace(schedule, steps=steps), replace(terms, fixed=fixed)
