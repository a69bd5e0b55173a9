"""Cuts a schedule into the sections that become functions, and works out what passes between them."""

import itertools
from dataclasses import dataclass, field

from torch import fx

from snugfit.ir.schedule import Schedule, Step


@dataclass(eq=False)
class Section:
    """One repeated layer's forward or backward, or, if `layer` is empty, the steps between such layers."""

    layer: str
    backward: bool
    steps: list[Step]
    borrowed: list[fx.Node] = field(default_factory=list)  # inputs that outlive it
    consumed: list[fx.Node] = field(default_factory=list)  # inputs that it frees
    results: list[fx.Node] = field(default_factory=list)
    # What a layer's forward saves for a single layer's backward travels as one list. The key is the other section.
    saves: dict["Section", list[fx.Node]] = field(default_factory=dict)
    loads: dict["Section", list[fx.Node]] = field(default_factory=dict)


def sections(schedule: Schedule) -> list[Section]:
    runs = itertools.groupby(schedule.steps, lambda step: (step.place.layer, step.backward, step.place.role))
    found = [Section(layer, backward, list(steps)) for (layer, backward, _), steps in runs]
    section_at = dict(enumerate(section for section in found for _ in section.steps))
    for life in schedule.live_ranges():
        if life.value.op == "placeholder":  # a weight that is loaded goes into `weights`, which all sections have
            continue
        maker, freer = section_at[life.start], section_at.get(life.stop)
        readers = {section_at[index] for index in life.reads} - {maker}
        if freer and readers == {freer} and maker.layer and freer.layer and freer.backward and not maker.backward:
            freer.loads[maker] = maker.saves.setdefault(freer, [])
            maker.saves[freer].append(life.value)
        elif freer is not maker:
            maker.results.append(life.value)
            for reader in readers:
                (reader.consumed if reader is freer else reader.borrowed).append(life.value)
    for section in found:  # in the order of first use, so that equal layers get equal parameters
        reads = dict.fromkeys(value for step in section.steps for value in step.reads)
        order = {value: index for index, value in enumerate(reads)}
        section.borrowed.sort(key=order.__getitem__)
        section.consumed.sort(key=order.__getitem__)
    return found
