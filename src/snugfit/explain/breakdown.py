"""Works out where a selected plan's memory, modules and collectives go."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from snugfit.cost.kernels import Costs
from snugfit.escaping import printable
from snugfit.ir.attributes import attrs
from snugfit.ir.nodes import COLLECTIVES, Primitive, family, first, is_backward, is_weight, producer, spec
from snugfit.ir.placements import WeightDims
from snugfit.ir.schedule import Phase, Schedule, Step
from snugfit.report.breakdown import Breakdown, CollectiveRow, ModuleRow, TensorRow, pareto_curve
from snugfit.search.peak_verifier import Choice
from snugfit.search.selection import Selection

_MOMENTS, _TENSORS = 400, 12


def breakdown(selected: Selection) -> Breakdown:
    choice = selected.choices.largest
    curve = pareto_curve(selected.points) or [(choice.peak, choice.seconds)]
    modules = _modules(choice, dict(selected.sharded.weights))
    return Breakdown(*_timeline(choice), curve, modules, largest_tensors(choice), _collectives(choice))


def collapsed(path: str) -> str:
    """A module's path as it is shown."""
    return printable(re.sub(r"(?<![^.])\d+(?![^.])", "*", path))


def peak_by_kind(choice: Choice, with_kept: int = 0) -> dict[str, int]:
    """`with_kept` is the peak when some weights stay gathered between micro-batches."""
    timeline = choice.timeline
    kinds = _by_kind(choice, _peak_step(choice))
    if sum(kinds.values()) < timeline.outside_peak:
        kinds = dict.fromkeys(kinds, 0) | {kind: kinds[kind] for kind in ("weights", "inputs and reserve")}
        kinds["a weight being built"] = timeline.resident.building
    return kinds | ({"weights kept gathered": with_kept - choice.peak} if with_kept > choice.peak else {})


def largest_tensors(choice: Choice) -> list[TensorRow]:
    """Of the activations at the peak."""
    index, rows = _peak_step(choice), dict[tuple[object, ...], TensorRow]()
    gradients, live = (
        {each.value for each in choice.gradient_lives},
        [] if index is None else choice.schedule.live_values(index),
    )
    values = [each for each in live if each not in gradients and not is_weight(each)]
    for value in sorted(values, key=choice.costs.bytes, reverse=True):
        op = producer(value)
        what = "an output's gradient" if op.target is Primitive.PAUSE else family(op).__name__
        origin = f"{what} in {collapsed(attrs(op).module)}" if attrs(op).module else what
        source = "backward of " * is_backward(op) + attrs(op).source.rpartition("site-packages/")[2]
        alike = choice.costs.bytes(value), tuple(spec(value).geometry(choice.costs.sizes)[0]), origin, source
        rows[alike] = TensorRow(*alike, count=1 + (rows[alike].count if alike in rows else 0))
    return list(rows.values())[:_TENSORS]


def _peak_step(choice: Choice) -> int | None:
    """The index of the step at the peak, or None if that is in the optimizer's step."""
    memory = choice.timeline.memory(choice.accumulating)
    return memory.index(max(memory)) if max(memory) >= choice.timeline.optimizer_peak else None


def _by_kind(choice: Choice, index: int | None) -> dict[str, int]:
    timeline, resident = choice.timeline, choice.timeline.resident
    waiting, stepping = (0, 0) if index is None else _in_updates(choice, index)
    held = resident.gradients if index is None or choice.accumulating else timeline.ready_gradients[index]
    weights, state = (0, 0) if index is None else choice.loaded[index]
    return {
        "weights": resident.weights + weights,
        "optimizer state": resident.optimizer.state + state,
        "inputs and reserve": resident.inputs + resident.reserve,
        "gradients": held + waiting,
        "activations": timeline.returned
        if index is None
        else timeline.live[index] - waiting - stepping - weights - state,
        "optimizer temporaries": resident.optimizer.temporaries if index is None else stepping,
    }


def _in_updates(choice: Choice, index: int) -> tuple[int, int]:
    """Of what the graph holds at a step: the gradients that wait for their updates, and the optimizer's temporaries."""
    step, costs = choice.schedule.steps[index], choice.costs
    stepping = costs.workspace(step) if step.target is Primitive.UPDATE else 0
    waiting = sum(costs.bytes(each.value) for each in choice.gradient_lives if each.start <= index <= each.stop)
    return min(waiting, choice.timeline.live[index] - stepping), stepping


def _timeline(choice: Choice) -> tuple[list[float], dict[str, list[int]]]:
    """Runs of steps are each shown by their worst, so that the peak is never lost."""
    timeline = choice.timeline
    totals, starts = np.array(timeline.memory(choice.accumulating)), [0.0, *itertools.accumulate(timeline.seconds)]
    runs = np.array_split(np.arange(len(totals)), min(len(totals), _MOMENTS))
    states = [*(_by_kind(choice, int(run[totals[run].argmax()])) for run in runs), _by_kind(choice, None)]
    moments = [*(starts[run[0]] for run in runs), starts[-1], starts[-1] + timeline.resident.optimizer.seconds]
    return moments, {kind: [state[kind] for state in states] for kind in states[0]}


def flattened(schedule: Schedule, costs: Costs) -> Iterator[tuple[Step, Step, Costs, int]]:
    """Each step, within loops too, with the outer step that holds it and how often it runs."""
    for outer in schedule.steps:
        if outer.body:
            times = outer.chunks(costs.sizes)
            yield from ((step, outer, costs.in_chunk(outer.chunk), times) for step in outer.body.steps)
        elif not outer.transfer:
            yield outer, outer, costs, 1


def _modules(choice: Choice, weights: dict[str, WeightDims]) -> list[ModuleRow]:
    paths, saved, recomputed, chunked = dict[str, None](), Counter[str](), set[str](), set[str]()
    for step, outer, _, times in flattened(choice.schedule, choice.costs):
        for op in step.ops:
            paths[path := attrs(op).module] = None
            chunked |= {path} if times > 1 else set()
            is_again = outer.backward and (not is_backward(op) or attrs(op).displaced)
            recomputed |= {path} if is_again and not attrs(op).param_comm else set()
    for value in choice.schedule.live_values(choice.schedule.pause_index):
        saved[attrs(producer(value)).module] += choice.costs.bytes(value)
    layouts: dict[str, dict[str, None]] = defaultdict(dict)
    for name, dims in weights.items():
        path, _, own = name.rpartition(".")
        paths.setdefault(path)
        words = ", ".join("whole" if dim is None else f"dim {dim}" for dim in dims)
        layouts[collapsed(path)][f"{own}: {words or 'whole'}"] = None
    groups: dict[str, set[str]] = defaultdict(set)
    for path in paths:
        groups[collapsed(path)].add(path)
    return [
        ModuleRow(
            name,
            len(all_),
            "; ".join(layouts[name]),
            sum(saved[each] for each in all_),
            len(all_ & recomputed),
            len(all_ & chunked),
        )
        for name, all_ in groups.items()
    ]


def _collectives(choice: Choice) -> list[CollectiveRow]:
    totals: dict[tuple[str, int, str], np.ndarray] = defaultdict(lambda: np.zeros(3, dtype=np.int64))
    for step, outer, costs, times in flattened(choice.schedule, choice.costs):
        for op in step.ops if step.target in COLLECTIVES and step.phase is not Phase.WAIT else ():
            size = max(spec(each).nbytes(costs.sizes) for each in (op, first(op)))
            key = family(op).__name__, op.kwargs["axis"], "backward" if outer.backward else "forward"
            totals[key] += times * np.array([1, size, step.phase is Phase.START])  # type: ignore[index]
    return [CollectiveRow(*key, *total.tolist()) for key, total in totals.items()]
