"""Families of plans that offload: one for each way to chunk, with a member for each level of memory.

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


def usual(scheduler: Scheduler, base: Decisions, resident: Resident, terms: Terms) -> Iterator[Family]:
    """Its member recomputes more and more, for as long as that saves more waiting than it takes."""
    cuts = block_options.far_apart(block_options.min_cuts(scheduler, base.blocks, PRICES), scheduler)
    cuts = cuts[1:] or cuts  # the first saves even what is next to free to compute again
    delays = [block_options.kernel_seconds(cut, scheduler) for cut in cuts]
    withins = [_members(scheduler, replace(base, recomputed=cut), resident, terms, is_lean=False) for cut in cuts]

    def within(limit: float | None) -> Candidate | None:
        best, worth_trying = None, math.inf
        for delay, of_cut in zip(delays, withins, strict=True):
            if delay >= worth_trying:
                break
            found = of_cut(limit)
            if found and found.offloaded and found.peak <= (limit or math.inf):
                if best and best.seconds <= found.seconds:
                    break
                best, worth_trying = found, delay + found.offloaded.waiting
        return best

    yield Family(within, has_smallest=False)


def leanest(scheduler: Scheduler, base: Decisions, resident: Resident, terms: Terms) -> Iterator[Family]:
    decisions = replace(base, recomputed=all_inside_blocks(scheduler.flow, base.blocks))
    yield Family(_members(scheduler, decisions, resident, terms, is_lean=True), has_smallest=True)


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
    def made_once(keeps_casts: bool = True) -> Planner:
        everywhere, chunks = frozenset(base.blocks.values()), block_options.chunk_sizes(scheduler)
        decisions = replace(
            block_options.prefetching(base, 0 if is_lean else 1),
            chunks={loop: sizes[-1] for loop, sizes in chunks.items()},
            repeating=everywhere if is_lean or scheduler.fusable else frozenset(),
            prompt=everywhere,
        )
        return planner(scheduler, decisions, resident, replace(terms, keeps_casts=keeps_casts))

    @functools.cache
    def at_level(level: int) -> Candidate | None:
        found = member(scheduler, made_once(), level)
        if found.peak > level and found.footprint.homes.casts:  # the spaces are full, and weights need that room
            found = min(found, member(scheduler, made_once(keeps_casts=False), level), key=lambda each: each.peak)
        # For updates on the host, all their tensors go there whether or not they fit.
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
