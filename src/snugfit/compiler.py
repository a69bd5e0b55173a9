"""The compiler: a function from a job to an executable, which changes nothing that it is given.

    capture -> shard -> rewrite -> chunk -> schedule -> offload -> select -> emit

`select` is lazy. It runs the stages before it only for the shardings and chunkings that could still win.
A new pass is a function of a `StepGraph`, listed in `_rewrite` or in `_lower`.
"""

import contextlib
import functools
import warnings
from dataclasses import replace

import numpy as np

from snugfit.capture.ordering import order_by_first_use
from snugfit.capture.state import ModelState
from snugfit.capture.step_graph import Capture, capture
from snugfit.codegen.workspace import Workspaces
from snugfit.cost.kernels import Costs
from snugfit.cost.resident import Resident, parameter_specs
from snugfit.distributed.ranks import Alone, Ranks
from snugfit.emit import emit, output_splits
from snugfit.errors import CaptureError
from snugfit.executable import Executable, OutputSplits
from snugfit.explain.summary import refusal
from snugfit.ir import passes
from snugfit.ir.step import StepGraph
from snugfit.job import Job
from snugfit.progress import Say
from snugfit.rewrites.channels_last import put_channels_last
from snugfit.rewrites.embeddings import add_embedding_gradients_in_place
from snugfit.rewrites.kernel_needs import align_attention_masks, enforce_layouts, tune_matmuls
from snugfit.rewrites.updates import putting_updates_in_graph
from snugfit.schedule.param_comm import mark_param_comm
from snugfit.search import offload_terms, replay, selection, shardings, variants
from snugfit.search.pareto import ParetoFront
from snugfit.search.peak_verifier import PeakVerifier
from snugfit.search.selection import Selection, Stages
from snugfit.sharding.batch_positions import refuse_taking_the_batch_apart
from snugfit.sharding.partition import Sharded
from snugfit.sharding.space import refuse_attention_over_the_batch

_OFFLOADING_POINTS = 8  # on the curve of a report


def compile_step(job: Job, ranks: Ranks | Alone, say: Say) -> Executable:
    """All ranks call it together, and get the same plan."""
    say("capturing the step")
    captured = _capture(job, ranks)
    workspaces = Workspaces(job.device, job.request.state.parameters.values(), job.options.usable, say)
    verifier = PeakVerifier((workspaces.quick, workspaces.exact) if job.options.measuring else (), ranks.largest)
    stages = Stages(
        rewrite=functools.partial(_rewrite, job),
        resident=functools.partial(shardings.resident, job, ranks),
        schedule=functools.partial(_schedule, job, True),
    )
    selected = _replay(job, captured.step, stages, verifier, ranks)
    if selected is None:
        say("choosing how to shard")
        candidates = shardings.propose(job, captured.step, ranks)
        say("choosing what to recompute and to chunk")
        rounds = [
            (
                offload_terms.with_offloading(job, candidates, moves),
                stages._replace(schedule=functools.partial(_schedule, job, moves)),
            )
            for moves in offload_terms.whether_weights_move(job)
        ]
        selected = selection.select(job.options.room, rounds, verifier)
    if selected.needs > job.options.room:
        reachable = offload_terms.floor_with_a_disk(job, selected)
        raise refusal(selected.choices.accumulating, job.options, job.request.update, reachable)
    say("writing the code")
    executable = emit(job, captured, selected, ranks)
    workspaces.finish()
    return executable


def _capture(job: Job, ranks: Ranks | Alone) -> Capture:
    """From the tape to one graph of forward and backward, for the whole batch."""
    request = job.request
    captured = capture(request, job.decompositions)
    step = passes.inspected("capture", captured.step)
    if request.batch_dims is not None:
        passes.apply(step, order_by_first_use)
        if all(dim is None for dim in job.options.batch_dims.values()):
            refuse_attention_over_the_batch(step)
        if job.options.batch is None and ranks.size > 1:
            numbers = {each.slot: request.tape.numbers[each.sites[0]] for each in captured.interface.formulas.inputs}
            refuse_taking_the_batch_apart(step, request.batch_dims, numbers)
    return captured


def _rewrite(job: Job, step: StepGraph) -> None:
    """Once for each rank's graph that is considered."""
    layouts = [put_channels_last] if job.options.fusing else []
    passes.apply(step, add_embedding_gradients_in_place, *layouts, mark_param_comm)
    if job.update:
        costs = job.optimizer.update_costs(parameter_specs(step), job.options.cluster.device)
        passes.apply(step, putting_updates_in_graph(costs, job.update.needs_norm))


def _lower(job: Job, step: StepGraph) -> None:
    """Once for each way to chunk that graph, when its shapes are final."""
    libraries = [tune_matmuls] if job.options.fusing and job.options.cluster.device.one_dnn_flops else []
    passes.apply(step, align_attention_masks, enforce_layouts, *libraries)


def _variants(job: Job, sharded: Sharded) -> variants.Schedulers:
    costs = Costs(sharded.cluster, sharded.step.sizes)
    return variants.schedulers(sharded.step, costs, job.options.fusing, functools.partial(_lower, job), job.piecewise)


def _schedule(job: Job, moves_weights: bool, sharded: Sharded, resident: Resident, offloads: bool) -> ParetoFront:
    """Chunking, recomputation, prefetch, fusion and offloading, as a front of time against memory."""
    terms = offload_terms.terms(job, sharded, moves_weights) if offloads else None
    return ParetoFront(variants.tiers(_variants(job, sharded), resident, terms))


def _replay(
    job: Job, step: StepGraph, stages: Stages, verifier: PeakVerifier, ranks: Ranks | Alone
) -> Selection | None:
    """A saved plan's own decisions, if there is one and they still hold."""
    if job.saved is None:
        return None
    with contextlib.suppress(replay.Outdated):
        sharded = shardings.replayed(job, step, job.saved, ranks)
        stages.rewrite(sharded.step)
        resident = stages.resident(sharded)
        front = replay.front(
            job.saved, _variants(job, sharded), resident, functools.partial(offload_terms.terms, job, sharded)
        )
        if (
            selected := selection.within(job.options.room, sharded, resident, front, verifier)
        ).needs <= job.options.room:
            return selected
    warnings.warn(
        "the saved plan was made for other sizes, options, devices or versions, or does not fit this budget. "
        "Its layout of the weights is kept, and the rest is searched again",
        stacklevel=11,
    )
    return None


def whole_front(job: Job, executable: Executable) -> list[tuple[int, float]]:
    """The peak and time of each plan with the executable's sharding. It needs no other rank."""
    job = replace(job, request=replace(job.request, state=ModelState(job.request.model)))
    try:
        sharded = shardings.replayed(job, _capture(job, Alone()).step, executable.plan.record, Alone())
    except (replay.Outdated, CaptureError):  # the model or torch's flags have changed since
        return []
    _rewrite(job, sharded.step)
    front = _schedule(job, True, sharded, executable.resident, offloads=True)
    smallest = front.smallest()
    for limit in np.geomspace(smallest.peak, front.no_remat_bytes, _OFFLOADING_POINTS) if smallest.offloaded else ():
        front.fastest(limit, accumulating=True)
    return front.points()


def batch_splits(job: Job, ranks: Ranks | Alone) -> OutputSplits:
    """Where each output carries the batch, which takes no search and no message."""
    captured = _capture(job, ranks)
    return captured.interface.formulas, output_splits(job, captured, shardings.space(job, captured.step, {}, Alone()))
