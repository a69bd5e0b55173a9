"""Puts into words what becomes of a plan's gradients."""

from collections import Counter

from snugfit.escaping import printable
from snugfit.ir.attributes import attrs
from snugfit.ir.nodes import Primitive, first, slot_of, storage
from snugfit.ir.schedule import Phase
from snugfit.ir.sizes import evaluate
from snugfit.ir.step import update_in
from snugfit.ir.update import UpdateSpec
from snugfit.search.peak_verifier import Choice
from snugfit.units import format_bytes

_NAMED = 3  # weights


def describe_gradients(choice: Choice, update: UpdateSpec | None) -> dict[str, str]:
    if update and update.holds_gradients:
        lines = [f"all are held until the optimizer's step, since {update.reason}"]
    else:
        lines = _updates(choice)
    on_host = sum(len(step.ops) for step in choice.schedule.steps if step.phase is Phase.ON_HOST)
    lines += [f"{on_host} weights are updated on the host"] * bool(on_host)
    lines += _in_pieces(choice)
    return {"gradients": "\n".join(lines)} if lines else {}


def _updates(choice: Choice) -> list[str]:
    steps, sizes = choice.schedule.steps, choice.costs.sizes
    calls = [step for step in steps if update_in(step.ops[0]) and step.phase is not Phase.MEASURE]
    norm = next((at for at, step in enumerate(steps) if step.target is Primitive.TOTAL_NORM), None)
    if norm is None or not calls:
        count = sum(step.chunks(sizes) if step.body else 1 for step in calls)
        how = "in one update after backward" if count == 1 and calls[0] is steps[-1] else f"in {count} updates"
        return [f"used up {how}"] * bool(calls)
    made_again, is_kept = (
        {value for step in steps[norm:] if not step.transfer for value in step.writes},
        Counter[bool](),
    )
    for op in (op for step in calls for op in step.ops):
        cost = attrs(update_in(op) or op).update_cost
        assert cost
        is_kept[op.target is Primitive.UPDATE and storage(first(op)) not in made_again] += cost.nbytes
    fates = {True: "kept until their norm is known", False: "computed again after the norm"}
    return [", and ".join(f"{format_bytes(is_kept[key])} {fate}" for key, fate in fates.items() if is_kept[key])]


def _in_pieces(choice: Choice) -> list[str]:
    """Those with the most rows first."""
    steps, sizes, loops = choice.schedule.steps, choice.costs.sizes, {}
    buffers = {step.ops[0] for step in steps if step.target is Primitive.GRAD_BUFFER}
    for step in steps:
        if step.body and (user := update_in(step.ops[0]) or next(iter(buffers.intersection(step.reads)), None)):
            loops[printable(slot_of(user).name)] = step
    ordered = sorted(loops.items(), key=lambda item: -evaluate(item[1].target.extent, sizes))
    named = [f"{name} in {count} pieces" for name, step in ordered if (count := step.chunks(sizes)) > 1]
    more = f", and {len(named) - _NAMED} more in pieces" * (len(named) > _NAMED)
    return [", ".join(named[:_NAMED]) + more] * bool(named)
