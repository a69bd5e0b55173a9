"""Puts transfers among a schedule's steps.

Between two steps, memory is freed before more is taken: stores start, stores end, loads start, and loads end.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from torch import fx

from snugfit.ir.nodes import Primitive
from snugfit.ir.offload import Traffic, marker
from snugfit.ir.schedule import Phase, Place, Step
from snugfit.offload.prefetch import Absence

_ORDER = (
    (Primitive.STORE, Phase.START),
    (Primitive.STORE, Phase.WAIT),
    (Primitive.LOAD, Phase.START),
    (Primitive.LOAD, Phase.WAIT),
)


def with_transfers(steps: Sequence[Step], absences: Sequence[Absence], loaded_instead: Container[int]) -> list[Step]:
    """The steps that are `loaded_instead` make casts, and are left out."""
    before, dropped = defaultdict[int, list[tuple[int, Absence]]](list), defaultdict[int, list[fx.Node]](list)
    for each in sorted(absences, key=lambda each: each.gap.stop):
        indices = each.gap.start, each.stored_by, each.loaded_from, each.gap.stop
        for turn, transfer in enumerate((each.store, each.store, each.load, each.load)):
            before[indices[turn]] += [(turn, each)] * bool(transfer)
        if not each.store and each.gap.start > each.stay.life.start:
            dropped[each.gap.start - 1].append(each.stay.value)
    found: list[Step] = []
    for index in range(len(steps) + 1):
        for turn, each in sorted(before[index], key=lambda pair: pair[0]):
            neighbour = steps[index - 1 if turn == 0 or index == len(steps) else index]
            found.append(_step(each, *_ORDER[turn], neighbour.place))
        if index < len(steps) and index not in loaded_instead:
            step = steps[index]
            found.append(replace(step, frees=(*step.frees, *dropped[index])) if index in dropped else step)
    padding = next((each.stay.padding for each in absences if each.stay.kind != "state"), 0)
    return list(_with_padding(found, padding)) if padding else found


def _step(absence: Absence, direction: Primitive, phase: Phase, place: Place) -> Step:
    """A loaded tensor becomes a value only when it has arrived, so that nothing can read it sooner."""
    stay, is_start = absence.stay, phase is Phase.START
    values, nbytes = () if stay.kind == "state" else (stay.value,), stay.nbytes + stay.padding
    step = Step((marker(direction, place.backward),), place, (), (), (), phase=phase)
    if direction is Primitive.LOAD and is_start:
        return replace(step, traffic=Traffic(absence.load, holds=nbytes))
    if direction is Primitive.LOAD:
        return replace(step, writes=values, in_place=True, traffic=Traffic(absence.load, holds=-nbytes * len(values)))
    if is_start:
        return replace(step, reads=values, traffic=Traffic(absence.store, holds=absence.beside))
    freed = absence.beside if values else nbytes
    return replace(step, reads=values, frees=values, traffic=Traffic(absence.store, holds=-freed))


def _with_padding(steps: Sequence[Step], padding: int) -> Iterator[Step]:
    """It is held from a load until that memory is freed, which an op that runs in place puts off."""
    padded: set[fx.Node] = set()
    for step in steps:
        before = len(padded)
        if step.target is Primitive.LOAD or (step.in_place and padded.intersection(step.frees)):
            padded.update(step.writes)
        padded.difference_update(step.frees)
        if change := (len(padded) - before) * padding:
            traffic = step.traffic or Traffic()
            step = replace(step, traffic=traffic._replace(holds=traffic.holds + change))
        yield step
