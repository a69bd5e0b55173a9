"""Chooses, tensor by tensor, what backward reads from memory and what it computes again.

At a price `p` in seconds for each byte saved, the choice minimises

    sum of time(op) over recomputed ops  +  sum of (p * bytes(v) + io(v)) over saved values,

where `io` is the time to write and read a value that a fused kernel would otherwise not store. A value is saved if
backward or a recomputed op reads it and its own op is not recomputed. That is a minimum cut, with recomputed ops on
the sink's side:

    source -> op        time(op), or infinity if the op cannot be recomputed
    op -> value         the cost of saving the value, or infinity inside the user's checkpoint
    value -> reader     infinity; every backward op is the sink
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csgraph, csr_array
from torch import fx

from snugfit.cost.kernels import Costs
from snugfit.ir.attributes import attrs
from snugfit.ir.nodes import Primitive, has_effect, is_backward
from snugfit.ir.schedule import Dataflow
from snugfit.remat.blocks import Blocks
from snugfit.remat.user_checkpoints import can_repeat, must_not_be_saved

# A byte's price, in the time that it takes to read one: from "only what is free" to "whatever saves memory".
FREE = (0,)
PRICES = (0, 1, 3, 8, 20, 50, 120, 300, 800, 2500, 100_000)
_SOURCE, _SINK = 0, 1
_CAPACITY = 1 << 29  # of all finite edges together, as the solver counts in 32 bits


def recomputation_choices(
    flow: Dataflow, blocks: Blocks, costs: Costs, fusable: set[fx.Node], prices: Sequence[float]
) -> list[frozenset[fx.Node]]:
    """Sets of ops to recompute: first only what the user marked, and then the minimum cut at each price."""
    forward = [op for op in flow.forward if not has_effect(op)]
    values = [value for op in forward for value in flow.writes[op]]
    op_vertex = {op: 2 + index for index, op in enumerate(forward)}
    value_vertex = {value: 2 + len(forward) + index for index, value in enumerate(values)}
    edges: list[tuple[int, int, float, float]] = []  # from, to, seconds, and seconds for each unit of price
    for op in forward:
        if not _can_recompute(op, flow, blocks):
            seconds = np.inf
        elif op in fusable:
            stored = (value for value in flow.writes[op] if not fusable.issuperset(flow.readers[value]))
            seconds = costs.arithmetic_seconds(op) + 2 * sum(map(costs.memory_seconds, stored))
        else:
            seconds = costs.op_seconds(op) * (costs.device.exposed if attrs(op).param_comm else 1)
        edges.append((_SOURCE, op_vertex[op], seconds, 0))
        for value in flow.writes[op]:
            one_pass = costs.memory_seconds(value)
            passes = 0 if op not in fusable else 2 if fusable.issuperset(flow.forward_users(value)) else 1
            forbidden = np.isfinite(seconds) and must_not_be_saved(value, flow)
            edges.append((op_vertex[op], value_vertex[value], np.inf if forbidden else passes * one_pass, one_pass))
            readers = {_SINK if is_backward(reader) else op_vertex.get(reader) for reader in flow.readers[value]}
            edges += [(value_vertex[value], reader, np.inf, 0) for reader in readers if reader is not None]

    if not edges:
        return [frozenset()]
    tails, heads, seconds_of, per_price = map(np.array, zip(*edges, strict=True))
    saving_is_free = np.where((tails == _SOURCE) | np.isinf(seconds_of), seconds_of, 0)
    choices = []
    for weights in (saving_is_free, *(seconds_of + price * per_price for price in prices)):
        sink_side = _minimum_cut(tails, heads, weights, 2 + len(forward) + len(values))
        choices.append(frozenset(op for op in forward if op_vertex[op] in sink_side))
    return list(dict.fromkeys(choices))


def all_inside_blocks(flow: Dataflow, blocks: Blocks) -> frozenset[fx.Node]:
    return frozenset(op for op in flow.forward if not has_effect(op) and _can_recompute(op, flow, blocks))


def _can_recompute(op: fx.Node, flow: Dataflow, blocks: Blocks) -> bool:
    """What leaves its block, or the step, is held anyway."""
    stays_inside = all(blocks[each] == blocks[op] and each.target is not Primitive.PAUSE for each in flow.consumers(op))
    return stays_inside and can_repeat(op)


def _minimum_cut(tails: np.ndarray, heads: np.ndarray, weights: np.ndarray, vertices: int) -> set[int]:
    """The smallest sink side among the minimum cuts."""
    finite = np.isfinite(weights)
    scale = _CAPACITY / max(weights[finite].sum(), 1e-30)
    capacities = np.where(finite, np.ceil(np.where(finite, weights, 0) * scale), 2 * _CAPACITY).astype(np.int32)
    network = csr_array((capacities, (tails.astype(np.int32), heads.astype(np.int32))), shape=(vertices, vertices))
    residual = network - csgraph.maximum_flow(network, _SOURCE, _SINK).flow
    return set(csgraph.breadth_first_order((residual > 0).T, _SINK, return_predecessors=False).tolist())
