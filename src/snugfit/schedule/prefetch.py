"""Prefetches weights' all-gathers and defers gradients' reductions, so that they overlap with computation, in buckets.

A schedule is cut into units: repeated layers, or elsewhere a bucket's worth of param comm. At a prefetch depth of 1,

    start gather(2),  compute(1),  wait gather(2),  start gather(3),  compute(2), ...
    compute(3),  start reduce(3),  compute(2),  wait reduce(3),  start reduce(2), ...

The first line is the second read backwards, so `_deferred` serves both.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import fx

from snugfit.cost.kernels import Costs
from snugfit.ir.attributes import attrs
from snugfit.ir.nodes import COLLECTIVES, first
from snugfit.ir.schedule import Call, Dataflow, Phase, Place
from snugfit.ir.step import update_in

_BUCKET_BYTES = 1 << 20


class _Unit(NamedTuple):
    place: Place
    calls: list[Call]


def prefetch(calls: Iterable[Call], flow: Dataflow, costs: Costs, depths: Mapping[int, float]) -> list[Call]:
    """For the calls of forward, or of backward. `depths` has each block's prefetch depth: 0, 1 or infinity.

    At a depth of 0 only small collectives move, to the edge of their unit, so that they share one message.
    """
    units = list(_units(calls, costs))
    runs = Counter(op for unit in units for call in unit.calls for op in call.ops)
    # An op that runs twice stays where it is, and so do the others that serve the same weight or gradient.
    pinned = {comm[:2] for op, count in runs.items() if count > 1 and (comm := attrs(op).param_comm)}

    def moves(call: Call, is_gradient: bool) -> bool:
        comm = attrs(call.ops[0]).param_comm
        if not comm or comm.is_gradient != is_gradient or comm[:2] in pinned:
            return False
        return bool(comm.is_small or depths.get(call.place.block))

    at_most_one = {block: min(depth, 1) for block, depth in depths.items()}
    units = _deferred(units, lambda call: moves(call, True), flow.producers, at_most_one, Phase.START)
    units = _deferred(_reversed(units), lambda call: moves(call, False), flow.consumers, depths, Phase.WAIT)
    return [call for unit in _reversed(units) for call in unit.calls]


def _units(calls: Iterable[Call], costs: Costs) -> Iterator[_Unit]:
    for place, run in itertools.groupby(calls, lambda call: call.place):
        unit, carried = _Unit(place, []), 0
        for call in run:
            op = call.ops[0]
            if not place.layer and (comm := attrs(op).param_comm) and op.target in COLLECTIVES:
                size = max(costs.bytes(op), costs.bytes(first(op)))
                if carried and carried + size > _BUCKET_BYTES and not comm.is_small:
                    yield unit
                    unit, carried = _Unit(place, []), 0
                carried += size
            unit.calls.append(call)
        yield unit


def _reversed(units: Sequence[_Unit]) -> list[_Unit]:
    return [_Unit(unit.place, unit.calls[::-1]) for unit in reversed(units)]


def _deferred(
    units: Sequence[_Unit],
    moves: Callable[[Call], bool],
    needs: Callable[[fx.Node], Iterable[fx.Node]],
    depths: Mapping[int, float],
    opening: Phase,
) -> list[_Unit]:
    """Takes out the calls that move, and runs each at the end of the first unit by which what it needs is done."""
    closing = Phase.WAIT if opening is Phase.START else Phase.START
    waiting: list[Call] = []
    in_flight: list[Call] = []
    rearranged = []
    for unit, following in itertools.zip_longest(units, units[1:]):
        calls = [call for call in unit.calls if not moves(call)]
        waiting += filter(moves, unit.calls)
        depth = min(depths.get(each.place.block, 0) for each in (unit, following)) if following else 0
        if depth != math.inf:
            calls += [_moved(bucket, unit.place, closing) for bucket in in_flight]
            in_flight = []
        while ready := _ready(waiting, in_flight, needs):
            first_turn = min(map(_turn, ready))
            ready = [call for call in ready if _turn(call) == first_turn]
            taken = set(map(id, ready))
            waiting = [call for call in waiting if id(call) not in taken]
            if ready[0].ops[0].target not in COLLECTIVES:
                calls += [_moved(call, unit.place, Phase.NOW) for call in ready]
            else:
                ops = [call.ops[0] for call in ready]
                bucket = Call(ops if opening is Phase.START else ops[::-1], ready[0].place)
                calls.append(_moved(bucket, unit.place, opening if depth else Phase.NOW))
                in_flight += [bucket] if depth else []
        rearranged.append(_Unit(unit.place, calls))
    return rearranged


def _turn(call: Call) -> int:
    """Local work may free more collectives to join a bucket. Updates come last, and so run while that travels."""
    return 2 if update_in(call.ops[0]) else int(call.ops[0].target in COLLECTIVES)


def _ready(waiting: list[Call], in_flight: list[Call], needs: Callable[[fx.Node], Iterable[fx.Node]]) -> list[Call]:
    unfinished = {op for call in waiting + in_flight for op in call.ops} if waiting else set()
    return [call for call in waiting if unfinished.isdisjoint(needs(call.ops[0]))]


def _moved(call: Call, to: Place, phase: Phase) -> Call:
    """The call keeps its own layer's name, so that equal layers still get equal code."""
    stands_apart = phase is not Phase.NOW or call.place.layer != to.layer
    return Call(call.ops, to._replace(layer=call.place.layer, role="param_comm" if stands_apart else ""), phase)
