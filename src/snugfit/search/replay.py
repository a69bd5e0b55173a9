"""Writes down a search's decisions, and makes its result again from them without searching.

Ops are known by their places in a graph, so each set of decisions has the digest of the graph that it was made for.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from snugfit.cost.cluster import ClusterRecord
from snugfit.cost.resident import Resident
from snugfit.ir.nodes import family
from snugfit.ir.step import StepGraph
from snugfit.job import Job
from snugfit.offload.terms import Terms
from snugfit.report.record import Record, ScheduleRecord, weights_of
from snugfit.schedule.gradients import GradientPolicy
from snugfit.schedule.scheduler import Decisions, Scheduler
from snugfit.search import offloading
from snugfit.search.pareto import Candidate, ParetoFront, Tier
from snugfit.search.selection import Selection
from snugfit.search.variants import Schedulers
from snugfit.storage.files import digest

TermsFor: TypeAlias = Callable[[bool], Terms | None]  # given whether weights may be offloaded

_UNLIMITED = -1


class Outdated(Exception):
    """The decisions are for another graph."""


def record(job: Job, step: StepGraph, selected: Selection) -> Record:
    model, sharded, proposal = job.request.model, selected.sharded, selected.sharded.proposal
    candidates = {choice.accumulating: choice.candidate for choice in selected.choices}.values()
    return Record(
        type(model).__name__,
        weights_of(model),
        job.options.cluster.shape,
        ClusterRecord.of(sharded.cluster),
        dict(sharded.weights),
        step_digest(job, step),
        pinned=list(proposal.problem.space.pins) if proposal else [],
        rules=digest(proposal.problem.space.outline()) if proposal else "",
        ways=[proposal.problem.picks(*entry) for entry in enumerate(proposal.strategies)] if proposal else [],
        schedules=list(map(_schedule_record, candidates)),
    )


def front(saved: Record, schedulers: Schedulers, resident: Resident, terms: TermsFor) -> ParetoFront:
    """It has only the saved schedules, whose peaks are left for the simulator to find."""
    return ParetoFront([Tier(0, lambda: [_candidate(each, schedulers, resident, terms) for each in saved.schedules])])


def step_digest(job: Job, step: StepGraph) -> str:
    facts = step.sizes, job.request.batch_dims, job.rows, job.options.backend, job.options.cluster.device.type
    update = [f"update, {job.update.needs_norm=}"] if job.update else []
    return digest([*step.outline(), repr(facts), repr(job.request.for_absent_gpu), *update])


def _schedule_record(candidate: Candidate) -> ScheduleRecord:
    scheduler, made = candidate.scheduler, candidate.decide()
    index = scheduler.flow.index
    return ScheduleRecord(
        scheduler.variant,
        _graph_digest(scheduler),
        candidate.seconds,
        candidate.accumulating,
        blocks=[(block, len(list(run))) for block, run in itertools.groupby(made.blocks[op] for op in index)],
        recomputed=sorted(index[op] for op in made.recomputed),
        chunks={index[op]: size for op, size in made.chunks.items()},
        repeating=sorted(made.repeating),
        reach={block: _UNLIMITED if at == math.inf else int(at) for block, at in made.prefetch_depth.items()},
        depths={int(block): int(depth) for block, depth in made.depths.items()},
        drops_skips=made.drops_skips,
        gradients=made.gradients[:3],
        prompt=sorted(made.prompt),
        level=candidate.level if candidate.footprint else 0,
        updates_on_host=made.gradients.on_host,
        keeps_casts=bool(candidate.footprint.homes.casts),
        offloads_weights=bool(candidate.footprint.homes.weights),
    )


def _candidate(saved: ScheduleRecord, schedulers: Schedulers, resident: Resident, terms_for: TermsFor) -> Candidate:
    scheduler = schedulers(saved.variant)
    if scheduler is None or _graph_digest(scheduler) != saved.graph:
        raise Outdated
    ops = scheduler.flow.ops
    decisions = Decisions(
        dict(zip(ops, (block for block, count in saved.blocks for _ in range(count)), strict=True)),
        frozenset(ops[at] for at in saved.recomputed),
        {ops[at]: size for at, size in saved.chunks.items()},
        frozenset(saved.repeating),
        {block: math.inf if reach == _UNLIMITED else reach for block, reach in saved.reach.items()},
        saved.depths,
        saved.drops_skips,
        GradientPolicy(*saved.gradients, saved.updates_on_host),
        frozenset(saved.prompt),
    )
    if not saved.level:
        return Candidate(saved.seconds, 0, saved.accumulating, scheduler, resident, lambda: decisions)
    if (terms := terms_for(saved.offloads_weights)) is None:
        raise Outdated
    planner = offloading.planner(scheduler, decisions, resident, replace(terms, keeps_casts=saved.keeps_casts))
    return replace(offloading.member(scheduler, planner, saved.level), seconds=saved.seconds, peak=0)


def _graph_digest(scheduler: Scheduler) -> str:
    flow = scheduler.flow
    sources = ([flow.index[flow.writer[value]] for value in flow.reads[op] if value in flow.writer] for op in flow.ops)
    return digest(f"{family(op).__name__}{read}" for op, read in zip(flow.ops, sources, strict=True))
