"""The ways to chunk one rank's graph, and the order in which a falling budget needs them."""

import functools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from typing import TypeAlias

from snugfit.chunking.batch import with_chunked_batch
from snugfit.chunking.head import with_chunked_head
from snugfit.chunking.stages import with_chunked_stages
from snugfit.chunking.weights import Head, with_chunked_weights
from snugfit.cost.kernels import Costs
from snugfit.cost.resident import Resident
from snugfit.cost.simulator import total_bytes
from snugfit.ir import passes
from snugfit.ir.nodes import is_backward
from snugfit.ir.offload import Space
from snugfit.ir.step import StepGraph
from snugfit.offload.movables import is_weight_cast
from snugfit.offload.terms import Terms
from snugfit.remat.blocks import partitions
from snugfit.schedule.gradients import GradientPolicy
from snugfit.schedule.scheduler import Decisions, Scheduler
from snugfit.search import block_dp, offloading
from snugfit.search.pareto import Candidate, Family, Tier

# How much of a block's bytes are live at once is known only after scheduling, so several guesses are tried.
_USUAL, _TYPICAL, _FINE = (0.4, 1.0, 2.5), (1.0,), (10.0,)
# Plans that compute most of forward again are taken to lose this share of its time, at least.
_RECOMPUTING = 0.5
_KEPT_GRADIENTS = (0.9, 0.75, 0.6, 0.45, 0.3, 0.15, 0.0)  # the shares that are tried beside a second pass
_CASTS_APART = ", casts apart"  # ends the name of a variant whose weights' casts are not fused, so that they can travel
_TRANSFERS = 0.15  # of the time of recomputing, which offloading is taken to lose at least
_LEAN = ("weights", "head", "plain")

Schedulers: TypeAlias = Callable[[str], Scheduler | None]  # by a variant's name, if the graph has that variant
Plans: TypeAlias = Callable[[Scheduler, Decisions, Resident], Iterator[Candidate]]


def schedulers(
    step: StepGraph, costs: Costs, fusing: bool, lower: passes.Pass, piecewise: Container[str]
) -> Schedulers:
    """For the "plain" graph, which it takes over, and those with a chunked "head", "batch" or "stages".

    In "weights" and "weights+stages", the large ones among the `piecewise` weights are chunked as well as the head.
    In "updates" they are too, but the head's gradient exists whole, which spares computing the logits again.
    """
    is_large = step.is_large

    def chunked(name: str) -> StepGraph | None:
        plain = graph("plain") or step
        if name == "stages":
            return with_chunked_stages(graph("head") or plain, costs)
        if name == "weights+stages":
            return (found := graph("weights")) and with_chunked_stages(found, costs)
        if name in ("weights", "updates"):
            return with_weights(plain, ["through logits", "whole"] if name == "weights" else ["only its update"])
        return with_chunked_head(plain) if name == "head" else with_chunked_batch(plain)

    def with_weights(plain: StepGraph, heads: Sequence[Head]) -> StepGraph | None:
        """The head's own gradient stays whole if its loop would keep the logits whole."""
        for head in heads:
            found = with_chunked_weights(plain, piecewise, costs.cluster.size, head)
            if found and (both := with_chunked_head(found) or (not graph("head") and found)):
                return both
        return None

    @functools.cache
    def graph(name: str) -> StepGraph | None:
        found = step if name == "plain" else chunked(name)
        if found:
            lower(passes.inspected(f"chunk_{name}", found) if found is not step else step)
        return found

    @functools.cache
    def scheduler(name: str) -> Scheduler | None:
        found = graph(name.removesuffix(_CASTS_APART))
        casts = set(filter(is_weight_cast, found.graph.nodes)) if found and name.endswith(_CASTS_APART) else set()
        if name.endswith(_CASTS_APART) and not (fusing and casts):
            return scheduler(name.removesuffix(_CASTS_APART))
        return Scheduler(found.graph, costs, fusing, name, is_large, unfused=casts) if found else None

    return scheduler


def _label(policy: GradientPolicy, usual: GradientPolicy) -> str:
    if policy.as_factors or policy.on_host:
        return ", factors" if policy.as_factors else ", on the host"
    return "" if policy == usual else f", keeping {policy.kept:.0%}"


def tiers(scheduler: Schedulers, resident: Resident, terms: Terms | None = None) -> list[Tier]:
    """Without `terms`, nothing is offloaded."""
    plain = scheduler("plain")
    assert plain
    usual = GradientPolicy(kept=float(plain.sinks.needs_norm))

    def tier(
        least_delay: float, names: Sequence[str], plans: Plans, shares: Sequence[float], policy: GradientPolicy = usual
    ) -> Tier:
        def find() -> Iterator[Candidate]:
            for found, base in _bases(scheduler, names, shares, policy):
                yield from plans(found, base, resident)

        name, least_bytes = f"{plans.__name__} {names[0]}{_label(policy, usual)}", total_bytes(resident, gradients=0)
        return Tier(
            least_delay, find, name, policy.kept in (0, usual.kept), math.inf if terms and terms.fixed else least_bytes
        )

    again = _RECOMPUTING * sum(
        plain.costs.op_seconds(op) for op in plain.flow.ops if not is_backward(op) and op not in plain.fusable
    )
    fastest = GradientPolicy(kept=1.0, in_one_call=True) if plain.sinks.updates else usual
    found = [tier(0, ["plain"], block_dp.no_remat, _USUAL[:1], fastest)]
    if plain.is_large:  # one partition serves, and a head in one chunk stands in for the plain graph
        found += [tier(0, ["head", "plain"], block_dp.mixed, _TYPICAL)]
    else:
        found += [tier(0, ["plain"], block_dp.mixed, _USUAL), tier(0, ["head"], block_dp.mixed, _USUAL)]
    found += [
        tier(again / 2 * plain.is_large, ["batch"], block_dp.mixed, _FINE),
        tier(again / 16, ["weights"], block_dp.mixed, _TYPICAL),
        tier(again, ["stages"], block_dp.mixed, _FINE),
        tier(1.5 * again, ["stages"], block_dp.nested, _FINE),
        tier(1.5 * again, ["head", "plain"], block_dp.nested, _FINE),
        tier(1.5 * again, ["weights+stages", "weights"], block_dp.nested, _FINE),
    ]
    lean, leanest = _LEAN, ["weights+stages", "weights", "stages", "head", "plain"]
    if plain.sinks.remade_by:
        found += [tier(again / 2, lean, block_dp.mixed, _TYPICAL, GradientPolicy(kept=1.0, as_factors=True))]
    if plain.sinks.needs_norm:
        policies = map(GradientPolicy, _KEPT_GRADIENTS)
        found += [tier(2 * again * (1 - each.kept), lean, block_dp.mixed, _TYPICAL, each) for each in policies]
        found += [tier(4 * again, leanest, block_dp.nested, _FINE, GradientPolicy(kept=0.0))]
    found += _offloading_tiers(scheduler, resident, terms, usual, again) if terms else []
    return sorted(found, key=lambda each: each.least_delay)


def _offloading_tiers(
    scheduler: Schedulers, resident: Resident, terms: Terms, usual: GradientPolicy, again: float
) -> list[Tier]:
    least_bytes = offloading.least_bytes(resident, terms)

    def tier(delay: float, names: Sequence[str], is_lean: bool, policy: GradientPolicy = usual) -> Tier:
        plans, shares = (offloading.leanest, _FINE) if is_lean else (offloading.usual, _TYPICAL)

        def find() -> Iterator[Family]:
            for found, base in _bases(scheduler, [name + _CASTS_APART for name in names], shares, policy):
                yield from plans(found, base, resident, terms)

        name = f"offloading {plans.__name__} {names[0]}{_label(policy, usual)}"
        return Tier(_TRANSFERS * again + delay, find, name, is_lean, least_bytes, offloads=True)

    found = [
        tier(0, ["updates", "head", "plain"], is_lean=False),
        tier(again / 16, ["weights"], is_lean=False),
        tier(1.5 * again, _LEAN, is_lean=True),
        tier(1.5 * again, ["weights+stages", "stages"], is_lean=True),
    ]
    if Space.HOST in terms.rooms and any(each.steps_on_host for each in terms.weights.values()):
        found += [tier(again, _LEAN, is_lean=False, policy=GradientPolicy(kept=1.0, on_host=True))]
    if usual.kept:  # for spaces that are too small or too slow for the gradients
        found += [tier(4 * again, _LEAN, is_lean=True, policy=GradientPolicy(kept=0.0))]
    return found


def _bases(
    scheduler: Schedulers, names: Sequence[str], shares: Sequence[float], policy: GradientPolicy
) -> Iterator[tuple[Scheduler, Decisions]]:
    """Of the first of those variants that the graph has."""
    if found := next(filter(None, map(scheduler, names)), None):
        for blocks in partitions(found.flow, found.costs, shares):
            yield found, Decisions(blocks, frozenset(), {}, gradients=policy)
