"""The gather cache: spare memory keeps some weights gathered from one micro-batch to the next."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from snugfit.ir.attributes import GatherKey
from snugfit.ir.nodes import Primitive, first, gather_key, storage
from snugfit.ir.step import update_in
from snugfit.search.pareto import TIE
from snugfit.search.peak_verifier import Choice, Choices


class CachedGathers(NamedTuple):
    keys: frozenset[GatherKey]
    bytes: int
    peak: int


def cache_gathers(choices: Choices, budget: int, worst_of_ranks: Callable[[int], int]) -> CachedGathers:
    """Caches weights in the order of their use while they fit: in the budget, or in the peak if the gain is slight."""
    peak = max(choice.peak for choice in choices)
    if choices.footprint:  # there is no memory to spare
        return CachedGathers(frozenset(), 0, peak)
    steps = [step for choice in choices for step in choice.schedule.steps]
    sizes = {key: choices.fresh.costs.bytes(op) for step in steps for op in step.ops if (key := gather_key(op))}
    # A gathered weight cannot be cached if the step overwrites it, returns it or gives it to autograd.
    lost = {gather_key(storage(first(step.ops[0]))) for step in steps if step.in_place}
    lost |= {
        gather_key(v) for step in steps if step.target in (Primitive.PAUSE, Primitive.GRAD_READY) for v in step.reads
    }
    keys = [key for key in sizes if key not in lost]
    if not keys or not any(step.backward for step in steps) or any(update_in(step.ops[0]) for step in steps):
        return CachedGathers(frozenset(), 0, peak)
    # In a step of two micro-batches, only the second is spared its gathers.
    if _gathering_seconds(choices.accumulating) < TIE * (choices.fresh.seconds + choices.accumulating.seconds):
        budget = peak
    peaks = np.max([_peaks(choice, keys, sizes) for choice in choices], axis=0)
    count = -worst_of_ranks(-int(np.searchsorted(peaks, budget, side="right")))
    peak = max(peak, worst_of_ranks(int(peaks[count - 1]))) if count else peak
    return CachedGathers(frozenset(keys[:count]), sum(sizes[key] for key in keys[:count]), peak)


def _gathering_seconds(choice: Choice) -> float:
    """How long the weights' all-gathers stall the device."""
    pairs = zip(choice.schedule.steps, choice.timeline.seconds, strict=True)
    return sum(seconds for step, seconds in pairs if any(map(gather_key, step.ops)))


def _peaks(choice: Choice, keys: list[GatherKey], sizes: dict[GatherKey, int]) -> list[int]:
    """The peak with the first key cached, the first two, and so on. Each costs its bytes wherever it was not live."""
    spans: dict[GatherKey | None, list[slice]] = {}
    for life in choice.schedule.live_ranges():
        spans.setdefault(gather_key(life.value), []).append(slice(life.start, life.stop + 1))
    memory, peaks = np.array(choice.timeline.memory(choice.accumulating)), []
    for key in keys:
        memory += sizes[key]
        for span in spans.get(key, ()):
            memory[span] -= sizes[key]
        peaks.append(int(memory.max()))
    return peaks
