"""Data parallelism with sharded weights, derived from the factor table.

The graph is that of the whole batch. The batch factor is followed from the inputs through each op's rule, and the
result is the graph of one rank. Where a rule sums over the factor the ranks add their results, and where an op has no
rule they gather its arguments. A weight's gather is an op like any other, so recomputation later decides whether it is
kept for backward.
"""

from collections.abc import Sequence

import sympy
from torch import fx

from snugfit.errors import CaptureError
from snugfit.factors.contractions import ATTENTION
from snugfit.factors.division import Cut, Division, Layout, Split, Unsplit
from snugfit.factors.linearity import is_linear
from snugfit.graph.edit import add_call, add_copy, remove_unused, sort
from snugfit.graph.nodes import (
    Primitive,
    arguments,
    aten,
    family,
    first,
    is_backward,
    is_item,
    is_view,
    operands,
    result_of,
    result_specs,
    slot_of,
    spec,
)
from snugfit.graph.sizes import quotient
from snugfit.graph.spec import Spec
from snugfit.graph.step import BATCH, FIRST_ROW, StepGraph


def is_sharded(shape: Sequence[int], ranks: int) -> bool:
    """Whether a weight is split by rows. A vector is too small to be worth a gather's latency."""
    return len(shape) > 1 and shape[0] >= ranks


def largest_shard(weight: Spec, ranks: int) -> Spec:
    rows = -(-weight.shape[0] // ranks) if is_sharded(weight.shape, ranks) else None
    return weight.dense(weight.shape if rows is None else (rows, *weight.shape[1:]))


def sharded(step: StepGraph, batch_dims: Sequence[int | None], ranks: int, rows: int, dims_given: bool) -> StepGraph:
    """One rank's graph, for up to `rows` rows of each input that has a batch dim."""
    inputs = {
        node: Split(dim)
        for slot, node in step.placeholders.items()
        if slot.kind == "input" and (dim := batch_dims[slot.index]) is not None
    }
    whole = next((spec(node).shape[split.dim] for node, split in inputs.items()), 1)
    if not dims_given:
        _refuse_attention_over(whole, step)
    sizes = {**step.sizes, BATCH.name: rows, FIRST_ROW.name: 0}
    rank = _RankGraph(step, Cut(whole, BATCH, FIRST_ROW, sizes), ranks, inputs)
    for node in step.graph.nodes:
        rank.add(node)
    remove_unused(rank.graph)
    sort(rank.graph)
    return StepGraph(rank.graph, sizes)


class _RankGraph:
    """Builds one rank's graph node by node."""

    def __init__(self, step: StepGraph, cut: Cut, ranks: int, inputs: dict[fx.Node, Split]) -> None:
        self.graph = fx.Graph()
        self._cut, self._ranks, self._inputs = cut, ranks, inputs
        self._placeholders = step.placeholders
        self._sums_wait = _only_summed_into_gradients(step)
        self._local: dict[fx.Node, fx.Node] = {}
        self._layouts: dict[fx.Node, tuple[Layout, ...]] = {}  # of each result
        self._shards: set[fx.Node] = set()
        self._converted: dict[tuple[fx.Node, object], fx.Node] = {}

    def add(self, node: fx.Node) -> None:
        if node.op == "placeholder":
            self._add_placeholder(node)
        elif is_item(node):
            self._add_item(node)
        elif node.target is Primitive.PAUSE:
            self._add_pause(node)
        elif node.target is Primitive.HAND_OVER:
            self._add_hand_over(node)
        elif node.target is aten.copy_.default:
            self._add_write_back(node)
        else:
            self._add_op(node)
        if (
            isinstance(node.meta["spec"], Spec)
            and self._layout(node) is Unsplit.PARTIAL
            and node not in self._sums_wait
        ):
            self._local[node], self._layouts[node] = self._as(node, Unsplit.WHOLE, node), (Unsplit.WHOLE,)

    def _layout(self, node: fx.Node) -> Layout:
        return self._layouts[node][0]

    def _add_placeholder(self, node: fx.Node) -> None:
        layout = self._inputs.get(node, Unsplit.WHOLE)
        local = add_copy(self.graph, node, lambda argument: argument)
        local.meta["spec"] = self._cut.piece(spec(node), layout)
        if node.meta["slot"].kind == "parameter" and is_sharded(spec(node).shape, self._ranks):
            local.meta["spec"] = largest_shard(spec(node), self._ranks)
            self._shards.add(node)
        self._local[node], self._layouts[node] = local, (layout,)

    def _add_item(self, node: fx.Node) -> None:
        op, index = result_of(node)
        layout = self._layouts[op][index]
        local = add_copy(self.graph, node, self._local.__getitem__)
        local.meta["spec"] = result_specs(first(local))[index]
        if first(node).target is Primitive.PAUSE:  # training minimises the mean over ranks
            like = local
            if layout is Unsplit.WHOLE:
                local = add_call(
                    self.graph, Primitive.ALL_REDUCE, (local, spec(local).order(self._cut.bounds)), spec(local), like
                )
                local.meta["backward"] = True
            local = add_call(self.graph, aten.div.Tensor, (local, self._ranks), spec(local), like)
            local.meta["backward"] = True
        self._local[node], self._layouts[node] = local, (layout,)

    def _add_pause(self, node: fx.Node) -> None:
        layouts = tuple(self._layout(out) if isinstance(out, fx.Node) else Unsplit.WHOLE for out in node.args)
        tensors = tuple(layout for out, layout in zip(node.args, layouts, strict=True) if isinstance(out, fx.Node))
        self._add_divided(node, Division(tensors, layouts, {}))

    def _add_hand_over(self, node: fx.Node) -> None:
        gradient, owner = first(node), self._placeholders[slot_of(node)]
        if owner not in self._shards:
            local = self._as(gradient, self._layout(owner), node)
            if local.target is Primitive.TAKE:  # which may be a view of the whole
                local = add_call(self.graph, aten.clone.default, (local,), spec(local), node)
        else:
            partial = self._layout(gradient) is Unsplit.PARTIAL
            whole = self._local[gradient] if partial else self._as(gradient, Unsplit.WHOLE, node)
            target = Primitive.REDUCE_SCATTER if partial else Primitive.OWN_SHARD
            local = add_call(self.graph, target, (whole,), spec(self._local[owner]), node)
        add_copy(self.graph, node, lambda _: local)

    def _add_write_back(self, node: fx.Node) -> None:
        target, value = operands(node)
        if target in self._shards:
            name = target.meta["slot"].name
            raise CaptureError(f"{node.meta['source']}: forward changes {name} in place, which on a mesh is sharded")
        arguments_in_turn = iter((self._local[target], self._as(value, self._layout(target), node)))
        add_copy(self.graph, node, lambda _: next(arguments_in_turn))

    def _add_op(self, node: fx.Node) -> None:
        count = len(result_specs(node))
        partials = [operand for operand in operands(node) if self._layout(operand) is Unsplit.PARTIAL]
        layouts = tuple(map(self._layout, operands(node)))
        if partials and not any(isinstance(layout, Split) for layout in layouts) and is_linear(node, partials):
            self._add_divided(node, Division(layouts, (Unsplit.PARTIAL,) * count, {}))
        else:
            whole = Division((Unsplit.WHOLE,) * len(layouts), (Unsplit.WHOLE,) * count, {})
            self._add_divided(node, self._following_the_batch(node) or whole)

    def _add_divided(self, node: fx.Node, division: Division) -> None:
        local = self._cut.add_piece(self.graph, node, division, lambda value, layout: self._as(value, layout, node))
        local.meta["own_rows"] = isinstance(division.results[0], Split) if division.results else False
        self._local[node], self._layouts[node] = local, division.results

    def _following_the_batch(self, node: fx.Node) -> Division | None:
        """The division that suits the largest split argument, or else the one that makes only this rank's rows."""
        by_size = sorted(enumerate(operands(node)), key=lambda pair: -spec(pair[1]).numel(self._cut.bounds))
        splits = [(index, split) for index, value in by_size if isinstance(split := self._layout(value), Split)]
        if splits:
            return next(filter(None, (self._cut.from_operand(node, *split) for split in splits)), None)
        result = next(iter(result_specs(node)), None)
        if result is None or not isinstance(self._cut.whole, sympy.Symbol):
            return None
        dims = [
            dim for dim, size in enumerate(result.shape) if size != 0 and quotient(size, self._cut.whole) is not None
        ]
        division = self._cut.from_result(node, 0, Split(dims[0])) if dims else None
        # A view of a whole tensor is free, and taking rows first is not.
        return None if division and is_view(node) and division.operands != (Unsplit.WHOLE,) else division

    def _as(self, node: fx.Node, layout: Layout, user: fx.Node) -> fx.Node:
        """This rank's value of a node, converted to a layout if it has another."""
        if node in self._shards and layout is Unsplit.WHOLE:
            # A gather for each module, so that a tied weight need not stay gathered between its uses.
            key: object = user.meta["module"]
        elif self._layout(node) == layout:
            return self._local[node]
        else:
            key = layout
        if (node, key) not in self._converted:
            self._converted[node, key] = self._convert(node, layout, user)
        return self._converted[node, key]

    def _convert(self, node: fx.Node, layout: Layout, user: fx.Node) -> fx.Node:
        local, present, whole = self._local[node], self._layout(node), spec(node)
        if isinstance(layout, Split):
            return self._cut.add_take(self.graph, self._as(node, Unsplit.WHOLE, user), layout, user)
        if node in self._shards:
            return add_call(self.graph, Primitive.GATHER_WEIGHT, (local, whole.shape[0]), whole, user)
        order = whole.order(self._cut.bounds)
        dense = whole.dense(whole.shape, order)
        if isinstance(present, Split):
            return add_call(self.graph, Primitive.GATHER_ROWS, (local, *present, order), dense, user)
        return add_call(self.graph, Primitive.ALL_REDUCE, (local, order), dense, user)


def _only_summed_into_gradients(step: StepGraph) -> set[fx.Node]:
    """The nodes whose sum over ranks can wait for the gradient's own, since only linear ops lie between."""
    waits = set(step.calls(Primitive.HAND_OVER))
    for node in reversed(step.graph.nodes):
        if is_backward(node) and node.target is not Primitive.HAND_OVER:
            passes_on = (
                user.target is Primitive.HAND_OVER or is_linear(user, [node]) or is_linear(user, user.all_input_nodes)
                for user in node.users
            )
            if waits.issuperset(node.users) and all(passes_on):
                waits.add(node)
    return waits


def _refuse_attention_over(batch: sympy.Expr | int, step: StepGraph) -> None:
    for node in step.graph.nodes if isinstance(batch, sympy.Symbol) else ():
        if family(node) in ATTENTION or family(node) is aten._safe_softmax:
            keys = spec(arguments(node)["key"]).shape[-2] if family(node) in ATTENTION else spec(node).shape[-1]
            if quotient(keys, batch) is not None:
                raise CaptureError(
                    f"{node.meta['source']}: attention runs along dim 0 of the inputs, so that dim is a sequence and "
                    "not the batch. Say where each input's batch is, as in batch_dims={0: 1}"
                )
