"""The Pareto front of step time against peak memory. It does not depend on the budget, which only picks a point on it.

Candidates come in tiers, each with a lower bound on its time. A tier is searched only when that bound could beat the
best candidate so far. No candidate counts as faster than its tier's bound, so the laziness never changes an answer.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from snugfit.cost.resident import Resident
from snugfit.ir.schedule import Schedule
from snugfit.schedule.scheduler import Decisions, Scheduler

_POINTS = 192  # the most that are kept of one front
TIE = 0.01  # plans whose times differ by less than this share count as equally fast, and the smaller is taken


@dataclass(frozen=True)
class Candidate:
    """A point of the Pareto front. Its peak is a solver's prediction, which the simulator must confirm."""

    seconds: float
    peak: int
    accumulating: bool  # whether the figures are for a call that adds to gradients, or one that finds none
    scheduler: Scheduler
    resident: Resident
    decide: Callable[[], Decisions]

    def schedule(self) -> Schedule:
        return self.scheduler.schedule(self.decide())


class Tier(NamedTuple):
    least_delay: float  # the seconds by which its candidates are at least slower than the first tier's fastest
    find: Callable[[], Iterable[Candidate]]
    name: str = ""
    has_smallest: bool = True  # False if other tiers are sure to have smaller plans


class ParetoFront:
    def __init__(self, tiers: Sequence[Tier]) -> None:
        """The tiers' `least_delay` starts at 0 and rises."""
        self._found, self._tiers = list(tiers[0].find()), list(tiers[1:])
        self.least_seconds = min(candidate.seconds for candidate in self._found)
        self.no_remat_bytes = max(candidate.peak for candidate in self._found)

    def fastest(self, limit: float, accumulating: bool) -> Candidate | None:
        """The fastest candidate whose peak is within the limit."""
        for _ in self.bounds(limit, accumulating):
            pass
        return self._fastest_so_far(limit, accumulating)

    def bounds(self, limit: float, accumulating: bool) -> Iterator[float]:
        """Rising lower bounds on the time of `fastest`. Asking for the next one searches one more tier."""
        while self._tiers:
            best = self._fastest_so_far(limit, accumulating)
            if best and best.seconds <= self._lower_bound:
                return
            yield self._lower_bound
            self._add_tier(self._tiers[0])

    def least_peak(self, seconds: float, accumulating: bool, enough: int) -> float:
        """The smallest peak within that time, or infinity. The search stops early at a peak of `enough` bytes."""
        while True:
            fast = (each for each in self._found if each.seconds <= seconds and each.accumulating >= accumulating)
            least = min((each.peak for each in fast), default=math.inf)
            if least <= enough or not self._tiers or self._lower_bound > seconds:
                return least
            self._add_tier(self._tiers[0])

    def smallest(self) -> Candidate:
        """The smallest candidate that can accumulate gradients, as every plan must."""
        for tier in [tier for tier in self._tiers if tier.has_smallest]:
            self._add_tier(tier)
        return min((each for each in self._found if each.accumulating), key=lambda each: (each.peak, each.seconds))

    def points(self) -> list[tuple[int, float]]:
        """The peak and the time of each plan found so far that accumulates."""
        return [(each.peak, each.seconds) for each in self._found if each.accumulating]

    @property
    def _lower_bound(self) -> float:
        """On the time of any candidate in the tiers that are left."""
        return self.least_seconds + self._tiers[0].least_delay

    def _add_tier(self, tier: Tier) -> None:
        self._tiers.remove(tier)
        bound = self.least_seconds + tier.least_delay
        self._found += [replace(each, seconds=max(each.seconds, bound)) for each in tier.find()]

    def _fastest_so_far(self, limit: float, accumulating: bool) -> Candidate | None:
        fitting = (each for each in self._found if each.accumulating == accumulating and each.peak <= limit)
        # A tie goes to the earlier candidate, so that searching more tiers does not change the answer.
        return min(fitting, key=lambda each: each.seconds, default=None)


def non_dominated(times: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    """The indices of the Pareto-optimal points, fastest first, thinned to `_POINTS`."""
    order = np.lexsort((peaks, times.round(12)))
    smallest_yet = np.minimum.accumulate(peaks[order])
    kept = order[np.concatenate(([True], smallest_yet[1:] < smallest_yet[:-1]))]
    return kept[np.unique(np.linspace(0, len(kept) - 1, _POINTS).round().astype(int))]
