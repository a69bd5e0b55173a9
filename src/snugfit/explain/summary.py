"""Puts the search's choices into words."""

import itertools
from collections import defaultdict

from snugfit.codegen.program import Source
from snugfit.cost.simulator import total_bytes
from snugfit.errors import BudgetError
from snugfit.explain.breakdown import collapsed, largest_tensors, peak_by_kind
from snugfit.explain.gradients import describe_gradients
from snugfit.explain.offloading import advise_on_offloading, describe_offloading
from snugfit.explain.sharding import describe
from snugfit.ir.attributes import attrs
from snugfit.ir.nodes import aten, family, is_backward
from snugfit.ir.sizes import Sizes, evaluate
from snugfit.ir.update import UpdateSpec
from snugfit.ops.traits import MATMULS
from snugfit.options import Options
from snugfit.search.gather_cache import CachedGathers
from snugfit.search.peak_verifier import Choice, Choices
from snugfit.search.selection import Selection
from snugfit.units import format_bytes

_LARGEST_SHOWN = 4


def details(
    selected: Selection, kept: CachedGathers, source: Source, sizes: Sizes, backend: str, update: UpdateSpec | None
) -> dict[str, str]:
    return (
        _schedules(selected.choices, kept, sizes)
        | describe_gradients(selected.choices.accumulating, update)
        | describe_offloading(selected.choices)
        | describe(selected.sharded, selected.choices.fresh, kept)
        | {"backend": f"{backend}, {len(source.segments)} distinct segments" if source.segments else backend}
    )


def _schedules(choices: Choices, kept: CachedGathers, sizes: Sizes) -> dict[str, str]:
    fresh, accumulating = choices
    lines = {
        "at the peak": _breakdown(choices.largest, kept.peak),
        "sizes": ", ".join(f"{name} <= {size}" for name, size in sizes.items() if not isinstance(size, float))
        or "fixed",
        "recomputed": _recomputation(fresh),
    }
    if accumulating is not fresh:
        lines["accumulating"] = f"recomputes {_recomputation(accumulating)}"
    return lines | ({"chunked": "\n".join(loops)} if (loops := _loops(fresh) or _loops(accumulating)) else {})


def _loops(choice: Choice) -> list[str]:
    """A line for each kind of loop in forward: where it is, its chunks, and the tensor that it keeps from existing."""
    kinds: dict[tuple[str, str], list[int]] = defaultdict(list)
    for step in choice.schedule.steps:
        if step.body and not step.backward and step.chunks(choice.costs.sizes) > 1:
            sizes, loop = choice.costs.sizes, step.target
            paths = [
                attrs(node).module.split(".")
                for node in loop.body.nodes
                if family(node) in (*MATMULS, aten.convolution)
            ]
            shared = (
                parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
            )
            where = collapsed(".".join(shared)) or "the whole step"
            extent, shape = evaluate(loop.extent, sizes), loop.widest.geometry(sizes)[0]
            along = f"along {extent if isinstance(loop.extent, int) else loop.extent}"
            kinds[f"{where} {along}", f"{shape} would take {format_bytes(loop.widest.nbytes(sizes))}"].append(
                step.chunks(sizes)
            )
    return [
        f"{what}, in {' to '.join(map(str, sorted({min(counts), max(counts)})))} chunks, as {why}"
        for (what, why), counts in kinds.items()
    ]


def refusal(smallest: Choice, options: Options, update: UpdateSpec | None, with_a_disk: int | None) -> BudgetError:
    needs, has_forward = options.allowance.budget_for(smallest.needs), options.forward is not None
    given = format_bytes(options.budget) + ("" if options.budget == options.asked else " that are usable on the device")
    lines = [
        f"the step needs {format_bytes(needs)} ({needs:,} bytes), more than the {given}.",
        f"At the peak of the smallest plan: {_breakdown(smallest)}.",
    ]
    if largest := [each for each in largest_tensors(smallest)[:_LARGEST_SHOWN] if each.bytes > smallest.peak / 1000]:
        lines.append("Its largest activations:")
        lines += [
            f"  {format_bytes(each.bytes):>10}  {list(each.shape)} from {each.origin} ({each.source})"
            + f", {each.count} times" * (each.count > 1)
            for each in largest
        ]
    timeline = smallest.timeline
    if timeline.returned > 0.1 * (smallest.peak - total_bytes(timeline.resident)):
        example = (
            "forward= return only the loss" if has_forward else "forward=lambda model, **batch: model(**batch).loss"
        )
        lines.append(
            f"The outputs take {format_bytes(timeline.returned)}, and their gradients as much again. If only the loss "
            f"is needed, {'let' if has_forward else 'pass'} {example}, so that the rest need never exist whole."
        )
    if update and update.holds_gradients:
        lines.append(f"All gradients must exist at once, since {update.reason}.")
    lines += advise_on_offloading(smallest, options, with_a_disk)
    if needs > smallest.needs:
        lines.append(f"Of what it needs, {format_bytes(needs - smallest.needs)} is for fragmentation on the GPU.")
    return BudgetError("\n".join(lines), needs, peak_by_kind(smallest))


def _breakdown(choice: Choice, with_kept: int = 0) -> str:
    parts = peak_by_kind(choice, with_kept).items()
    return ", ".join(f"{name} {format_bytes(size)}" for name, size in parts if size > choice.peak / 1000)


def _recomputation(choice: Choice) -> str:
    ops = choice.schedule.recomputed
    again = [step for step in choice.schedule.steps if step.body and step.backward and is_backward(step.ops[0])]
    loops = sum(bool(step.writes) for step in again)
    notes = [f"each chunk of {loops} loops"] * bool(loops)
    notes += ["nested"] * any(step.place.role == "nested_remat" for step in choice.schedule.steps)
    if not ops:
        return "; ".join(notes) or "nothing"
    kernels = len(ops & {step.ops[0] for step in choice.schedule.steps if step.backward and not step.fused})
    forward = sum(
        not is_backward(op) for step in choice.schedule.steps if not (step.backward or step.transfer) for op in step.ops
    )
    where = f"{kernels} as kernels of their own" if kernels else "all inside fused segments"
    return "; ".join([f"{len(ops)} of forward's {forward} ops" + (f", {where}" if kernels < len(ops) else ""), *notes])
