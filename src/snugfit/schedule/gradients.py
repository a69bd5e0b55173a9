"""Where each gradient leaves a schedule: to autograd, or into its weight's update.

A gradient is used up as soon as nothing else reads it or its weight. With clipping no weight may change before the
total norm is known, so backward only measures each gradient, which is then kept or computed again. Those of the first
blocks are the ones to keep: they come last, when the activations are gone, and a second pass can start behind them.

    forward(0 1 2 3)  backward(3 2 1 0)  total_norm  update(1 0)  forward(2 3)  backward(3)  update(3)  backward(2) ...

Liveness does the rest. It keeps what enters block 2, and drops whatever no update needs.
LOMO (Lv et al. 2023, https://arxiv.org/abs/2306.09782) is the case in which nothing is kept.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from torch import fx

from snugfit.cost.kernels import Costs
from snugfit.ir.attributes import attrs
from snugfit.ir.nodes import (
    REDISTRIBUTIONS,
    Primitive,
    aten,
    first,
    has_effect,
    is_backward,
    is_op,
    is_random,
    producer,
    slot_of,
    storage,
)
from snugfit.ir.schedule import Call, Dataflow, Phase, Place
from snugfit.ir.step import Loop, update_in

# A trip through autograd or the optimizer takes time, so small gradients wait until this many bytes can go together.
_BUCKET_BYTES = 256 << 10
_BUCKETED = (Primitive.GRAD_READY, Primitive.UPDATE)
_SMALL_FACTORS = 0.7  # of their product's bytes
_NARROW = 1 / 16  # of the widest tensor in a loop
_AFTER_BACKWARD = Place(backward=True, block=0, layer="", region=(), role="update")


class GradientPolicy(NamedTuple):
    kept: float = 0.0  # the share of the gradients' bytes whose updates wait for the end of backward
    as_factors: bool = False  # a product is kept as its two operands, where those are smaller
    in_one_call: bool = False  # of the optimizer, for all that are kept
    on_host: bool = False  # in a plan that offloads, the updates run there where they can


class GradientSinks:
    """The ops of one graph that take gradients, and their places in any schedule of it."""

    def __init__(self, graph: fx.Graph, flow: Dataflow, costs: Costs) -> None:
        self._flow, self._costs = flow, costs
        self.updates = {op: update for op in flow.ops if (update := update_in(op))}
        self.needs_norm = any(op.target is Primitive.TOTAL_NORM for op in flow.ops)
        owners = {slot_of(node): node for node in graph.find_nodes(op="placeholder")}
        # An update overwrites both its weight and its gradient, and a hook may.
        self._overwritten = {op: [owners[slot_of(update)]] for op, update in self.updates.items()}
        self._overwritten |= {
            op: [owners[slot_of(op)], storage(first(op))] for op in flow.ops if op.target in _BUCKETED
        }
        whole = (op for op in self.updates if op.target is Primitive.UPDATE and self.needs_norm)
        self.remade_by = {op: ops for op in whole if (ops := self._from_small_factors(first(op)))}

    def second_pass(self, calls: list[Call], policy: GradientPolicy) -> list[Call]:
        """The calls that make the gradients again which are not kept."""
        if not self.needs_norm:
            return []
        start = self._first_block_not_kept(calls, policy.kept)
        return [
            call
            for call in calls
            if call.place.block >= start and (call.ops[0] in self.updates or all(map(self._runs_again, call.ops)))
        ]

    def placed(
        self, calls: list[Call], again: list[Call], policy: GradientPolicy, prompt: Container[int]
    ) -> list[Call]:
        """`again` is the second pass. A block that is not `prompt` updates the weights of each layer together."""
        if self.needs_norm:
            repeated = {call.ops[0] for call in again}
            kept = [call for call in calls if call.ops[0] in self.updates and call.ops[0] not in repeated]
            measuring = (call._replace(phase=Phase.MEASURE) if call.ops[0] in self.updates else call for call in calls)
            *calls, norm = sorted(measuring, key=lambda call: call.ops[0].target is Primitive.TOTAL_NORM)
            calls += [norm._replace(place=_AFTER_BACKWARD), *self._kept_updates(kept, policy), *map(_behind, again)]
        elif policy.kept:
            kept = [call for call in calls if call.ops[0] in self.updates]
            calls = [call for call in calls if call.ops[0] not in self.updates] + list(self._kept_updates(kept, policy))
        # A loop that is held back reads other weights later, so loops go first.
        calls = list(self._after_last_reads(calls, lambda op: isinstance(op.target, Loop)))
        calls = list(self._after_last_reads(calls, lambda op: op.target in _BUCKETED))
        bucketed: list[Call] = []
        for place, run in itertools.groupby(calls, lambda call: call.place):
            is_together = policy.in_one_call or place.block not in prompt
            bucketed += self._bucketed(run, math.inf if is_together else _BUCKET_BYTES)
        return bucketed

    def _runs_again(self, op: fx.Node) -> bool:
        """Otherwise its results stay from the first pass, as do those of a head that has run its backward early."""
        if isinstance(op.target, Loop) and not is_backward(op) and any(map(is_backward, op.target.body.nodes)):
            results = sum(map(self._costs.bytes, self._flow.writes[op]))
            if results < _NARROW * op.target.widest.nbytes(self._costs.sizes):
                return False
        return _can_run_again(op)

    def _first_block_not_kept(self, calls: list[Call], share: float) -> float:
        sizes = Counter[int]()
        for ops, place, _ in calls:
            if ops[0].target is Primitive.UPDATE:
                sizes[place.block] += self._costs.bytes(first(ops[0]))
        blocks = sorted(sizes)
        totals = zip(blocks, itertools.accumulate(map(sizes.__getitem__, blocks)), strict=True)
        return next((block for block, total in totals if total > share * sizes.total()), math.inf)

    def _kept_updates(self, kept: list[Call], policy: GradientPolicy) -> Iterator[Call]:
        for call in kept:
            place = _AFTER_BACKWARD if policy.in_one_call else _AFTER_BACKWARD._replace(layer=call.place.layer)
            remade_by = self.remade_by.get(call.ops[0], []) if policy.as_factors else []
            yield from (Call([op], place) for op in (*remade_by, *call.ops))

    def _from_small_factors(self, gradient: fx.Node) -> list[fx.Node]:
        """The matmul that makes a gradient, and its cast, if its operands take less memory than it does."""
        ops = [producer(gradient)]
        if ops[0].target is aten._to_copy.default:
            ops.insert(0, producer(first(ops[0])))
        if ops[0].target is not aten.mm.default or any(len(list(self._flow.consumers(op))) > 1 for op in ops):
            return []
        factors = sum(map(self._costs.bytes, self._flow.reads[ops[0]]))
        return ops if factors < _SMALL_FACTORS * self._costs.bytes(gradient) else []

    def _after_last_reads(self, calls: list[Call], is_meant: Callable[[fx.Node], bool]) -> Iterator[Call]:
        last_call = {op: at for at, call in enumerate(calls) for op in call.ops}
        held_back: dict[int, list[list[fx.Node]]] = defaultdict(list)
        for at, call in enumerate(calls):
            op, due = call.ops[0], 0
            if op in self._overwritten and is_meant(op) and call.phase is Phase.NOW:
                readers = (reader for value in self._overwritten[op] for reader in self._flow.readers.get(value, ()))
                due = max((last_call.get(reader, 0) for reader in readers), default=0)
            if due > at:
                held_back[due].append(call.ops)
            else:
                yield call
            if at in held_back:
                yield from (Call(ops, call.place) for ops in held_back[at])

    def _bucketed(self, calls: Iterable[Call], update_bytes: float) -> Iterator[Call]:
        """For the calls of one place."""
        buckets: dict[tuple[object, Phase], Call] = {}
        for (target, phase), run in itertools.groupby(calls, lambda call: (call.ops[0].target, call.phase)):
            if target not in _BUCKETED:
                yield from run
                continue
            for call in run:
                bucket = buckets.setdefault((target, phase), call._replace(ops=[]))
                bucket.ops.extend(call.ops)
                if target is Primitive.UPDATE and update_bytes < math.inf and self._bytes(bucket) >= update_bytes:
                    yield buckets.pop((target, phase))
            if target is Primitive.GRAD_READY and self._bytes(bucket) >= _BUCKET_BYTES:
                yield buckets.pop((target, phase))
        yield from buckets.values()

    def _bytes(self, bucket: Call) -> int:
        return sum(self._costs.bytes(first(op)) for op in bucket.ops)


def _can_run_again(op: fx.Node) -> bool:
    """Only forward's draws are replayed."""
    if has_effect(op) or attrs(op).snapshot or (is_random(op) and is_backward(op)):
        return False
    if isinstance(op.target, Loop):
        return all(_can_run_again(node) for node in op.target.body.nodes if is_op(node) and not has_effect(node))
    return getattr(op.target, "namespace", None) == "aten" or op.target in (*REDISTRIBUTIONS, Primitive.TAKE)


def _behind(call: Call) -> Call:
    """All of a second pass comes behind the pause."""
    role = call.place.role or ("" if call.place.backward else "second_pass")
    return call._replace(place=call.place._replace(backward=True, role=role))
