"""Predictions for single kernels: the bytes of their results, their time and their workspace."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import fx

from snugfit.cost.cluster import Cluster
from snugfit.cost.messages import buffers
from snugfit.ir.attributes import UpdateCost, attrs
from snugfit.ir.nodes import (
    COLLECTIVES,
    REDISTRIBUTIONS,
    UPDATES,
    Primitive,
    arguments,
    aten,
    family,
    first,
    is_op,
    is_pointwise,
    is_random,
    operands,
    result_specs,
    results,
    spec,
    storage,
)
from snugfit.ir.schedule import Phase, Step
from snugfit.ir.sizes import Sizes, evaluate
from snugfit.ir.spec import channels_last_order
from snugfit.ir.step import CHUNK, START, Loop
from snugfit.ops.traits import ATTENTION, ATTENTION_BACKWARD, CONVOLUTIONS, INLINED, LOOKUPS, MATMULS, TRANSCENDENTAL

_TRANSCENDENTAL_COST = 8  # in plain pointwise ops
_OPTIMIZER_CALLS = 40  # the Python around an optimizer's kernels, in calls of an op
_TRANSFER_CALLS = 6
_BESIDE_AN_UPDATE = 3  # passes over a weight's bytes, to scale its gradient and to cast it
_PIECE_TENSORS = 16  # its counters, and its tensors that the allocator rounds up
_NORM_BLOCK = 1 << 16  # the elements for which CUDA's norm of several tensors keeps one partial sum
_BOOKKEEPING = (Primitive.PAUSE, Primitive.GRAD_READY, Primitive.GRAD_BUFFER, Primitive.TOTAL_NORM)
LARGE_MATMUL = 1 << 23  # the multiplications from which a matmul is tuned
MATMUL_BLOCK = 1024  # the rows that a tuned matmul copies, or adds to its result, at a time
WIDE_MATMUL = 512  # the columns from which copying a transposed left operand pays


class Costs:
    """Costs on one device, at fixed sizes."""

    def __init__(self, cluster: Cluster, sizes: Sizes) -> None:
        self.cluster, self.device, self.sizes = cluster, cluster.device, sizes
        self.loops: dict[Hashable, tuple[float, int]] = {}  # for the simulator
        # The search asks about each node thousands of times.
        self.in_chunk = functools.cache(self._in_chunk)
        self.bytes = functools.cache(self._bytes)
        self.op_seconds = functools.cache(self._op_seconds)
        self.arithmetic_seconds = functools.cache(self._arithmetic_seconds)
        self._bucket_seconds = functools.cache(self._time_bucket)
        self._work = functools.cache(lambda op: (self._bytes_moved(op), self._compute_seconds(op)))
        self._buffer_bytes = functools.cache(self._size_buffers)
        self._stored_inside = functools.cache(self._size_intermediates)

    def _in_chunk(self, chunk: int) -> "Costs":
        """The costs inside a loop with chunks of that size."""
        return Costs(self.cluster, {**self.sizes, CHUNK.name: chunk, START.name: 0}) if chunk else self

    def _bytes(self, value: fx.Node) -> int:
        is_borrowed = value.target is Primitive.GRAD_BUFFER or self._is_window(value)
        return 0 if is_borrowed else self.device.allocated(spec(value).nbytes(self.sizes))

    def memory_seconds(self, value: fx.Node) -> float:
        """To write or read a tensor once."""
        return (self.bytes(value) or spec(value).nbytes(self.sizes)) / self.device.bandwidth

    def _op_seconds(self, op: fx.Node) -> float:
        """To run an op as a kernel of its own."""
        if op.target in REDISTRIBUTIONS:
            return self.cluster.redistribute_seconds(*self._redistribution(op))
        return self.piece_seconds(op, [1.0] * (len(operands(op)) + len(result_specs(op))), 1.0)

    def transfer_seconds(self, step: Step) -> tuple[float, Mapping[Any, float]]:
        """For a bucket of collectives, a load or a store: the device's own time, and that of each link."""
        if step.transfer:
            return _TRANSFER_CALLS * self.device.call_seconds, {step.transfer.lane: step.transfer.seconds}
        return self._bucket_seconds(step.ops)

    def piece_seconds(self, op: fx.Node, fractions: Sequence[float], work: float) -> float:
        """To do a fraction of an op's work, on a fraction of each of its operands and then of its results."""
        moved, compute = self._work(op)
        traffic = sum(size * fraction for size, fraction in zip(moved, fractions, strict=True)) / self.device.bandwidth
        return self.device.call_seconds + traffic + compute * work

    def _arithmetic_seconds(self, op: fx.Node) -> float:
        """What an op adds to a fused kernel."""
        tensors = [found for found in (*result_specs(op), *map(spec, operands(op)[:1])) if found]
        elements = max((tensor.numel(self.sizes) for tensor in tensors), default=0)
        return elements * self.device.element_seconds * (_TRANSCENDENTAL_COST if family(op) in TRANSCENDENTAL else 1)

    def step_seconds(self, step: Step) -> float:
        if step.target in UPDATES:
            return self._update_seconds(step)
        if not step.fused:
            return sum(map(self.op_seconds, step.ops))
        traffic = sum(map(self.memory_seconds, step.reads + step.writes))
        return 2 * self.device.call_seconds + traffic + sum(map(self.arithmetic_seconds, step.ops))

    def workspace(self, step: Step) -> int:
        """A generous guess at what a step allocates beside its results. The kernels of a chosen plan are measured."""
        if step.fused:
            return self._stored_inside(step.ops, step.writes)
        op = step.ops[0]
        if op.target in UPDATES:
            return self._update_workspace(step)
        if op.target in COLLECTIVES:
            return sum(self._buffer_bytes(each, len(step.ops) > 1) for each in step.ops)
        if attrs(op).tuned:
            left, right = map(spec, operands(op)[-2:])
            (rows, inner), columns = left.geometry(self.sizes)[0], evaluate(right.shape[1], self.sizes)
            in_blocks = family(op) is aten.addmm_ or not left.is_contiguous
            return 4 * min(rows, MATMUL_BLOCK) * (inner + columns) if in_blocks and columns >= WIDE_MATMUL else 0
        if family(op) in CONVOLUTIONS:  # the library converts each tensor to a layout of its own, if it is not in it
            image, weight = (arguments(op)[name] for name in ("input", "weight"))
            if spec(image).ndim == 4 and spec(image).is_dense(channels_last_order(4)):
                return 3 * self.bytes(weight) + self.bytes(image) // 8
            return sum(map(self.bytes, step.reads + step.writes))
        return 0

    def unfused_workspace(self, step: Step) -> int:
        """The most that a segment can take: every tensor inside it at once."""
        return sum(self.bytes(value) for op in step.ops for value in results(op) if value and value not in step.writes)

    def _update_seconds(self, step: Step) -> float:
        if step.phase is Phase.MEASURE:
            return 4 * self.device.call_seconds + sum(self.memory_seconds(first(op)) for op in step.ops)
        shares = map(self._update_share, step.ops)
        if step.phase is Phase.ON_HOST:
            bandwidth = self.device.host_bandwidth / min(self.cluster.size, self.device.per_node)
            moved = (cost.traffic + _BESIDE_AN_UPDATE * cost.nbytes for cost, _ in shares)
            return sum(_OPTIMIZER_CALLS * self.device.call_seconds + nbytes / bandwidth for nbytes in moved)
        return _OPTIMIZER_CALLS * self.device.call_seconds + sum(cost.seconds * share for cost, share in shares)

    def _update_workspace(self, step: Step) -> int:
        """A `foreach` optimizer holds the temporaries of all the weights at once."""
        if step.phase is Phase.ON_HOST:
            return 0
        blocks = max(spec(first(op)).numel(self.sizes) for op in step.ops) // _NORM_BLOCK + 1
        norms = (len(step.ops) + 2) * (self.device.allocated(8) + 8 * blocks)  # an update may take them in passing
        if step.phase is Phase.MEASURE:
            return norms
        # In the first step a piece makes its own state, which is then copied into the whole weight's.
        makes_state = step.target is Primitive.UPDATE_ROWS
        shares = map(self._update_share, step.ops)
        needed = math.ceil(sum((cost.temporaries + cost.state * makes_state) * share for cost, share in shares))
        return max(norms, needed + _PIECE_TENSORS * self.device.allocated(8) * makes_state)

    def _update_share(self, op: fx.Node) -> tuple[UpdateCost, float]:
        cost = attrs(op).update_cost
        assert cost
        return cost, spec(first(op)).nbytes(self.sizes) / max(cost.nbytes, 1)

    def _is_window(self, value: fx.Node) -> bool:
        """Whether it is a chunk that lies in one run of its tensor's memory, and so needs no copy."""
        if value.target is not Primitive.TAKE:
            return False
        whole, (_, dim, outer, *_, order) = spec(first(value)), cast(Any, value.args)
        return whole.is_dense(order) and whole.is_one_run(dim, outer, order, self.sizes)

    def _time_bucket(self, ops: tuple[fx.Node, ...]) -> tuple[float, dict[int, float]]:
        local, latency, carrying = 0.0, defaultdict[int, float](float), defaultdict[int, float](float)
        for collective, axis, read, written in map(self._redistribution, ops):
            waiting, moving = self.cluster.link_seconds(collective, axis, read, written)
            local += self.cluster.local_seconds(collective, read, written)
            latency[axis] = max(latency[axis], waiting)
            carrying[axis] += moving
        return local, {axis: latency[axis] + carrying[axis] for axis in latency}

    def _size_buffers(self, op: fx.Node, in_bucket: bool) -> int:
        return sum(map(self.device.allocated, buffers(op, self.cluster, self.sizes, in_bucket)))

    def _redistribution(self, op: fx.Node) -> tuple[Primitive, int, int, int]:
        """Its kind, its axis, and the bytes that it reads and writes."""
        read, written = (spec(value).numel(self.sizes) * spec(value).dtype.itemsize for value in (first(op), op))
        return cast(Primitive, op.target), cast(int, op.kwargs["axis"]), read, written

    def _size_intermediates(self, ops: tuple[fx.Node, ...], writes: tuple[fx.Node, ...]) -> int:
        """The bytes of the tensors inside a segment that Inductor stores, where it would inline the others."""
        costly, stored = set[fx.Node](), 0
        readers = [storage(operand) for op in ops for operand in op.all_input_nodes]
        for op in ops:
            values = [value for value in results(op) if value is not None]
            is_inlined = is_pointwise(op) or family(op) in INLINED
            if family(op) in TRANSCENDENTAL or any(storage(operand) in costly for operand in op.all_input_nodes):
                costly.update(values)
            for value in values:
                reused = value in costly and readers.count(value) > 1
                if value not in writes and (reused or not is_inlined):
                    stored += self.bytes(value)
                    costly.discard(value)
        return stored

    def _bytes_moved(self, op: fx.Node) -> list[int]:
        read = [spec(operand).nbytes(self.sizes) for operand in operands(op)]
        written = [found.nbytes(self.sizes) if found else 0 for found in result_specs(op)]
        if op.target in _BOOKKEEPING or self._is_window(op):
            return [0] * len(read + written)
        if op.target is Primitive.PUT:
            return [0, 2 * read[1], 0]
        if family(op) in (*LOOKUPS, Primitive.TAKE):
            return [0] * len(read) + [2 * size for size in written]
        return read + written

    def _compute_seconds(self, op: fx.Node) -> float:
        device = self.device
        if op.target in (*_BOOKKEEPING, Primitive.TAKE):
            return 0.0
        if isinstance(op.target, Loop):
            inner = self.in_chunk(evaluate(op.target.extent, self.sizes))
            return sum(map(inner.op_seconds, filter(is_op, op.target.body.nodes)))
        if flops := self._flops(op):
            return flops / self._rate(op, flops)
        return self.arithmetic_seconds(op) * (device.random_seconds / device.element_seconds if is_random(op) else 1)

    def _rate(self, op: fx.Node, flops: int) -> float:
        device, kind, dtype = self.device, family(op), spec(operands(op)[0]).dtype
        rate = device.half_flops if dtype.itemsize == 2 else device.flops
        if kind in CONVOLUTIONS:
            return rate * device.convolution_share
        if kind in (*ATTENTION, *ATTENTION_BACKWARD):
            return rate * device.attention_share
        may_be_tuned = dtype == torch.float32 and spec(operands(op)[-1]).ndim == 2 and flops >= 2 * LARGE_MATMUL
        return max(rate, device.one_dnn_flops * may_be_tuned)

    def _flops(self, op: fx.Node) -> int:
        kind = family(op)

        def shape(value: fx.Node) -> list[int]:
            return [evaluate(size, self.sizes) for size in spec(value).shape]

        if kind is aten._grouped_mm:
            return 2 * math.prod(shape(first(op))) * shape(op)[-1]
        if kind in (*MATMULS, aten.addmm_):
            left, right = operands(op)[-2:]
            return 2 * math.prod(shape(left)) * shape(right)[-1]
        if kind in CONVOLUTIONS:
            given = arguments(op)
            image = given["input"] if given["transposed"] else given.get("grad_output", op)
            passes = sum(given.get("output_mask", [1])[:2])
            return 2 * math.prod(shape(image)) * math.prod(shape(given["weight"])[1:]) * passes
        if kind in ATTENTION or kind in ATTENTION_BACKWARD:
            given, matmuls = arguments(op), 2 if kind in ATTENTION else 5
            flops = 2 * matmuls * math.prod(shape(given["query"])) * shape(given["key"])[-2]
            return flops // 2 if given["is_causal"] else flops
        return 0
