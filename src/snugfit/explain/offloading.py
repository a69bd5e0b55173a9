"""Puts into words what a plan offloads, and what offloading would do for one that does not fit."""

from collections import Counter

from snugfit.ir.nodes import Primitive
from snugfit.ir.offload import Footprint, Kind, Space
from snugfit.ir.schedule import Phase
from snugfit.options import Options
from snugfit.search.peak_verifier import Choice, Choices
from snugfit.units import format_bytes

_PLACES = {Space.HOST: "in the host's memory", Space.DISK: "on the disk"}
_KINDS: dict[Kind, str] = {
    "weight": "weights",
    "state": "optimizer state",
    "gradient": "gradients",
    "activation": "activations",
}
_WORTH_SAYING = 0.9  # of the smallest budget


def describe_offloading(choices: Choices) -> dict[str, str]:
    if not (footprint := choices.footprint):
        return {}
    choice = choices.accumulating if choices.accumulating.candidate.footprint else choices.fresh
    lines = [_contents(space, footprint, choice.candidate.footprint) for space in Space if footprint.bytes_in(space)]
    if in_checkpoint := choice.candidate.footprint.in_checkpoint:
        lines.append(f"{format_bytes(in_checkpoint)} of frozen weights are read from their checkpoint")
    moved = Counter[object]()
    for step in choice.schedule.steps:
        if step.transfer and step.phase is Phase.START:
            moved[step.target] += step.transfer.nbytes
        elif step.traffic:
            moved += Counter({Primitive.LOAD: step.traffic.reads, Primitive.STORE: step.traffic.writes})
    lines.append(
        f"a step loads {format_bytes(moved[Primitive.LOAD])} and stores {format_bytes(moved[Primitive.STORE])}"
    )
    return {"offloaded": "\n".join(lines)}


def advise_on_offloading(smallest: Choice, options: Options, with_a_disk: int | None) -> list[str]:
    if with_a_disk is None or with_a_disk > _WORTH_SAYING * smallest.needs:
        return []
    spaces, budget = options.spaces, format_bytes(options.allowance.budget_for(with_a_disk))
    rooms = " and ".join(f"{format_bytes(room.capacity)} {_PLACES[space]}" for space, room in spaces.rooms.items())
    lines = [f"Offloading has only {rooms}."] * bool(rooms) + [f"{spaces.obstacle}."] * bool(spaces.obstacle)
    remedy = "a folder on a disk with more room" if spaces.folder else "a folder on a disk as offload= or --offload"
    return [*lines, f"With {remedy}, offloading would bring it down to about {budget}."]


def _contents(space: Space, footprint: Footprint, own: Footprint) -> str:
    parts = [
        f"{name} {format_bytes(own.by_kind[space, kind])}"
        for kind, name in _KINDS.items()
        if own.by_kind.get((space, kind))
    ]
    return f"{format_bytes(footprint.bytes_in(space))} {_PLACES[space]}: {', '.join(parts) or 'buffers for the disk'}"
