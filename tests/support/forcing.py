"""Contexts in which `compile` takes a legal plan that the search seldom picks."""

import contextlib
import math
import random
from unittest import mock

import numpy as np

from snugfit.chunking import weights
from snugfit.offload import eviction, movables, planner
from snugfit.schedule import fusion, gradients
from snugfit.search import offload_terms, variants
from snugfit.search.pareto import ParetoFront, Tier
from snugfit.sharding import proposals
from snugfit.sharding.problem import Prices, Problem
from snugfit.spaces import home


def at_random(seed):
    """A seeded random sharding."""

    def propose(space, meshes, training, fusing, _spread):
        problem, rng = Problem(space, meshes[0], training, fusing), random.Random(seed)
        sources = {sink: edge.source for edge in space.groups.edges for sink in edge.sinks}
        chosen = []

        def follows_an_argument(group, strategy):
            ports = [(sources.get((group, at)), layout) for at, layout in enumerate(strategy.layouts)]
            made = [
                (chosen[port.group].layouts[port.tensor], layout)
                for port, layout in ports
                if port and port.group < group
            ]
            return any(theirs == ours != problem.grid.whole for theirs, ours in made)

        for group, options in enumerate(problem.all_options()):
            following = [strategy for strategy in options if follows_an_argument(group, strategy)]
            chosen.append(rng.choice(following if following and rng.random() < 0.7 else options))
        return [proposals.Proposal(problem, tuple(chosen), 0.0)]

    return mock.patch.object(proposals, "propose", propose)


def data_parallel():
    def propose(space, meshes, training, fusing, _spread):
        problem = Problem(space, meshes[0], training, fusing)
        return [proposals.Proposal(problem, problem.data_parallel(Prices()).strategies, 0.0)]

    return mock.patch.object(proposals, "propose", propose)


def chunking(what):
    """The smallest plan that chunks the "batch" or the "stages", or that is "nested", where the model allows one."""
    return only_tier({"nested": "nested stages"}.get(what, f"mixed {what}"))


def only_tier(name):
    """The smallest plan of the tier of that name, or else a plain one."""
    tiers = variants.tiers

    def only(*args):
        found = tiers(*args)
        named = (each for tier in found if tier.name == name for each in tier.find())
        candidates = [each for each in named if each.accumulating] or list(found[0].find())[-1:]
        return [Tier(0, lambda: [min(candidates, key=lambda each: each.peak)])]

    return mock.patch.object(variants, "tiers", only)


@contextlib.contextmanager
def small_weights_in_pieces():
    """A tiny model's largest weights are then chunked as a vocabulary's are, and the others updated one by one."""
    with (
        mock.patch.multiple(weights, _LEAST_BYTES=0, _LEAST_ROWS=2),
        mock.patch.object(gradients, "_BUCKET_BYTES", 1024),
    ):
        yield


@contextlib.contextmanager
def offloading(*kinds, tier="offloading"):
    """All tensors of those kinds leave, however small and whatever the budget. The largest weights go in pieces."""
    tiers, evict = variants.tiers, planner.evict

    def evict_all(memory, targets, level, in_order, borrowed, terms, _is_brief):
        chosen = [each for each in in_order if each.kind in kinds or eviction.fixed_space(each, terms)]
        return evict(memory, np.zeros_like(targets), level, chosen, borrowed, terms, lambda *_: False)

    def smallest_sharding(_job, candidates, _moves_weights):
        return [min(candidates, key=lambda each: each.weight_bytes)._replace(offloads=True, weight_bytes=0)]

    def only(*args):
        first, *rest = tiers(*args)
        family = next((each for found in rest if found.name.startswith(tier) for each in found.find()), None)
        family = family or next(each for found in rest if found.offloads for each in found.find())
        return [
            first._replace(least_bytes=math.inf),
            Tier(0, lambda: [family._replace(has_smallest=True)], offloads=True),
        ]

    with (
        mock.patch.object(variants, "tiers", only),
        mock.patch.object(offload_terms, "whether_weights_move", lambda _: [True]),
        mock.patch.object(offload_terms, "with_offloading", smallest_sharding),
        mock.patch.object(planner, "evict", evict_all),
        mock.patch.object(movables, "LEAST_BYTES", 8),
        small_pieces(),
    ):
        yield


def small_pieces():
    return mock.patch.object(home, "PIECE_BYTES", 2048)


def without_chunking():
    rewrites = ("with_chunked_weights", "with_chunked_head", "with_chunked_batch", "with_chunked_stages")
    return mock.patch.multiple(variants, **dict.fromkeys(rewrites, lambda *_: None))


@contextlib.contextmanager
def frugal():
    """The sharding with the smallest weights, and its smallest plan. That is quicker to find than the true minimum."""
    propose, tiers = proposals.propose, variants.tiers
    with (
        mock.patch.object(
            proposals, "propose", lambda *args: [min(propose(*args), key=lambda each: each.weight_bytes)]
        ),
        mock.patch.object(variants, "tiers", lambda *args: [Tier(0, lambda: [ParetoFront(tiers(*args)).smallest()])]),
    ):
        yield


def fusing_small_segments():
    """A tiny model then has the segments that a large one would, and Inductor has something to compile."""
    return mock.patch.object(fusion, "_WORTH_COMPILING", 1 << 10)
