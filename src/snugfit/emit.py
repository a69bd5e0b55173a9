"""The compiler's last stage: from the search's selection to an executable."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from torch import fx

from snugfit.capture.step_graph import Capture, Request
from snugfit.codegen.program import generate
from snugfit.distributed.ranks import Alone, Ranks
from snugfit.executable import Executable, Owned, Routine
from snugfit.explain import summary
from snugfit.explain.breakdown import breakdown, peak_by_kind
from snugfit.ir import passes
from snugfit.ir.nodes import Primitive, aten, first, is_backward, result_of, slot_of, storage
from snugfit.ir.offload import Space
from snugfit.ir.schedule import Step
from snugfit.ir.step import update_in
from snugfit.job import Job
from snugfit.ops.division import Split
from snugfit.report.plan import Plan
from snugfit.search import replay
from snugfit.search.gather_cache import cache_gathers
from snugfit.search.peak_verifier import Choice
from snugfit.search.selection import Selection
from snugfit.sharding import space as sharding


def emit(job: Job, captured: Capture, selected: Selection, ranks: Ranks | Alone) -> Executable:
    options, request, choices, sharded = job.options, job.request, selected.choices, selected.sharded
    schedules = choices.schedules()
    source = generate(schedules, sharded.step.sizes, job.device, on_mesh=request.batch_dims is not None)
    passes.dump("emit.py", lambda: source.text)
    cached = cache_gathers(choices, options.room, ranks.largest)
    record = replay.record(job, captured.step, selected)
    ranks.require_same("their plans", [record.ways, *record.schedules], "All need the same snugfit and torch")
    footprint = choices.footprint
    plan = Plan(
        peak_memory=cached.peak,
        peak_by_kind=peak_by_kind(choices.largest, cached.peak),
        step_time=selected.seconds,
        tokens=_tokens(request),
        budget=options.budget,
        backend=options.backend,
        recomputed=len(choices.fresh.schedule.recomputed),
        details=summary.details(selected, cached, source, captured.step.sizes, options.backend, request.update),
        record=record,
        anatomy=breakdown(selected),
        host_memory=footprint.bytes_in(Space.HOST),
        disk_bytes=footprint.bytes_in(Space.DISK),
        code=source.text,
    )
    names, steps = list(schedules), [step for schedule in schedules.values() for step in schedule.steps]
    return Executable(
        plan,
        captured.interface,
        source.segments,
        fresh=_routine(names[0], choices.fresh),
        accumulating=_routine(names[-1], choices.accumulating),
        resident=selected.resident,
        on_device=choices.accumulating.timeline.resident,
        footprint=footprint,
        needs=max(choices.fresh.needs, selected.needs, cached.peak),
        no_remat_bytes=max(selected.no_remat_bytes, cached.peak),
        input_orders=tuple((each.slot, each.order) for each in request.tape.sources if each.is_copied and each.order),
        added_in_place=tuple({slot_of(step.ops[0]) for step in steps if step.target is Primitive.GRAD_BUFFER}),
        rows=job.rows,
        shares=sharded.shares,
        output_splits=output_splits(job, captured, sharded.proposal.problem.space) if sharded.proposal else (),
        cached_gathers=cached.keys,
    )


def output_splits(job: Job, captured: Capture, space: sharding.Space) -> tuple[Split | None, ...]:
    tape = job.request.tape
    late = {index: space.constant_splits[slot] for slot, index in captured.interface.late_outputs.items()}
    return *space.output_splits[: len(tape.outputs)], *map(late.get, range(len(tape.late_outputs)))


def _tokens(request: Request) -> int:
    pairs = zip(request.form.inputs, request.shapes, strict=True)
    words = (shape for form, shape in pairs if len(shape) == 2 and form.dtype in (torch.int32, torch.int64))
    return next(map(math.prod, words), 0)


def _routine(name: str, choice: Choice) -> Routine:
    steps, timeline = choice.schedule.steps, choice.timeline
    pause = steps[choice.schedule.pause_index].ops[0]
    stages = [step.ops for step in steps if step.target is Primitive.GRAD_READY]
    outputs = {index: storage(out) for index, out in enumerate(pause.args) if isinstance(out, fx.Node)}

    def owned(values: Iterable[fx.Node]) -> tuple[Owned, ...]:
        values = dict.fromkeys(values)
        slots = [slot_of(value) for value in values if value.op == "placeholder"]
        return *slots, *(index for index, owner in outputs.items() if owner in values)

    # Autograd does not know that outputs share memory, so it would miss a change to one made through another.
    owners = Counter(outputs[result_of(tangent)[1]] for tangent in pause.users)
    reads = [[owner for owner, count in owners.items() if count > 1]]
    for step in (step for step in steps if step.backward):
        reads[-1] += step.reads
        if step.target is Primitive.GRAD_READY and len(reads) < len(stages):
            reads.append([])
    written = [slot_of(first(step.ops[0])) for step in steps if step.target is aten.copy_.default]
    reread = owned(value for stage in reads for value in stage)
    recomputed_from = owned(value for step in steps for value in _displaced_reads(step, step.backward))
    return Routine(
        name,
        stages=tuple(tuple(map(slot_of, stage)) for stage in stages),
        stage_reads=tuple(map(owned, reads)),
        reread=reread,
        recomputed_from=recomputed_from,
        watched_outputs=tuple(index for index in outputs if index in reread + recomputed_from),
        changed=tuple(slot for slot in written if slot.kind in ("input", "constant")),
        waiting=timeline.waiting + timeline.resident.inputs,
        accumulating_peak=timeline.peak(accumulating=True),
        gradient_bytes=timeline.resident.gradients,
        updates=any(update_in(step.ops[0]) for step in steps),
    )


def _displaced_reads(step: Step, in_backward: bool) -> Iterator[fx.Node]:
    """What forward's ops read while they run again in backward, and backward's while they run early."""
    if step.body:
        inner = {value for each in step.body.steps for value in _displaced_reads(each, in_backward)}
        arguments = zip(step.target.body.find_nodes(op="placeholder"), step.ops[0].args, strict=False)
        yield from (storage(given) for placeholder, given in arguments if placeholder in inner)  # type: ignore[arg-type]
    else:
        displaced = (op for op in step.ops if is_backward(op) != in_backward)
        yield from (storage(value) for op in displaced for value in op.all_input_nodes)
