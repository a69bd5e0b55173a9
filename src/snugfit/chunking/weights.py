"""Makes the gradient of a large weight a few rows at a time, so that it never exists whole.

    for start, chunk in chunks(vocabulary):
        logits = hidden @ head[start : start + chunk].T
        piece = (exp(logits - log_sum_exp) - is_label).T @ hidden
        update_rows(head, piece, start)          # or add it to `.grad`

The rows are followed backwards from the gradient. For most weights that stops at the product that makes it, whose
operands are there anyway. The head's operand is as wide as the logits, so the loop computes those again.
"""

import math
from collections.abc import Container, Iterator
from typing import Literal, TypeAlias

from torch import fx

from snugfit.chunking.expansions import expand_head, expand_index_adds
from snugfit.chunking.head import last_matmul
from snugfit.chunking.loops import fold_into_loops
from snugfit.chunking.regions import Region
from snugfit.ir.attributes import attrs
from snugfit.ir.edit import add_call, add_copy, copied, remove_unused
from snugfit.ir.nodes import (
    Primitive,
    aten,
    first,
    is_backward,
    is_random,
    is_view,
    is_weight,
    operands,
    slot_of,
    spec,
    storage,
)
from snugfit.ir.sizes import evaluate
from snugfit.ir.spec import Spec
from snugfit.ir.step import CHUNK, START, StepGraph
from snugfit.ops.division import Divider, Division, Part, Split, Unsplit
from snugfit.ops.slicing import Cut

Piece: TypeAlias = tuple[fx.Node, Part]
# The head's gradient is made in pieces, or is made whole and then used in pieces, or is left as it is.
Head: TypeAlias = Literal["through logits", "only its update", "whole"]

_LEAST_BYTES = 1 << 20
_LEAST_ROWS = 16
_LARGE_SHARE = 1 / 16  # of all gradients. In a larger model, a weight is large at twice the size of a typical one
_ROWS = Split(0)


def with_chunked_weights(step: StepGraph, names: Container[str], ranks: int, head: Head) -> StepGraph | None:
    """For the large ones among the named weights."""
    step = StepGraph(copied(step.graph)[0], step.sizes)
    large = {
        sink: weight
        for sink, weight in _large_weights(step)
        if slot_of(weight).name in names and evaluate(spec(weight).shape[0], step.sizes) >= max(_LEAST_ROWS, ranks)
    }
    regions = []
    for sink, weight in large.items():
        cut = Cut(spec(weight).shape[0], CHUNK, START, step.sizes)
        is_head = _is_head(step, weight)
        if is_head and head == "whole":
            continue
        pieces = {}
        if not is_head or head == "through logits":
            if is_head:
                expand_head(step, cut.whole)
            expand_index_adds(sink)
            pieces = _pieces_of(first(sink), cut, is_head)
        # Whole, a gradient is still worth updating in pieces, as that spares the optimizer's temporaries.
        is_worthwhile = bool(pieces) or sink.target is Primitive.UPDATE
        if is_worthwhile and _reads_only_own_rows(pieces, weight, large.values()):
            regions.append((cut, _add_region(sink, weight, pieces)))
    remove_unused(step.graph)
    return step if regions and fold_into_loops(step.graph, regions) else None


def _large_weights(step: StepGraph) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Each after the op that takes its gradient."""
    owners, sinks = step.placeholders, [*step.calls(Primitive.UPDATE), *step.calls(Primitive.GRAD_READY)]
    weights = {sink: owners[slot_of(sink)] for sink in sinks if slot_of(sink).kind == "parameter"}
    sizes = sorted(spec(weight).nbytes(step.sizes) for weight in weights.values())
    left, typical = sum(sizes) / 2, 0
    for typical in sizes:  # half of all bytes are in weights up to this size
        if (left := left - typical) <= 0:
            break
    least = max(min(_LARGE_SHARE * sum(sizes), 2 * typical), _LEAST_BYTES)
    for sink, weight in weights.items():
        if spec(weight).nbytes(step.sizes) >= least and spec(weight).is_contiguous:
            yield sink, weight


def _is_head(step: StepGraph, weight: fx.Node) -> bool:
    """Whether the last matmul multiplies by this weight."""
    matmul = last_matmul(step)
    if matmul is None:
        return False
    source = storage(operands(matmul)[-1])
    return weight is (storage(first(source)) if source.target is aten._to_copy.default else source)


def _pieces_of(gradient: fx.Node, cut: Cut, is_head: bool) -> dict[Piece, Division]:
    """What the loop computes. It takes the rest from whole tensors."""
    found: dict[Piece, Division] = {}
    pending: list[Piece] = [(gradient, _ROWS)]
    while pending:
        value, part = piece = pending.pop()
        if piece in found or not isinstance(part, Split) or not _can_be_remade(value):
            continue
        is_like_gradient = is_backward(value) and math.prod(spec(value).shape) == math.prod(spec(gradient).shape)
        if not (is_like_gradient or is_view(value) or is_head):
            continue
        division = Divider(value).holding(len(operands(value)), part, cut.whole)
        if division and all(isinstance(each, Split) or each is Unsplit.WHOLE for each in division.operands):
            found[piece] = division
            pending += zip(operands(value), division.operands, strict=True)
    return found if any(not is_view(value) for value, _ in found) else {}


def _can_be_remade(value: fx.Node) -> bool:
    is_aten = getattr(value.target, "namespace", None) == "aten" and isinstance(attrs(value).spec, Spec)
    return is_aten and not (is_random(value) or attrs(value).snapshot or attrs(value).param_comm)


def _reads_only_own_rows(pieces: dict[Piece, Division], own: fx.Node, large: Container[fx.Node]) -> bool:
    """Its other rows may have been updated already. And two loops must not each wait for the other."""
    read = {each for (op, _), division in pieces.items() for each in zip(operands(op), division.operands, strict=True)}
    weights = ((value, part) for value, part in read - pieces.keys() if is_weight(storage(value)))
    return all((value, part) == (own, _ROWS) or storage(value) not in large for value, part in weights)


def _add_region(sink: fx.Node, weight: fx.Node, pieces: dict[Piece, Division]) -> Region:
    """Copies of the ops, which end in the use of the gradient's rows."""
    graph, region, twins = sink.graph, Region(), dict[Piece, fx.Node]()
    with graph.inserting_before(sink):
        for (op, part), division in sorted(pieces.items(), key=lambda item: item[0][0]):
            given = (twins.get(each, each[0]) for each in zip(operands(op), division.operands, strict=True))
            twin = twins[op, part] = add_copy(graph, op, lambda _, given=given: next(given))  # type: ignore[misc]
            own = attrs(twin)
            own.backward, own.displaced, own.position = True, not is_backward(op), attrs(sink).position
            region[twin] = division
        gradient = twins.get((first(sink), _ROWS))
        if gradient is None:  # the update overwrites what it is given
            gradient = add_call(graph, aten.clone.default, (first(sink),), spec(first(sink)), sink)
            region[gradient] = Division((_ROWS,), (_ROWS,), {})
        if sink.target is Primitive.UPDATE:
            use = add_call(graph, Primitive.UPDATE_ROWS, (gradient, slot_of(sink), START), None, sink)
            attrs(use).update_cost, attrs(use).param_comm = attrs(sink).update_cost, attrs(sink).param_comm
        else:
            total = add_call(graph, Primitive.GRAD_BUFFER, (weight, slot_of(sink)), spec(weight), sink)
            use = add_call(graph, aten.add_.Tensor, (total, gradient), None, sink)
            sink.update_arg(0, total)
    if sink.target is Primitive.UPDATE:
        graph.erase_node(sink)
    return region | {use: Division((_ROWS,) * len(operands(use)), (Unsplit.WHOLE,), {})}
