"""The options that a graph's blocks choose from: what to recompute, how large the chunks are, how far to prefetch."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

from torch import fx

from snugfit.ir.nodes import has_effect
from snugfit.ir.sizes import Sizes, evaluate
from snugfit.ir.step import Loop
from snugfit.remat.blocks import Blocks
from snugfit.remat.min_cut import recomputation_choices
from snugfit.schedule.scheduler import Decisions, Scheduler

_SMALLEST_CHUNK = 16
_CHUNK_OPTIONS, _FEW_CHUNK_OPTIONS = 8, 5
_MOST_PIECES = 128  # of a weight, each of which costs a call of the optimizer
_DISTINCT = 0.08  # of forward's time, by which the options of a large graph differ at least


def min_cuts(scheduler: Scheduler, blocks: Blocks, prices: Sequence[float]) -> list[frozenset[fx.Node]]:
    return recomputation_choices(scheduler.flow, blocks, scheduler.costs, scheduler.fusable, prices)


def kernel_seconds(ops: Iterable[fx.Node], scheduler: Scheduler) -> float:
    """Of those that run as kernels of their own."""
    return sum(scheduler.costs.op_seconds(op) for op in ops if op not in scheduler.fusable)


def far_apart(cuts: list[frozenset[fx.Node]], scheduler: Scheduler) -> list[frozenset[fx.Node]]:
    """The first, and of each run that recomputes about as much, the one that saves least.

    Which prices tell a layer's matmuls apart depends on its width and on the device, so all are tried.
    """
    seconds = functools.partial(kernel_seconds, scheduler=scheduler)
    step, kept, start = _DISTINCT * seconds(scheduler.flow.forward), cuts[:1], -math.inf
    for cut in cuts[1:]:
        if seconds(cut) - start > step:
            kept.append(cut)
            start = seconds(cut)
        kept[-1] = cut
    return kept


def uniform(scheduler: Scheduler, base: Decisions, sets: list[frozenset[fx.Node]]) -> list[Decisions]:
    """From the fastest to the smallest: each recomputes the next set of ops, and has smaller chunks."""
    # Inside a fused kernel it costs next to nothing to repeat a pointwise op. Elsewhere it is a last resort.
    remat = [(ops, bool(scheduler.fusable)) for ops in sets] + [(sets[-1], not scheduler.fusable)]
    sizes = chunk_sizes(scheduler, _FEW_CHUNK_OPTIONS if scheduler.is_large else _CHUNK_OPTIONS)
    options, count = [], max([len(remat), *map(len, sizes.values())])
    everywhere, nowhere = frozenset(base.blocks.values()), frozenset[int]()
    for index in range(count):
        ops, repeats = remat[min(index, len(remat) - 1)]
        chunks = {op: each[min(index, len(each) - 1)] for op, each in sizes.items()}
        repeating, prompt = (everywhere if is_so else nowhere for is_so in (repeats, index >= count // 2))
        options.append(replace(base, recomputed=ops, chunks=chunks, repeating=repeating, prompt=prompt))
    return options


def chunk_sizes(scheduler: Scheduler, count: int = _CHUNK_OPTIONS) -> dict[fx.Node, list[int]]:
    """For each loop, from the largest."""
    loops = (op for op in scheduler.flow.ops if isinstance(op.target, Loop))
    return {op: _chunk_sizes(op, scheduler.costs.sizes, count) for op in loops}


def _chunk_sizes(op: fx.Node, sizes: Sizes, count: int) -> list[int]:
    extent = evaluate(cast(Loop, op.target).extent, sizes)
    smallest = _SMALLEST_CHUNK if extent > 4 * _SMALLEST_CHUNK else 1
    if has_effect(op):  # it runs over the rows of a weight
        smallest = max(smallest, math.ceil(extent / _MOST_PIECES))
    ratio = max((extent / smallest) ** (1 / (count - 1)), 2)
    return list(dict.fromkeys(max(math.ceil(extent / ratio**step - 1e-6), smallest) for step in range(count)))


def prefetching(option: Decisions, depth: float) -> Decisions:
    return replace(option, prefetch_depth=dict.fromkeys(option.blocks.values(), depth))
