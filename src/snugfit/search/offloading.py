"""Families of plans that offload: one for each way to recompute, with a member for each level of memory.

The levels are a fixed ladder, so that the front still does not depend on the budget. Only the rungs that some budget
asks for are worked out.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from snugfit.cost.resident import Resident
from snugfit.offload.planner import Planner
from snugfit.offload.terms import Terms
from snugfit.remat.min_cut import PRICES, all_inside_blocks
from snugfit.schedule.scheduler import Decisions, Scheduler
from snugfit.search import block_options
from snugfit.search.pareto import Candidate, Family, Within

_RUNGS = 32  # for each doubling


def families(scheduler: Scheduler, base: Decisions, resident: Resident, terms: Terms) -> Iterator[Family]:
    """From the one that recomputes least."""
    cuts = block_options.far_apart(block_options.min_cuts(scheduler, base.blocks, PRICES), scheduler)
    for cut in cuts:
        within = _members(scheduler, replace(base, recomputed=cut), resident, terms, is_lean=False)
        yield Family(block_options.kernel_seconds(cut, scheduler), within, has_smallest=False)


def leanest(scheduler: Scheduler, base: Decisions, resident: Resident, terms: Terms) -> Iterator[Family]:
    decisions = replace(base, recomputed=all_inside_blocks(scheduler.flow, base.blocks))
    yield Family(0.0, _members(scheduler, decisions, resident, terms, is_lean=True), has_smallest=True)


def least_bytes(resident: Resident, terms: Terms) -> int:
    """A rough bound, which only spares hopeless searches."""
    weights = resident.weights * (not any(each.may_leave for each in terms.weights.values()))
    state = resident.optimizer.state * (not any(each.state for each in terms.weights.values()))
    return weights + state + resident.gradients + resident.inputs + resident.reserve


def planner(scheduler: Scheduler, decisions: Decisions, resident: Resident, terms: Terms) -> Planner:
    return Planner(scheduler, decisions, block_options.chunk_sizes(scheduler), resident, terms)


def member(scheduler: Scheduler, found: Planner, level: int) -> Candidate:
    made = found.within(level)
    peak, resident = made.timeline.peak(accumulating=True), made.timeline.resident
    return Candidate(made.seconds, peak, True, scheduler, resident, lambda: made.decisions, made, level)


def _members(scheduler: Scheduler, base: Decisions, resident: Resident, terms: Terms, is_lean: bool) -> Within:
    @functools.cache
    def made_once() -> Planner:
        everywhere, chunks = frozenset(base.blocks.values()), block_options.chunk_sizes(scheduler)
        decisions = replace(
            block_options.prefetching(base, 0 if is_lean else 1),
            chunks={loop: sizes[-1] for loop, sizes in chunks.items()},
            repeating=everywhere if is_lean or scheduler.fusable else frozenset(),
            prompt=everywhere,
        )
        return planner(scheduler, decisions, resident, terms)

    @functools.cache
    def at_level(level: int) -> Candidate | None:
        """What must be offloaded in any case may be more than a space takes."""
        found = member(scheduler, made_once(), level)
        is_too_much = any(found.footprint.bytes_in(space) > room.capacity for space, room in terms.rooms.items())
        return None if is_too_much and base.gradients.on_host else found

    def within(limit: float | None) -> Candidate | None:
        floor = made_once().floor
        if limit is None:
            return at_level(floor)
        rung = int(2 ** (math.floor(_RUNGS * math.log2(max(limit, 1))) / _RUNGS))
        # The floor is only close to the peak of the plan that is made for it.
        return at_level(max(rung, floor)) if limit >= 0.9 * floor else None

    return within
