"""Picks the fastest point of the frontier that fits a budget, with its kernels' real workspace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from snugfit.cost.kernels import Costs
from snugfit.cost.resident import Resident
from snugfit.cost.simulator import Timeline, Workspace, simulate
from snugfit.graph.schedule import Schedule
from snugfit.search.frontier import Candidate


@dataclass(frozen=True)
class Choice:
    schedule: Schedule
    timeline: Timeline
    costs: Costs
    accumulating: bool
    peak: int  # as far as it has been measured, on the worst rank
    needs: int  # the smallest budget that picks it. The predictions must fit too, and they may be higher


@dataclass(frozen=True)
class Judge:
    """Tests candidates with ever dearer and truer accounts of workspace.

    No test depends on the budget, so a larger budget can only admit more candidates, and never picks a slower one.
    """

    resident: Resident
    quick: Workspace  # measures library kernels
    exact: Workspace  # compiles the segments too
    worst_of_ranks: Callable[[int], int]

    def fastest_within(self, budget: int, candidates: Sequence[Candidate], accumulating: bool) -> Choice:
        """The first candidate that fits, or else the last, whose `needs` is then above the budget."""
        for candidate in [candidate for candidate in candidates[:-1] if candidate.peak <= budget]:
            choice = self._weigh(candidate, budget, accumulating)
            if choice.needs <= budget:
                return choice
        return self._weigh(candidates[-1], budget, accumulating, to_the_end=True)

    def _weigh(self, candidate: Candidate, budget: int, accumulating: bool, to_the_end: bool = False) -> Choice:
        schedule, costs, needs = candidate.schedule(), candidate.scheduler.costs, candidate.peak
        for workspace in (None, self.quick, self.exact):
            timeline = simulate(schedule, costs, self.resident, workspace)
            peak = self.worst_of_ranks(timeline.peak(accumulating))
            needs = max(needs, peak)
            # A refusal should be quick, so it compiles nothing. The guesses for segments are generous.
            if needs > budget and not (to_the_end and workspace is None):
                break
        return Choice(schedule, timeline, costs, accumulating, peak, needs)
