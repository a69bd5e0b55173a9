"""Writes out the ops that cannot be split along a vocabulary, as ones that can."""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from snugfit.chunking.head import last_matmul
from snugfit.ir.edit import add_call, descendants
from snugfit.ir.nodes import arguments, aten, family, first, operands, spec
from snugfit.ir.sizes import Size
from snugfit.ir.spec import Spec
from snugfit.ir.step import StepGraph
from snugfit.ops.traits import SOFTMAX_BACKWARDS

_SOFTMAXES = (aten._softmax, aten._log_softmax)


def expand_head(step: StepGraph, classes: Size) -> None:
    """Its ops become pointwise, but for a number in each row, as in `log_softmax(x) = x - logsumexp(x)`."""
    matmul = last_matmul(step)
    assert matmul
    for op in sorted(descendants([matmul])):
        if family(op) not in (*_SOFTMAXES, *SOFTMAX_BACKWARDS, aten.scatter_add) or not spec(op).ndim:
            continue
        dim = arguments(op)["dim"] % spec(op).ndim
        if spec(op).shape[dim] == classes and spec(op).is_contiguous and spec(first(op)).is_contiguous:
            with step.graph.inserting_before(op):
                expanded = _scatter_add(op, dim) if family(op) is aten.scatter_add else _softmax(op, dim)
            if expanded:
                op.replace_all_uses_with(expanded)
                step.graph.erase_node(op)


def expand_index_adds(sink: fx.Node) -> None:
    """A tied embedding's rows, which were added in place, become a table again, of which a loop makes one piece."""
    total = first(sink)
    while total.target is aten.index_add.default and total.args[1] == 0 and spec(total).ndim == 2 and not total.kwargs:
        rest, indices, rows = operands(total)
        if spec(indices).ndim != 1:
            return
        with total.graph.inserting_before(total):
            given = rows, indices, spec(total).shape[0], -1, False
            table = add_call(total.graph, aten.embedding_dense_backward.default, given, spec(total), total)
            total.replace_all_uses_with(add_call(total.graph, aten.add.Tensor, (rest, table), spec(total), total))
        total.graph.erase_node(total)
        total = rest


def _softmax(op: fx.Node, dim: int) -> fx.Node:
    """Or its logarithm, or the backward of either. In float32 at least, as inside the op's own kernel."""
    wide = replace(spec(op), dtype=torch.promote_types(spec(op).dtype, torch.float32))
    by_row = wide.dense([1 if at == dim else size for at, size in enumerate(wide.shape)])

    def call(target: Any, *args: Any, like: Spec = wide, **kwargs: Any) -> fx.Node:
        return add_call(op.graph, target, args, like, op, **kwargs)

    def cast(value: fx.Node, like: Spec) -> fx.Node:
        is_same = spec(value).dtype == like.dtype
        return value if is_same else call(aten._to_copy.default, value, like=like, dtype=like.dtype)

    given = [cast(each, wide) for each in operands(op)]
    if family(op) in _SOFTMAXES:
        logs = call(aten.sub.Tensor, given[0], call(aten.logsumexp.default, given[0], [dim], True, like=by_row))
        return cast(logs if family(op) is aten._log_softmax else call(aten.exp.default, logs), spec(op))
    gradient, output = given
    if family(op) is aten._log_softmax_backward_data:
        chances = call(aten.exp.default, output)
    else:
        chances, gradient = output, call(aten.mul.Tensor, gradient, output)
    total = call(aten.sum.dim_IntList, gradient, [dim], True, like=by_row)
    return cast(call(aten.sub.Tensor, gradient, call(aten.mul.Tensor, chances, total)), spec(op))


def _scatter_add(op: fx.Node, dim: int) -> fx.Node | None:
    """Of one entry in each row, as in the backward of picking each token's log-probability."""
    (total, index, source), whole = operands(op), spec(op)
    by_row = tuple(1 if at == dim else size for at, size in enumerate(whole.shape))
    if not spec(index).shape == spec(source).shape == by_row:
        return None

    def call(target: Any, *args: Any, like: Spec = whole, **kwargs: Any) -> fx.Node:
        return add_call(op.graph, target, args, like, op, **kwargs)

    count, numbers = whole.shape[dim], spec(index).dense([whole.shape[dim]])
    classes = call(aten.arange.default, count, like=numbers, dtype=numbers.dtype, device=numbers.device)
    shape = [count if at == dim else 1 for at in range(whole.ndim)]
    classes = call(aten.view.default, classes, shape, like=numbers.dense(shape))
    is_picked = call(aten.eq.Tensor, classes, index, like=replace(whole, dtype=torch.bool))
    return call(aten.where.self, is_picked, call(aten.add.Tensor, total, source), total)
