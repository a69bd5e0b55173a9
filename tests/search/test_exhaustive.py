"""The search against every set of recomputed ops, on graphs small enough to try them all. The simulator judges both.

The search is not optimal. A minimum cut minimises the bytes saved, and not the peak that recomputation then reaches in
backward, and no segment is fused across two blocks. `GAPS` records what that costs, so that it cannot grow unnoticed.
"""

import functools
import itertools
import math
import random

import pytest
import torch
from torch import nn

from snugfit.cost.simulator import simulate
from snugfit.ir.nodes import Primitive, has_effect
from snugfit.remat.blocks import partitions
from snugfit.schedule.scheduler import Decisions
from snugfit.search import block_dp
from snugfit.search.pareto import ParetoFront, Tier
from tests.support import graphs

ROWS, OPS = 2048, 8
# For each seed, without fusion and with it: the ratios of the search's figures to the exhaustive ones, rounded up. The
# first is of the smallest peak, and the second of the time at the worst budget that both meet. A ratio can be below 1,
# since nested remat recomputes some ops twice.
GAPS = {
    0: [(1.12, 1.26), (1.17, 1.00)],
    1: [(1.00, 1.00), (1.00, 1.15)],
    2: [(0.89, 1.45), (1.17, 1.44)],
    3: [(1.09, 1.04), (1.13, 1.00)],
    4: [(0.99, 1.03), (0.99, 1.03)],
    5: [(0.86, 1.00), (1.00, 1.00)],
    6: [(0.99, 1.00), (1.00, 1.10)],
    7: [(0.98, 1.12), (0.99, 1.03)],
}


def random_graph(seed):
    """A chain of matmuls of changing widths, activations, and gates by earlier values, and then a sum."""
    rng, weights, width = random.Random(seed), nn.ParameterList(), 64
    program, widths = [], [width]
    for index in range(OPS):
        alike = [at for at, each in enumerate(widths[:-1]) if at and each == width]
        if index == 0 or rng.random() < 0.35:
            weights.append(torch.empty(width, width := rng.choice([32, 64, 128])))
            program.append((torch.mm, len(weights) - 1))
        elif alike and rng.random() < 0.3:
            program.append((torch.mul, rng.choice(alike)))
        else:
            program.append((rng.choice([torch.sin, torch.tanh, torch.relu]), None))
        widths.append(width)

    def forward(_, x):
        values = [x]
        for op, at in program:
            others = [] if at is None else [weights[at] if op is torch.mm else values[at]]
            values.append(op(values[-1], *others))
        return values[-1].sum()

    return graphs.step_graph(forward, torch.empty(ROWS, widths[0]), model=weights)


def point(scheduler, schedule):
    timeline = simulate(schedule, scheduler.costs, graphs.NOTHING_RESIDENT)
    return timeline.peak(accumulating=True), sum(timeline.seconds)


def exhaustive(scheduler):
    flow = scheduler.flow
    ops = [op for op in flow.forward if not has_effect(op)]
    ops = [op for op in ops if all(reader.target is not Primitive.PAUSE for reader in flow.consumers(op))]
    sets = [each for size in range(len(ops) + 1) for each in itertools.combinations(ops, size)]
    return [
        point(scheduler, graphs.scheduled(scheduler, recomputed, repeating=repeating))
        for recomputed, repeating in itertools.product(sets, (frozenset(), frozenset({0})))
    ]


def searched(scheduler):
    """Every candidate that some budget picks from the front."""

    def find(candidates, shares):
        for blocks in partitions(scheduler.flow, scheduler.costs, shares):
            yield from candidates(scheduler, Decisions(blocks, frozenset(), {}), graphs.NOTHING_RESIDENT)

    tiers = [(block_dp.no_remat, [0.4]), (block_dp.mixed, [0.4, 1.0, 2.5]), (block_dp.nested, [10.0])]
    front = ParetoFront([Tier(0, functools.partial(find, *each)) for each in tiers])
    found, limit = [], math.inf
    while candidate := front.fastest(limit, accumulating=True):
        peak, seconds = point(scheduler, candidate.schedule())
        found.append((max(peak, candidate.peak), seconds))
        limit = candidate.peak - 1
    return found


def fastest(points, budget):
    return min((seconds for peak, seconds in points if peak <= budget), default=math.inf)


@pytest.mark.parametrize("fusing", [False, True])
@pytest.mark.parametrize("seed", GAPS)
def test_the_search_is_within_its_known_gap_of_the_best_plan_at_every_budget(seed, fusing):
    scheduler = graphs.scheduler_of(random_graph(seed), fusing)
    found, best = searched(scheduler), exhaustive(scheduler)
    (least_found, _), (least_best, _) = min(found), min(best)
    peak_gap, time_gap = GAPS[seed][fusing]
    assert least_found <= peak_gap * least_best
    for budget in {max(peak, least_found) for peak, _ in best}:
        assert fastest(found, budget) / fastest(best, budget) <= time_gap + 1e-9
    if not fusing:
        assert fastest(found, math.inf) == pytest.approx(fastest(best, math.inf))
