"""Picks the fastest point of a Pareto front that fits a budget, with its kernels' real workspace."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from snugfit.cost.kernels import Costs
from snugfit.cost.simulator import Timeline, Workspace, simulate
from snugfit.ir.nodes import Primitive, first, is_weight, storage
from snugfit.ir.offload import Footprint, Traffic
from snugfit.ir.schedule import LiveRange, Phase, Schedule, Step
from snugfit.search.pareto import Candidate, ParetoFront

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    schedule: Schedule
    timeline: Timeline
    costs: Costs
    accumulating: bool
    peak: int  # as far as it has been measured, on the worst rank
    needs: int  # the smallest budget that picks it. The predictions must fit too, and they may be higher
    candidate: Candidate

    @property
    def seconds(self) -> float:
        return self.candidate.seconds

    @functools.cached_property
    def gradient_lives(self) -> list[LiveRange]:
        """Of those that the graph's updates take whole."""
        updates = [op for step in self.schedule.steps if step.target is Primitive.UPDATE for op in step.ops]
        gradients = {storage(first(op)) for op in updates}
        return [each for each in self.schedule.live_ranges() if each.value in gradients] if gradients else []

    @functools.cached_property
    def loaded(self) -> list[tuple[int, int]]:
        """At each step, the bytes of offloaded weights and of their state that are on the device."""
        found, held = [], Counter[str]()
        for step in self.schedule.steps:
            traffic, kind = step.traffic or Traffic(), step.transfer and step.transfer.kind
            if kind == "state":
                held[kind] += traffic.holds
            elif step.transfer and kind == "weight" and step.target is Primitive.LOAD and step.phase is Phase.START:
                held[kind] += self.costs.bytes(step.transfer.value)
            found.append((held["weight"] + traffic.borrows, held["state"]))
            held["weight"] -= sum(map(self.costs.bytes, filter(is_weight, step.frees)))
        return found


class Choices(NamedTuple):
    fresh: Choice  # for a call that finds no gradients, and may use their room
    accumulating: Choice

    @property
    def largest(self) -> Choice:
        return max(self, key=lambda choice: choice.peak)

    @property
    def footprint(self) -> Footprint:
        """With room for what either kind of call spills."""
        fresh, own = (choice.candidate.footprint for choice in self)
        at_home, spilled = Counter(fresh.at_home) | Counter(own.at_home), Counter(fresh.spilled) | Counter(own.spilled)
        return replace(own, at_home=dict(at_home), spilled=dict(spilled))

    def schedules(self) -> dict[str, Schedule]:
        """By the names of their generated functions. One serves both kinds of call if no other is faster."""
        other = {} if self.fresh is self.accumulating else {"accumulating_step": self.accumulating.schedule}
        return {"step": self.fresh.schedule} | other


@dataclass(frozen=True)
class PeakVerifier:
    """Simulates a candidate with guessed workspace, then with measured, and stops as soon as it does not fit.

    No test depends on the budget, so a larger budget can only admit more candidates, and never picks a slower one.
    """

    # After the guesses: one that runs library kernels, and one that compiles segments too.
    accounts: Sequence[Workspace]
    worst_of_ranks: Callable[[int], int]

    def choose(self, budget: int, limit: int, front: ParetoFront) -> Choices:
        """Of those predicted to stay within `limit`. If none fits the budget, both choices are the smallest plan."""
        accumulating = self._fastest_within(budget, limit, front, accumulating=True)
        if accumulating is None:
            return Choices(*[self._weigh(front.smallest(), budget, to_the_end=True)] * 2)
        # Both kinds of call must find the weights in one place.
        fresh = None if accumulating.candidate.footprint.homes else self._fastest_within(budget, limit, front, False)
        fresh = None if fresh and fresh.candidate.footprint.homes else fresh
        return Choices(
            fresh if fresh and fresh.seconds < accumulating.seconds * (1 - 1e-9) else accumulating, accumulating
        )

    def _fastest_within(self, budget: int, limit: int, front: ParetoFront, accumulating: bool) -> Choice | None:
        while candidate := front.fastest(limit, accumulating):
            choice = self._weigh(candidate, budget)
            if choice.needs <= budget:
                return choice
            _log.info(
                "a %s plan was predicted at %d bytes, and needs %d",
                candidate.scheduler.variant,
                candidate.peak,
                choice.needs,
            )
            limit = candidate.peak - 1
        return None

    def _weigh(self, candidate: Candidate, budget: int, to_the_end: bool = False) -> Choice:
        schedule, costs, needs = candidate.schedule(), candidate.scheduler.costs, candidate.peak
        for workspace in (None, *self.accounts):
            if needs > budget and workspace is not None and workspace is self.accounts[-1]:
                workspace = self._where_it_may_matter(candidate, schedule, needs)
            timeline = simulate(schedule, costs, candidate.resident, workspace)
            peak = self.worst_of_ranks(timeline.peak(candidate.accumulating))
            needs = max(needs, peak)
            if needs > budget and not to_the_end:
                break
        return Choice(schedule, timeline, costs, candidate.accumulating, peak, needs, candidate)

    def _where_it_may_matter(self, candidate: Candidate, schedule: Schedule, needs: int) -> Workspace:
        """A refusal should be quick, so it compiles only the segments that at their worst could raise its minimum."""
        quick, exact = self.accounts

        def at_worst(step: Step, costs: Costs) -> int:
            return max(quick(step, costs), costs.unfused_workspace(step) if step.fused else 0)

        memory = simulate(schedule, candidate.scheduler.costs, candidate.resident, at_worst).memory(
            candidate.accumulating
        )
        outer = [step for step, held in zip(schedule.steps, memory, strict=True) if held > needs]
        doubtful = {id(inner) for step in outer for inner in (step.body.steps if step.body else [step])}
        return lambda step, costs: (exact if id(step) in doubtful else quick)(step, costs)
