"""The steps that can read or update a weight at its home, in pieces, and the memory that those take.

This must agree with `spaces.pieces` and `optim.offloaded`, which do the work.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import fx

from snugfit.cost.kernels import Costs
from snugfit.ir.nodes import Primitive, aten, first, is_op, is_weight, operands, slot_of, spec, storage
from snugfit.ir.schedule import Phase, Step
from snugfit.ir.sizes import evaluate
from snugfit.ir.step import update_in
from snugfit.spaces.extent import PADDING
from snugfit.spaces.pieces import piece_rows

_IN_FLIGHT = 3  # of an update's pieces: one is stored and one loaded, while one is stepped
_INDEX_BYTES = 6 * 8  # for each row that is looked up


class Stream(NamedTuple):
    borrows: int  # bytes
    passes: int  # over the tensor, as it is read
    is_optional: bool = False  # it is worth it only if the weight does not fit whole


def updated_in_rows(step: Step) -> str | None:
    """The name of the weight."""
    update = update_in(step.ops[0]) if step.body and step.phase is Phase.NOW else None
    return slot_of(update).name if update else None


def update_stream(step: Step, nbytes: int, costs: Costs) -> Stream:
    """Of a weight that a loop updates, or of one tensor of its state."""
    rows = evaluate(step.target.extent, costs.sizes)
    return Stream(_IN_FLIGHT * _allocated(-(-nbytes // rows) * step.chunk, costs), passes=1)


def read_streams(step: Step, costs: Costs) -> dict[fx.Node, Stream]:
    """For each weight that all of the step's readers can take in pieces."""
    found = {}
    for weight in filter(is_weight, () if step.fused else step.reads):
        readers = _readers(step, weight)
        streams = [_stream(op, read, costs.in_chunk(step.chunk)) for op, read in readers]
        if streams and all(streams):
            borrows, passes, are_optional = zip(*filter(None, streams), strict=True)
            times = step.chunks(costs.sizes) if step.body and any(are_optional) else 1
            found[weight] = Stream(sum(borrows), sum(passes) * times, any(are_optional))
    return found


def _readers(step: Step, weight: fx.Node) -> Iterator[tuple[fx.Node, list[fx.Node]]]:
    """Each op with those of its operands that are the weight, or views of it."""
    owners, ops = {weight}, list(step.ops)
    if step.body:
        arguments = zip(step.target.body.find_nodes(op="placeholder"), step.ops[0].args, strict=False)
        owners = {inner for inner, outer in arguments if storage(outer) is weight}  # type: ignore[arg-type]
        ops = list(filter(is_op, step.target.body.nodes))
    for op in ops:
        if read := [each for each in operands(op) if storage(each) in owners]:
            yield op, read


def _stream(op: fx.Node, read: list[fx.Node], costs: Costs) -> Stream | None:
    if op.target is Primitive.TAKE:
        return None if costs.bytes(op) else Stream(_allocated(spec(op).nbytes(costs.sizes), costs), passes=1)
    if op.target is aten.embedding.default and read == [first(op)] and (piece := _piece(first(op), (0, 1), costs)):
        indices = _INDEX_BYTES * spec(operands(op)[1]).numel(costs.sizes)
        return Stream(2 * piece + costs.bytes(op) + _allocated(indices, costs), passes=1)
    if op.target in (aten.mm.default, aten.addmm.default) and read == operands(op)[-1:]:
        left, right = operands(op)[-2:]
        if piece := _piece(right, (0, 1), costs) or _piece(right, (1, 0), costs):
            # A library may copy its operands, and the sum of the pieces' products is kept in float32 at least.
            total = _allocated(spec(op).numel(costs.sizes) * max(spec(op).dtype.itemsize, 4), costs)
            return Stream(4 * piece + 2 * total + spec(left).nbytes(costs.sizes), passes=1, is_optional=True)
    return None


def _piece(matrix: fx.Node, order: tuple[int, int], costs: Costs) -> int:
    """Its bytes, or 0 if the matrix is small or does not lie in that order."""
    rows, nbytes = evaluate(spec(matrix).shape[order[0]], costs.sizes), spec(matrix).nbytes(costs.sizes)
    if not spec(matrix).is_dense(order) or piece_rows(rows, nbytes) == rows:
        return 0
    return _allocated(piece_rows(rows, nbytes) * nbytes // rows, costs)


def padding(costs: Costs) -> int:
    """Of each tensor that is loaded."""
    return PADDING if costs.device.type == "cpu" else 0


def _allocated(nbytes: int, costs: Costs) -> int:
    return costs.device.allocated(nbytes) + padding(costs)
