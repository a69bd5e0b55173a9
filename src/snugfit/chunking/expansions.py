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


def expand_softmaxes(step: StepGraph, classes: Size) -> None:
    """Those of the head become pointwise, but for one number in each row: `log_softmax(x) = x - logsumexp(x)`."""
    matmul = last_matmul(step)
    assert matmul
    for op in sorted(descendants([matmul])):
        if family(op) in (*_SOFTMAXES, *SOFTMAX_BACKWARDS) and spec(op).ndim:
            dim = arguments(op)["dim"] % spec(op).ndim
            if spec(op).shape[dim] == classes and all(spec(each).is_contiguous for each in operands(op)):
                with step.graph.inserting_before(op):
                    op.replace_all_uses_with(_expanded(op, dim))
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


def _expanded(op: fx.Node, dim: int) -> fx.Node:
    """In float32 at least, as inside the op's own kernel."""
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
