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
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
from torch import fx

from snugfit.cost.resident import Resident
from snugfit.cost.simulator import Timeline, simulate
from snugfit.ir.nodes import Primitive, has_effect
from snugfit.ir.schedule import Schedule
from snugfit.ir.sizes import Sizes, evaluate
from snugfit.ir.step import Loop
from snugfit.remat.blocks import Blocks
from snugfit.remat.min_cut import FREE, PRICES, all_inside_blocks, recomputation_choices
from snugfit.remat.nested import reading_blocks
from snugfit.remat.nested_dp import Chain, NestedPlan, nested_plans
from snugfit.schedule.scheduler import Decisions, Scheduler
from snugfit.search.pareto import Candidate, non_dominated

_SMALLEST_CHUNK = 16
_CHUNK_OPTIONS, _FEW_CHUNK_OPTIONS = 8, 5
_MOST_PIECES = 128  # of a weight, each of which costs a call of the optimizer
_DISTINCT = 0.08  # of forward's time, by which the options of a large graph differ at least
_REPAIRS = 4


class _Trial(NamedTuple):
    """One set of decisions, scheduled and simulated."""

    scheduler: Scheduler
    decisions: Decisions
    schedule: Schedule
    timeline: Timeline


def no_remat(scheduler: Scheduler, base: Decisions, resident: Resident) -> Iterator[Candidate]:
    """The candidates that recompute only what the user marked, or what costs no time."""
    options = _options(scheduler, base, _min_cuts(scheduler, base.blocks, FREE))[:-1]
    for option, depth in itertools.product(options, (math.inf, 1) if scheduler.has_param_comm else (0,)):
        yield from _candidates(_trial(scheduler, _prefetching(option, depth), resident))


def mixed(scheduler: Scheduler, base: Decisions, resident: Resident) -> Iterator[Candidate]:
    """The block DP's candidates, in which each block has an option of its own."""
    cuts = _min_cuts(scheduler, base.blocks, PRICES)
    plain = _options(scheduler, base, _far_apart(cuts, scheduler) if scheduler.is_large else cuts)
    # Prefetching needs memory for its buffers, so some options do without.
    by_depth = {1: plain[:-1], 0: plain[::-2]} if scheduler.has_param_comm else {0: plain}
    options = [_prefetching(option, depth) for depth, some in by_depth.items() for option in some]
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
    options = [_prefetching(option, 0) for option in _options(scheduler, base, [all_inside_blocks(flow, blocks)])]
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


def _min_cuts(scheduler: Scheduler, blocks: Blocks, prices: Sequence[float]) -> list[frozenset[fx.Node]]:
    return recomputation_choices(scheduler.flow, blocks, scheduler.costs, scheduler.fusable, prices)


def _far_apart(cuts: list[frozenset[fx.Node]], scheduler: Scheduler) -> list[frozenset[fx.Node]]:
    """The first, and of each run that recomputes about as much, the one that saves least.

    Which prices tell a layer's matmuls apart depends on its width and on the device, so all are tried.
    """

    def seconds(ops: Iterable[fx.Node]) -> float:
        return sum(scheduler.costs.op_seconds(op) for op in ops if op not in scheduler.fusable)

    step, kept, start = _DISTINCT * seconds(scheduler.flow.forward), cuts[:1], -math.inf
    for cut in cuts[1:]:
        if seconds(cut) - start > step:
            kept.append(cut)
            start = seconds(cut)
        kept[-1] = cut
    return kept


def _options(scheduler: Scheduler, base: Decisions, sets: list[frozenset[fx.Node]]) -> list[Decisions]:
    """From the fastest to the smallest: each recomputes the next set of ops, and has smaller chunks."""
    # Inside a fused kernel it costs next to nothing to repeat a pointwise op. Elsewhere it is a last resort.
    remat = [(ops, bool(scheduler.fusable)) for ops in sets] + [(sets[-1], not scheduler.fusable)]
    count = _FEW_CHUNK_OPTIONS if scheduler.is_large else _CHUNK_OPTIONS
    sizes = {op: _chunk_sizes(op, scheduler.costs.sizes, count) for op in base.blocks if isinstance(op.target, Loop)}
    options, count = [], max([len(remat), *map(len, sizes.values())])
    everywhere, nowhere = frozenset(base.blocks.values()), frozenset[int]()
    for index in range(count):
        ops, repeats = remat[min(index, len(remat) - 1)]
        chunks = {op: each[min(index, len(each) - 1)] for op, each in sizes.items()}
        repeating, prompt = (everywhere if is_so else nowhere for is_so in (repeats, index >= count // 2))
        options.append(replace(base, recomputed=ops, chunks=chunks, repeating=repeating, prompt=prompt))
    return options


def _chunk_sizes(op: fx.Node, sizes: Sizes, count: int) -> list[int]:
    extent = evaluate(cast(Loop, op.target).extent, sizes)
    smallest = _SMALLEST_CHUNK if extent > 4 * _SMALLEST_CHUNK else 1
    if has_effect(op):  # it runs over the rows of a weight
        smallest = max(smallest, math.ceil(extent / _MOST_PIECES))
    ratio = max((extent / smallest) ** (1 / (count - 1)), 2)
    return list(dict.fromkeys(max(math.ceil(extent / ratio**step - 1e-6), smallest) for step in range(count)))


def _prefetching(option: Decisions, depth: float) -> Decisions:
    return replace(option, prefetch_depth=dict.fromkeys(option.blocks.values(), depth))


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
