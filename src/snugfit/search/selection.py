"""Chooses a sharding and a schedule together. Each sharding has a Pareto front, and the budget picks from all of them.

This is a best-first search. Each sharding yields rising lower bounds on its step time, each dearer to find than the
last, and only the one with the lowest bound is worked on:

    the solver's estimate -> whether its resident memory fits -> each tier of its front -> its measured peak

The last percent of speed can cost a tenth of the memory. So the budget is first lowered to the least peak of the plans
that tie with its fastest one. That limit never falls as the budget rises, so more memory is still never slower.
"""

import heapq
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from snugfit.cost.resident import Resident
from snugfit.cost.simulator import total_bytes
from snugfit.ir.step import StepGraph
from snugfit.search.pareto import TIE, ParetoFront
from snugfit.search.peak_verifier import Choices, PeakVerifier
from snugfit.sharding.partition import Sharded

_SMALL_PLAN = 16 << 20  # bytes, below which a tie is not worth the search for a smaller plan
_log = logging.getLogger(__name__)


class ShardingCandidate(NamedTuple):
    partition: Callable[[], Sharded]  # makes a new graph
    estimate: float = 0.0  # the solver's seconds, which say only how much slower it is than another
    weight_bytes: int = 0  # that are sure to be on the device
    offloads: bool = False  # whether plans that offload are sought for it


class Stages(NamedTuple):
    """What the search runs on a candidate's graph, each at most once and in this order."""

    rewrite: Callable[[StepGraph], None]
    resident: Callable[[Sharded], Resident]  # a collective, as are the verifier's calls
    schedule: Callable[[Sharded, Resident, bool], ParetoFront]  # with the candidate's `offloads`


class Selection(NamedTuple):
    sharded: Sharded
    resident: Resident
    choices: Choices
    seconds: float
    no_remat_bytes: int  # the peak of the fastest plan with this sharding
    points: Sequence[tuple[int, float]] = ()  # the peak and time of each plan that the search has seen

    @property
    def needs(self) -> int:
        return self.choices.accumulating.needs


def select(
    budget: int, rounds: Sequence[tuple[Sequence[ShardingCandidate], Stages]], verifier: PeakVerifier
) -> Selection:
    """The fastest plan of the first round that has one which fits, or else the smallest of the last.

    A round's candidates come with the solver's fastest first.
    """
    for candidates, stages in rounds:
        search = _Search(candidates, stages, verifier, budget)
        limit = search.limit_worth_using()
        _log.info("%d shardings. Of the %d bytes for tensors, %d are worth using", len(candidates), budget, limit)
        _, winner = _lowest((at, search.times(at, limit)) for at in search.hopeful(limit))
        if winner is not None:
            break
    else:
        _log.info("no plan fits, so the smallest is sought")
        _, winner = _lowest((at, search.sizes(at)) for at in range(len(candidates)))
    assert winner is not None
    selected = search.selections[winner]
    _log.info("sharding %d wins, with %.4g s in %d bytes", winner, selected.seconds, selected.needs)
    return selected._replace(points=[point for front in search.fronts.values() for point in front.points()])


def within(budget: int, sharded: Sharded, resident: Resident, front: ParetoFront, verifier: PeakVerifier) -> Selection:
    """The same for one front."""
    choices = verifier.choose(budget, budget, front)
    return Selection(sharded, resident, choices, choices.fresh.seconds, front.no_remat_bytes)


class _Search:
    """Candidates are known by their indices, and the first is the leader."""

    def __init__(
        self, candidates: Sequence[ShardingCandidate], stages: Stages, verifier: PeakVerifier, budget: int
    ) -> None:
        self._candidates, self._stages, self._verifier, self._budget = candidates, stages, verifier, budget
        self._graphs: dict[int, tuple[Sharded, Resident]] = {}
        self.fronts: dict[int, ParetoFront] = {}
        self.selections: dict[int, Selection] = {}

    def hopeful(self, limit: int) -> list[int]:
        return [at for at, each in enumerate(self._candidates) if each.weight_bytes <= limit]

    def times(self, at: int, limit: int) -> Iterator[float]:
        yield from self._time_bounds(at, limit, accumulating=False)
        front = self._front(at)
        for verifier in (replace(self._verifier, accounts=()), self._verifier):
            choices = verifier.choose(self._budget, limit, front)
            seconds = max(self._floor(at), choices.fresh.seconds)
            self.selections[at] = Selection(*self._graph(at), choices, seconds, front.no_remat_bytes)
            _log.info("sharding %d: %.4g s in %d bytes", at, seconds, self.selections[at].needs)
            yield seconds if self.selections[at].needs <= self._budget else math.inf

    def sizes(self, at: int) -> Iterator[float]:
        yield from self._size_bounds(at)
        yield self._front(at).smallest().peak
        self.selections[at] = within(self._budget, *self._graph(at), self._front(at), self._verifier)
        yield self.selections[at].needs

    def limit_worth_using(self) -> int:
        """The least predicted peak at which both kinds of call tie with the fastest that the budget allows."""
        budget, hopeful = self._budget, self.hopeful(self._budget)

        def times(at: int, accumulating: bool) -> Iterator[float]:
            yield from self._time_bounds(at, budget, accumulating)
            fastest = self._front(at).fastest(budget, accumulating)
            yield max(self._floor(at), fastest.seconds) if fastest else math.inf

        if budget <= _SMALL_PLAN:
            return budget
        allowed = {kind: (1 + TIE) * _lowest((at, times(at, kind)) for at in hopeful)[0] for kind in (False, True)}
        limit: float = budget
        for at in hopeful if allowed[True] < math.inf else ():
            may_tie = limit > _SMALL_PLAN and self._floor(at) <= min(allowed.values())
            if may_tie and all(least < limit for least in self._size_bounds(at)):
                peaks = (
                    self._front(at).least_peak(seconds, kind, _SMALL_PLAN, limit) for kind, seconds in allowed.items()
                )
                limit = min(limit, max(_SMALL_PLAN, *peaks))
        return int(limit)

    def _time_bounds(self, at: int, limit: int, accumulating: bool) -> Iterator[float]:
        floor = self._floor(at)
        yield floor
        if any(least > limit for least in self._size_bounds(at)):
            _log.info("sharding %d: its weights, gradients and state alone take over %d bytes", at, limit)
            yield math.inf
        yield from (max(floor, bound) for bound in self._front(at).bounds(limit, accumulating))

    def _size_bounds(self, at: int) -> Iterator[int]:
        yield self._candidates[at].weight_bytes
        _, resident = self._graph(at)
        yield int(self._front(at).least_bytes) if self._candidates[at].offloads else total_bytes(resident)

    def _floor(self, at: int) -> float:
        """A sharding is taken to lose at least half of what the solver says, whether or not it is worked out."""
        lost = self._candidates[at].estimate - self._candidates[0].estimate
        return self._front(0).least_seconds + lost / 2 if at else 0.0

    def _graph(self, at: int) -> tuple[Sharded, Resident]:
        if at not in self._graphs:
            sharded = self._candidates[at].partition()
            self._stages.rewrite(sharded.step)
            self._graphs[at] = sharded, self._stages.resident(sharded)
        return self._graphs[at]

    def _front(self, at: int) -> ParetoFront:
        if at not in self.fronts:
            self.fronts[at] = self._stages.schedule(*self._graph(at), self._candidates[at].offloads)
        return self.fronts[at]


def _lowest(contenders: Iterable[tuple[int, Iterator[float]]]) -> tuple[float, int | None]:
    """Each contender gives rising lower bounds and then its value. Returns the lowest, and if finite, whose it is."""
    queue = [(next(bounds), index, bounds) for index, bounds in contenders]
    heapq.heapify(queue)
    while queue and queue[0][0] < math.inf:
        value, index, bounds = heapq.heappop(queue)
        if (bound := next(bounds, None)) is None:
            _log.debug("left behind, by sharding and lower bound: %s", [(at, bound) for bound, at, _ in queue])
            return value, index
        heapq.heappush(queue, (bound, index, bounds))
    return math.inf, None
