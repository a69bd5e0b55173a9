"""Runs a model's head and its loss in chunks of rows, so that the logits never exist whole.

Nothing here knows what a language model is. The seed is the widest tensor that follows the last matmul. A
factor of it is followed, in forward and backward, for as long as tensors stay wide.
"""

from collections.abc import Iterator

from torch import fx

from snugfit.chunking.backward import run_again, run_early
from snugfit.chunking.loops import fold_into_loops
from snugfit.chunking.regions import Region, follow, generations, splits_in
from snugfit.ir.attributes import attrs
from snugfit.ir.edit import ancestors, copied, descendants, reachable, remove_unused, sort
from snugfit.ir.nodes import family, is_backward, operands, result_of, spec
from snugfit.ir.sizes import evaluate
from snugfit.ir.spec import Spec
from snugfit.ir.step import CHUNK, START, StepGraph
from snugfit.ops.division import Split
from snugfit.ops.slicing import Cut
from snugfit.ops.traits import MATMULS
from snugfit.remat.user_checkpoints import can_repeat


def with_chunked_head(step: StepGraph) -> StepGraph | None:
    """None if no factor can be followed through it."""
    for cut, region in sorted(_heads(step), key=lambda head: -evaluate(head[0].whole, step.sizes)):
        if found := in_one_loop(step, cut, region) or _in_two_loops(step, cut, region):
            return found
    return None


def in_one_loop(step: StepGraph, cut: Cut, region: Region) -> StepGraph | None:
    """A copy of the step, in which a loop in forward runs the whole region, backward and all."""
    step, region = _copy(step, region)
    moved = run_early(step, region)
    if moved is None:
        return None
    remove_unused(step.graph)
    closed = _closed(step.graph, cut, moved) if sort(step.graph) else None
    return step if closed and fold_into_loops(step.graph, [(cut, closed)]) else None


def _in_two_loops(step: StepGraph, cut: Cut, region: Region) -> StepGraph | None:
    step, region = _copy(step, region)
    forward, backward = ({op: each for op, each in region.items() if is_backward(op) == side} for side in (False, True))
    closed = _closed(step.graph, cut, forward)
    if closed is None or not all(map(can_repeat, closed)):
        return None
    backward = run_again(closed, backward)
    remove_unused(step.graph)
    again = _closed(step.graph, cut, backward) if sort(step.graph) else None
    return step if again is not None and fold_into_loops(step.graph, [(cut, closed), (cut, again)]) else None


def last_matmul(step: StepGraph) -> fx.Node | None:
    """Of forward."""
    nodes = reversed(step.graph.nodes)
    return next((node for node in nodes if family(node) in MATMULS and not is_backward(node)), None)


def _heads(step: StepGraph) -> Iterator[tuple[Cut, Region]]:
    matmul = last_matmul(step)
    if matmul is None:
        return
    half = spec(matmul).numel(step.sizes) // 2

    def is_wide(node: fx.Node) -> bool:
        return isinstance(attrs(node).spec, Spec) and spec(node).numel(step.sizes) > half

    if is_wide(operands(matmul)[-2]):  # as in a classifier, whose head would reach back over the whole model
        return
    logits = reachable([matmul], lambda node: [u for u in node.users if is_wide(u) and family(u) not in MATMULS])
    # The matmul sees rows as one factor. Later shapes show batch and length, of which only one may get through.
    for value in {spec(node).shape: node for node in sorted(logits, reverse=True)}.values():
        for dim, size in enumerate(spec(value).shape[:-1]):
            cut = Cut(size, CHUNK, START, step.sizes)
            region = follow(cut, [(value, Split(dim))], passes=is_wide)
            wide = [each for each, _ in splits_in(region) if is_wide(each)]
            touching = {op for each in wide for op in (result_of(each)[0], *each.users) if op.op != "placeholder"}
            if region and evaluate(size, step.sizes) > 1 and touching <= region.keys():
                yield cut, region


def _copy(step: StepGraph, region: Region) -> tuple[StepGraph, Region]:
    graph, twins = copied(step.graph)
    return StepGraph(graph, step.sizes), {twins[op]: division for op, division in region.items()}


def _closed(graph: fx.Graph, cut: Cut, region: Region) -> Region | None:
    """The region with every op that lies on a path out of it and back in, if one loop can run all of that."""
    alive = set(graph.nodes)
    region = {op: division for op, division in region.items() if op in alive}
    between = descendants(region) & ancestors(region)
    region |= follow(cut, splits_in(region), lambda op: op in between and op not in region)
    closed = next(generations(region, sorted(between)), {})
    return closed if region.keys() <= closed.keys() else None
