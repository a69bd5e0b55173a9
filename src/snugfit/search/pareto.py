"""The Pareto front of step time against peak memory. It does not depend on the budget, which only picks a point on it.

Candidates come in tiers, each with a lower bound on its time. A tier is searched only when that bound could beat the
best candidate so far. No candidate counts as faster than its tier's bound, so the laziness never changes an answer.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from snugfit.cost.resident import Resident
from snugfit.ir.offload import Footprint
from snugfit.ir.schedule import Schedule
from snugfit.offload.planner import Offloaded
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
    offloaded: Offloaded | None = None  # its schedule with transfers
    level: int = 0  # of memory, which those were planned for

    def schedule(self) -> Schedule:
        return self.offloaded.schedule if self.offloaded else self.scheduler.schedule(self.decide())

    @property
    def footprint(self) -> Footprint:
        return self.offloaded.footprint if self.offloaded else Footprint()


Within: TypeAlias = Callable[[float | None], Candidate | None]  # given a limit, or None for the smallest


class Family(NamedTuple):
    """Plans that offload, which are too many to list. Each serves both kinds of call."""

    within: Within
    has_smallest: bool


class Tier(NamedTuple):
    least_delay: float  # the seconds by which its candidates are at least slower than the first tier's fastest
    find: Callable[[], Iterable[Candidate | Family]]
    name: str = ""
    has_smallest: bool = True  # False if other tiers are sure to have smaller plans
    least_bytes: float = 0  # that its candidates hold. With infinity, the first tier serves only to be compared with
    offloads: bool = False


class ParetoFront:
    def __init__(self, tiers: Sequence[Tier]) -> None:
        """The tiers' `least_delay` starts at 0 and rises."""
        first = [each for each in tiers[0].find() if isinstance(each, Candidate)]
        self.least_seconds = min(candidate.seconds for candidate in first)
        self.no_remat_bytes = max(candidate.peak for candidate in first)
        self.least_bytes = min(tier.least_bytes for tier in tiers)
        self._found, self._tiers = first if tiers[0].least_bytes < math.inf else [], list(tiers[1:])
        self._families: list[tuple[float, Family]] = []  # each with a bound on its time
        self._members: set[tuple[int, float]] = set()

    def fastest(self, limit: float, accumulating: bool) -> Candidate | None:
        """The fastest candidate whose peak is within the limit."""
        for _ in self.bounds(limit, accumulating):
            pass
        return self._fastest_so_far(limit, accumulating, math.inf)

    def bounds(self, limit: float, accumulating: bool) -> Iterator[float]:
        """Rising lower bounds on the time of `fastest`. Asking for the next one searches one more tier."""
        for tier in [tier for tier in self._tiers if tier.least_bytes <= limit]:
            best = self._fastest_so_far(limit, accumulating, self._bound(tier))
            if best and best.seconds <= self._bound(tier):
                return
            yield self._bound(tier)
            self._add_tier(tier)

    def least_peak(self, seconds: float, accumulating: bool, enough: int, limit: float) -> float:
        """The smallest peak within that time and without offloading, or infinity. A peak of `enough` ends it."""
        tiers = (tier for tier in list(self._tiers) if tier.least_bytes <= limit and not tier.offloads)
        while True:
            fast = (each for each in self._found if each.seconds <= seconds and each.accumulating >= accumulating)
            least = min((each.peak for each in fast), default=math.inf)
            if least <= enough or (tier := next(tiers, None)) is None or self._bound(tier) > seconds:
                return least
            self._add_tier(tier)

    def smallest(self) -> Candidate:
        """The smallest candidate that can accumulate gradients, as every plan must."""
        for tier in [tier for tier in self._tiers if tier.has_smallest and tier.offloads]:
            self._add_tier(tier)
        members = (self._member(bound, each, None) for bound, each in self._families if each.has_smallest)
        offloading = list(filter(None, members))
        least = min((each.peak for each in offloading), default=math.inf)
        for tier in [tier for tier in self._tiers if tier.has_smallest and tier.least_bytes < least]:
            self._add_tier(tier)
        accumulating = (each for each in (*self._found, *offloading) if each.accumulating)
        return min(accumulating, key=lambda each: (each.peak, each.seconds))

    def points(self) -> list[tuple[int, float]]:
        """The peak and the time of each plan found so far that accumulates."""
        return [(each.peak, each.seconds) for each in self._found if each.accumulating] + sorted(self._members)

    def _bound(self, tier: Tier) -> float:
        """On the time of its candidates, and of those of all later tiers."""
        return self.least_seconds + tier.least_delay

    def _add_tier(self, tier: Tier) -> None:
        if tier not in self._tiers:
            return
        self._tiers.remove(tier)
        for each in tier.find():
            if isinstance(each, Family):
                self._families.append((self._bound(tier), each))
            else:
                self._found.append(replace(each, seconds=max(each.seconds, self._bound(tier))))
        self._families.sort(key=lambda pair: pair[0])

    def _fastest_so_far(self, limit: float, accumulating: bool, seconds: float) -> Candidate | None:
        """It leaves out the families that are sure to take longer than those seconds."""
        fitting = (each for each in self._found if each.accumulating == accumulating and each.peak <= limit)
        # A tie goes to the earlier candidate, so that searching more tiers does not change the answer.
        best = min(fitting, key=lambda each: each.seconds, default=None)
        for bound, family in self._families:
            if bound > seconds or (best and best.seconds <= bound):
                break
            member = self._member(bound, family, limit)
            if member and member.peak <= limit and not (best and best.seconds <= member.seconds):
                best = member
        return best

    def _member(self, bound: float, family: Family, limit: float | None) -> Candidate | None:
        if member := family.within(limit):
            member = replace(member, seconds=max(member.seconds, bound))
            self._members.add((member.peak, member.seconds))
        return member


def non_dominated(times: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    """The indices of the Pareto-optimal points, fastest first, thinned to `_POINTS`."""
    order = np.lexsort((peaks, times.round(12)))
    smallest_yet = np.minimum.accumulate(peaks[order])
    kept = order[np.concatenate(([True], smallest_yet[1:] < smallest_yet[:-1]))]
    return kept[np.unique(np.linspace(0, len(kept) - 1, _POINTS).round().astype(int))]
