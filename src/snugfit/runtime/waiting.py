"""The calls of one compiled module that hold memory for a backward, which may never come."""

import itertools
import weakref
from typing import NamedTuple

from snugfit import _torch
from snugfit.runtime.bridge import Run
from snugfit.runtime.program import Program
from snugfit.runtime.ranks import Ranks

_NONE = 1 << 62


class Held(NamedTuple):
    bytes: int
    worst_backward: int  # the most that the backward of one of the calls will add


class WaitingRuns:
    def __init__(self, ranks: Ranks | None) -> None:
        self._ranks = ranks
        self._runs: weakref.WeakSet[Run] = weakref.WeakSet()
        self.numbers = itertools.count()

    def add(self, run: Run) -> None:
        run.earlier = [weakref.ref(each) for each in self._runs if each.is_waiting or each.eviction]
        self._runs.add(run)

    def held(self) -> Held:
        """On this rank."""
        if not self._runs:
            return Held(0, 0)
        if not _torch.is_in_backward():
            for run in [run for run in self._runs if not (run.is_waiting or run.eviction)]:
                run.release()  # its backward may have ended in an error
                self._runs.remove(run)
        waiting = [run.routine for run in self._runs if run.is_waiting]
        worst_backward = max((routine.accumulating_peak - routine.waiting for routine in waiting), default=0)
        return Held(sum(routine.waiting for routine in waiting), worst_backward)

    def make_room(self, program: Program, held: Held) -> Held:
        """Evict the oldest calls until one of `program` fits. `held` and the result are the most on any rank.

        Nothing shows whether a loop has skipped a backward, as after a loss that is not finite, or only put it off.
        So the error waits for that backward.
        """
        while held.bytes and (refusal := program.refusal_beside(*held)):
            oldest = min((run.number for run in self._runs if run.is_waiting), default=_NONE)
            oldest = min(row[0] for row in self._exchange([oldest]))
            for run in self._runs:
                if run.number == oldest:
                    run.evict(refusal)
            held = Held(*map(max, zip(*self._exchange(list(self.held())), strict=True)))
        return held

    def _exchange(self, numbers: list[int]) -> list[list[int]]:
        return self._ranks.exchange(numbers) if self._ranks else [numbers]
