"""The block DP: candidates for one graph, from the options of its blocks.

Each block has a few options, one for each price of a byte. An option takes `time`, leaves `saved` bytes for its
backward, and needs `worst` bytes at its own worst moment, beside what earlier blocks have saved. So from the last block
to the first,

    peak(i) = max(worst(i), saved(i) + peak(i + 1)),

and a dynamic program keeps the Pareto front of peak and time.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from snugfit.cost.resident import Resident
from snugfit.cost.simulator import Timeline, simulate
from snugfit.ir.nodes import Primitive
from snugfit.ir.schedule import Schedule
from snugfit.remat.min_cut import FREE, PRICES, all_inside_blocks
from snugfit.remat.nested import reading_blocks
from snugfit.remat.nested_dp import Chain, NestedPlan, nested_plans
from snugfit.schedule.scheduler import Decisions, Scheduler
from snugfit.search.block_options import far_apart, min_cuts, prefetching, uniform
from snugfit.search.pareto import Candidate, non_dominated

_REPAIRS = 4


class _Trial(NamedTuple):
    """One set of decisions, scheduled and simulated."""

    scheduler: Scheduler
    decisions: Decisions
    schedule: Schedule
    timeline: Timeline


def no_remat(scheduler: Scheduler, base: Decisions, resident: Resident) -> Iterator[Candidate]:
    """The candidates that recompute only what the user marked, or what costs no time."""
    options = uniform(scheduler, base, min_cuts(scheduler, base.blocks, FREE))[:-1]
    for option, depth in itertools.product(options, (math.inf, 1) if scheduler.has_param_comm else (0,)):
        yield from _candidates(_trial(scheduler, prefetching(option, depth), resident))


def mixed(scheduler: Scheduler, base: Decisions, resident: Resident) -> Iterator[Candidate]:
    """The block DP's candidates, in which each block has an option of its own."""
    cuts = min_cuts(scheduler, base.blocks, PRICES)
    plain = uniform(scheduler, base, far_apart(cuts, scheduler) if scheduler.is_large else cuts)
    # Prefetching needs memory for its buffers, so some options do without.
    by_depth = {1: plain[:-1], 0: plain[::-2]} if scheduler.has_param_comm else {0: plain}
    options = [prefetching(option, depth) for depth, some in by_depth.items() for option in some]
    trials = [_trial(scheduler, option, resident) for option in options]
    saved = np.array([_saved_by_block(trial) for trial in trials])
    saved_earlier = saved.cumsum(1) - saved
    for accumulating in (False, True):
        seconds, memory = _by_block(trials, accumulating)
        for total, peak, picks in _block_dp(seconds, memory - saved_earlier, saved):
            total, peak = total + resident.optimizer.seconds, max(peak, trials[0].timeline.outside_peak)
            yield Candidate(total, peak, accumulating, scheduler, resident, functools.partial(_merged, options, picks))


def nested(scheduler: Scheduler, base: Decisions, resident: Resident) -> Iterator[Candidate]:
    """The candidates of nested remat, which also drop what crosses from block to block."""
    flow, costs, blocks = scheduler.flow, scheduler.costs, base.blocks
    options = [prefetching(option, 0) for option in uniform(scheduler, base, [all_inside_blocks(flow, blocks)])]
    trials = [_trial(scheduler, option, resident) for option in options]
    reading = reading_blocks(flow, blocks)
    count = max(blocks.values()) + 1
    inputs, forward, saved_earlier = np.zeros((count, count + 1)), np.zeros(count), np.zeros(count)
    saved = set(trials[-1].schedule.live_values(trials[-1].schedule.pause_index))
    for value, (*_, last) in reading.items():
        inputs[blocks[flow.writer[value]] + 1 : last + 1, last + 1] += costs.bytes(value)
        saved_earlier[last + 1 :] += costs.bytes(value) * (value in saved)
    for step, seconds in zip(trials[0].schedule.steps, trials[0].timeline.seconds, strict=True):
        forward[step.place.block] += seconds * (not step.backward)
    has_skips = any(later > earlier + 2 for each in reading.values() for earlier, later in itertools.pairwise(each))

    def tried(plan: NestedPlan, drops_skips: bool) -> _Trial:
        decisions = replace(_merged(options, plan.picks), depths=plan.depths, drops_skips=drops_skips)
        return _trial(scheduler, decisions, resident)

    for accumulating in (False, True) if resident.gradients else (True,):
        times, memory = _by_block(trials, accumulating)
        chain = Chain(times, memory - saved_earlier, inputs.cumsum(1), forward)
        plans = list(nested_plans(chain))
        if plans and accumulating:  # the smallest plan gets the smallest chunks throughout
            plans[0] = plans[0]._replace(picks=memory.argmin(0).tolist())
        for plan in plans:
            yield from _candidates(tried(plan, drops_skips=False))
    # The DP ignores the memory that rerunning forward takes. Add what its smallest plan overshoots, and solve again.
    for _ in range(_REPAIRS):
        if (smallest := next(nested_plans(chain), None)) is None:
            return
        trial = tried(smallest, has_skips)
        yield from _candidates(trial)
        excess = _by_block([trial], accumulating=True)[1][0] - smallest.memory
        if excess.max() <= 0:
            return
        chain = chain._replace(worst=chain.worst + np.minimum(excess.clip(0), smallest.memory - chain.worst.min(0)))


def _trial(scheduler: Scheduler, decisions: Decisions, resident: Resident) -> _Trial:
    schedule = scheduler.schedule(decisions)
    return _Trial(scheduler, decisions, schedule, simulate(schedule, scheduler.costs, resident))


def _candidates(trial: _Trial) -> list[Candidate]:
    """For a call that finds no gradients, and for one that accumulates."""
    scheduler, decisions, _, timeline = trial
    peak, resident = timeline.peak, timeline.resident
    seconds = sum(timeline.seconds) + resident.optimizer.seconds
    return [Candidate(seconds, peak(each), each, scheduler, resident, lambda: decisions) for each in (False, True)]


def _merged(options: Sequence[Decisions], picks: Sequence[int]) -> Decisions:
    blocks, chosen = options[0].blocks, [options[pick] for pick in picks]
    return replace(
        options[0],
        recomputed=frozenset(op for op, block in blocks.items() if op in chosen[block].recomputed),
        chunks={loop: chosen[blocks[loop]].chunks[loop] for loop in options[0].chunks},
        repeating=frozenset(block for block, option in enumerate(chosen) if block in option.repeating),
        prompt=frozenset(block for block, option in enumerate(chosen) if block in option.prompt),
        prefetch_depth={block: option.prefetch_depth[block] for block, option in enumerate(chosen)},
    )


def _saved_by_block(trial: _Trial) -> list[int]:
    """A saved value counts for the block whose backward reads it last, or else for the block that made it."""
    scheduler, decisions, schedule, _ = trial
    saved, pause = [0] * (max(decisions.blocks.values()) + 1), schedule.pause_index
    backward = itertools.takewhile(lambda step: step.target is not Primitive.TOTAL_NORM, schedule.steps[pause + 1 :])
    last_reader = {value: step.place.block for step in backward for value in step.reads}
    for value in schedule.live_values(pause):
        saved[last_reader.get(value, decisions.blocks[scheduler.flow.writer[value]])] += scheduler.costs.bytes(value)
    return saved


def _by_block(trials: Sequence[_Trial], accumulating: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each trial and each block, the time and the peak."""
    blocks = [[step.place.block for step in trial.schedule.steps] for trial in trials]
    shape = len(trials), max(map(max, blocks)) + 1
    seconds, memory = np.zeros(shape), np.zeros(shape, dtype=np.int64)
    for row, trial in enumerate(trials):
        np.add.at(seconds[row], blocks[row], trial.timeline.seconds)
        np.maximum.at(memory[row], blocks[row], trial.timeline.memory(accumulating))
    return seconds, memory


def _block_dp(seconds: np.ndarray, worst: np.ndarray, saved: np.ndarray) -> Iterator[tuple[float, int, list[int]]]:
    """The time, peak and options of each point. Each argument has a row for each option and a column for each block."""
    times, peaks = np.zeros(1), np.zeros(1, dtype=np.int64)
    trail = []
    for block in reversed(range(seconds.shape[1])):
        all_times = (seconds[:, block, None] + times).ravel()
        all_peaks = np.maximum(worst[:, block, None], saved[:, block, None] + peaks).ravel()
        kept = non_dominated(all_times, all_peaks)
        trail.append(np.divmod(kept, len(times)))
        times, peaks = all_times[kept], all_peaks[kept]
    for point, (total, peak) in enumerate(zip(times, peaks, strict=True)):
        picks = []
        for options, rests in reversed(trail):
            picks.append(int(options[point]))
            point = rests[point]
        yield float(total), int(peak), picks
