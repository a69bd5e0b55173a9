"""Spends the memory that is left on overlap: it starts loads early, and waits for stores late.

A tensor takes its room from the start of its load to the end of its store. So an absence begins as its whole gap, and
shrinks from both ends. It does so in rounds, each of which reaches further, so that no transfer takes all the room.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from snugfit.ir.offload import Transfer
from snugfit.offload.movables import Gap, Stay

_SLACK = 4  # a link may be this many times slower than was measured, or the kernels faster
_ROUNDS = (1 / 16, 1 / 4, 1, 4, math.inf)  # in the time that it takes to fill the room that is kept for transfers


@dataclass(eq=False)
class Absence:
    stay: Stay
    gap: Gap
    store: Transfer | None
    load: Transfer | None
    stored_by: int  # the step before which the store is waited for
    loaded_from: int  # and that before which the load starts
    beside: int = 0  # the bytes that the store holds beside the tensor's


def overlap(absences: Sequence[Absence], memory: np.ndarray, level: int, seconds: Sequence[float], unit: float) -> None:
    """`seconds` has each step's."""
    times = [0.0, *itertools.accumulate(seconds)]
    stores = _useful_times([each for each in absences if each.store], times, is_load=False)
    loads = _useful_times([each for each in absences if each.load], times, is_load=True)
    for reach in (unit * each for each in _ROUNDS):
        for each, useful in list(stores.items()):
            wanted = bisect.bisect_left(times, min(useful, times[each.gap.start] + reach))
            if not _wait_later(each, min(wanted, each.loaded_from, len(seconds)), memory, level):
                del stores[each]
        for each, useful in list(loads.items()):
            wanted = bisect.bisect_right(times, max(useful, times[each.gap.stop] - reach)) - 1
            if not _start_earlier(each, max(wanted, each.stored_by), memory, level):
                del loads[each]


def _useful_times(absences: Sequence[Absence], times: Sequence[float], is_load: bool) -> dict[Absence, float]:
    """When each store is sure to have ended, or each load must start, if its lane carries one after another."""
    sign, found, clocks = -1 if is_load else 1, {}, defaultdict[str, float](lambda: -math.inf)

    def edge(each: Absence) -> float:
        return sign * times[each.gap.stop if is_load else each.gap.start]

    for each in sorted(absences, key=edge):
        transfer = each.load if is_load else each.store
        assert transfer
        clocks[transfer.lane] = max(clocks[transfer.lane], edge(each)) + _SLACK * transfer.seconds
        found[each] = sign * clocks[transfer.lane]
    return dict(reversed(found.items())) if is_load else found


def _wait_later(absence: Absence, wanted: int, memory: np.ndarray, level: int) -> bool:
    """Returns whether it got that far."""
    steps, nbytes = memory[absence.stored_by : wanted], absence.stay.nbytes + absence.stay.padding + absence.beside
    count = _fitting(steps, level - nbytes)
    steps[:count] += nbytes
    absence.stored_by += count
    return count == len(steps)


def _start_earlier(absence: Absence, wanted: int, memory: np.ndarray, level: int) -> bool:
    steps, nbytes = memory[wanted : absence.loaded_from][::-1], absence.stay.nbytes + absence.stay.padding
    count = _fitting(steps, level - nbytes)
    steps[:count] += nbytes
    absence.loaded_from -= count
    return count == len(steps)


def _fitting(steps: np.ndarray, most: int) -> int:
    """How many of the first steps hold no more than that."""
    too_full = np.flatnonzero(steps > most)
    return int(too_full[0]) if len(too_full) else len(steps)
