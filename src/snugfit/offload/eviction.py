"""Chooses the tensors that leave: the cheapest to move first, for as long as some step is above its target.

That takes too many, since a late choice may make an early one needless. So each is then put back if it fits, and so is
each of the remaining gaps, the shortest first.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from snugfit.ir.offload import Space
from snugfit.offload.movables import Gap, Movable, Stay
from snugfit.offload.terms import Terms
from snugfit.spaces.extent import PAGE, whole_pages

Borrowed = Mapping[Movable, Mapping[int, int]]  # the bytes of its pieces, at each step that streams it


@dataclass
class Eviction:
    spaces: dict[Movable, Space]
    gaps: dict[Stay, list[Gap]]  # those in which it is away
    memory: np.ndarray  # at each step, if no transfer overlaps with anything


def send_away(memory: np.ndarray, movable: Movable, borrowed: Mapping[int, int], sign: int = 1) -> None:
    """With a `sign` of -1, bring it back."""
    for stay in movable.stays:
        memory[slice(*stay.life)] += sign * stay.padding
        for gap in stay.gaps:
            memory[slice(*gap)] -= sign * (stay.nbytes + stay.padding)
    for index, nbytes in borrowed.items():
        memory[index] += sign * nbytes


def bytes_in(space: Space, movable: Movable, terms: Terms) -> int:
    """A spilled tensor lies in its pages as it does in memory."""
    stay = movable.stays[0]
    if not movable.name:
        return whole_pages(stay.sizes[0]) + PAGE
    own = [] if stays_in_checkpoint(space, movable, terms) else stay.sizes
    return sum(map(whole_pages, [*own, *movable.casts.values()]))


def stays_in_checkpoint(space: Space, movable: Movable, terms: Terms) -> bool:
    return movable.kind == "weight" and space is Space.DISK and terms.weights[movable.name].is_in_checkpoint


def fixed_space(movable: Movable, terms: Terms) -> Space | None:
    if movable.stays[0].used_up_by:
        return Space.HOST
    return (terms.fixed.weights if movable.kind == "weight" else terms.fixed.state).get(movable.name)


def evict(
    memory: np.ndarray,
    targets: np.ndarray,
    level: int,
    in_order: Sequence[Movable],
    borrowed: Borrowed,
    terms: Terms,
    is_brief: Callable[[Stay, Gap], bool],
) -> Eviction:
    """The targets leave room for transfers below the `level`. A gap that `is_brief` is not worth that room."""
    excess, placer = memory - targets, _Placer(terms)
    if not all(map(placer.place, _needed(excess, in_order, borrowed, terms, lambda _: True))):
        # What has a home relieves every step, and so makes the most of too little room.
        excess, placer, trial = memory - targets, _Placer(terms), _Placer(terms)
        for movable in _needed(excess, sorted(in_order, key=lambda each: not each.name), borrowed, terms, trial.place):
            if not placer.place(movable):
                send_away(excess, movable, borrowed.get(movable, {}), sign=-1)
    gaps = _close_gaps([stay for each in placer.spaces for stay in each.stays], excess, level - targets, is_brief)
    spaces = {each: space for each, space in placer.spaces.items() if each.name or gaps[each.stays[0]]}
    return Eviction(spaces, gaps, excess + targets)


def _needed(
    excess: np.ndarray,
    in_order: Sequence[Movable],
    borrowed: Borrowed,
    terms: Terms,
    has_room: Callable[[Movable], bool],
) -> list[Movable]:
    """It takes them off the `excess`."""
    fixed, chosen = [each for each in in_order if fixed_space(each, terms)], dict[Movable, None]()
    for movable in filter(has_room, fixed):
        send_away(excess, movable, borrowed.get(movable, {}))
    # Twice, as pieces may take more than their weight, at a step that had been settled.
    for movable in [each for each in in_order if not fixed_space(each, terms)] * 2:
        if movable not in chosen and _relieves(movable, excess) and has_room(movable):
            chosen[movable] = None
            send_away(excess, movable, borrowed.get(movable, {}))
    return fixed + [each for each in reversed(chosen) if not _put_back(each, excess, borrowed)][::-1]


def _relieves(movable: Movable, excess: np.ndarray) -> bool:
    return any(excess[slice(*gap)].max(initial=0) > 0 for stay in movable.stays for gap in stay.gaps)


def _put_back(movable: Movable, excess: np.ndarray, borrowed: Borrowed) -> bool:
    send_away(excess, movable, borrowed.get(movable, {}), sign=-1)
    if is_needed := _relieves(movable, excess):
        send_away(excess, movable, borrowed.get(movable, {}))
    return not is_needed


def _close_gaps(
    stays: Sequence[Stay], excess: np.ndarray, spare: np.ndarray, is_brief: Callable[[Stay, Gap], bool]
) -> dict[Stay, list[Gap]]:
    gaps = {stay: list(stay.gaps) for stay in stays}
    inner = [
        (stay, gap) for stay in stays for gap in stay.gaps if stay.life.start < gap.start < gap.stop < stay.life.stop
    ]
    for stay, gap in sorted(inner, key=lambda each: each[1].stop - each[1].start):
        steps, nbytes = slice(*gap), stay.nbytes + stay.padding
        if (excess[steps] - spare[steps] * is_brief(stay, gap)).max() + nbytes <= 0:
            excess[steps] += nbytes
            gaps[stay].remove(gap)
    return gaps


class _Placer:
    def __init__(self, terms: Terms) -> None:
        self.spaces, self._used, self._terms = dict[Movable, Space](), Counter[Space](), terms

    def place(self, movable: Movable) -> bool:
        """In the first space that has room."""
        fixed = fixed_space(movable, self._terms)
        for space, room in self._terms.rooms.items():
            nbytes = bytes_in(space, movable, self._terms)
            if space is fixed or (not fixed and self._used[space] + nbytes <= room.capacity):
                self.spaces[movable] = space
                self._used[space] += nbytes
                return True
        return False
