"""Replaces regions of a graph by loops that run them one chunk at a time."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import fx

from snugfit.chunking.regions import Region, can_leave, part_in, values_of, with_items
from snugfit.ir.attributes import Slot, attrs
from snugfit.ir.edit import add_call, add_copy, add_items, add_placeholder, remove_unused, sort
from snugfit.ir.nodes import Primitive, aten, family, first, is_item, is_view, result_of, result_specs, spec, storage
from snugfit.ir.spec import Spec
from snugfit.ir.step import CHUNK, Loop
from snugfit.ops.division import Part, Split, Unsplit
from snugfit.ops.slicing import Cut, add_piece
from snugfit.ops.traits import COPIES_STORAGE


def fold_into_loops(graph: fx.Graph, regions: Iterable[tuple[Cut, Region]]) -> bool:
    """Each region must be one generation. Returns False, leaving the graph unusable, if they cannot be put in order."""
    remove_unused(graph)
    order = {node: index for index, node in enumerate(graph.nodes)}
    for cut, region in regions:
        region = {op: division for op, division in region.items() if op in order}
        members = sorted(with_items(region), key=order.__getitem__)
        if members and not _fold(graph, cut, region, members):
            return False
    return sort(graph)


def _fold(graph: fx.Graph, cut: Cut, region: Region, members: list[fx.Node]) -> bool:
    inside = set(members)
    inputs = list(dict.fromkeys(value for node in members for value in node.all_input_nodes if value not in inside))
    outputs = {node: part_in(region, node) for node in members if not inside.issuperset(node.users)}
    if not all(map(can_leave, outputs.values())):
        return False
    totals = {value: _total(value, part, cut) for value, part in outputs.items()}
    pieces = [spec(value) for value in values_of(op for op in region if not is_view(op)) if value not in outputs]
    widest = max(pieces or totals.values(), key=lambda tensor: tensor.nbytes(cut.bounds))
    loop = Loop(fx.Graph(), cut.whole, tuple(part is Unsplit.PARTIAL for part in outputs.values()), widest)

    with graph.inserting_before(members[0]):
        like = next(op for op in members if not is_view(op))
        node = add_call(graph, loop, inputs, tuple(totals.values()) or None, like)
        attrs(node).param_comm = attrs(members[-1]).param_comm  # an update moves with the reduction that it waits for
        attrs(node).position = min(attrs(member).position for member in members)
        items = zip(outputs, add_items(graph, node), strict=True)
        replacements = {value: _cast(item, spec(value).dtype) for value, item in items}
    _fill(loop.body, cut, region, members, inputs, totals)
    for value, replacement in replacements.items():
        value.replace_all_uses_with(replacement)
        if not spec(replacement).is_like(spec(value)):
            for user in replacement.users:
                attrs(user).relaid = True
    for member in members:
        member.args, member.kwargs = (), {}
    for member in members:
        graph.erase_node(member)
    return True


def _cast(value: fx.Node, dtype: torch.dtype) -> fx.Node:
    if spec(value).dtype == dtype:
        return value
    return add_call(value.graph, aten._to_copy.default, (value,), replace(spec(value), dtype=dtype), value, dtype=dtype)


def _total(value: fx.Node, part: Part | None, cut: Cut) -> Spec:
    """The spec of the tensor in which a loop collects a value's chunks."""
    dense = spec(value).dense(spec(value).shape, spec(value).order(cut.bounds))
    if part is Unsplit.PARTIAL and dense.dtype.is_floating_point:  # many small additions would lose 16-bit precision
        return replace(dense, dtype=torch.promote_types(dense.dtype, torch.float32))
    return dense


def _fill(
    body: fx.Graph, cut: Cut, region: Region, members: list[fx.Node], inputs: list[fx.Node], totals: dict[fx.Node, Spec]
) -> None:
    """Build the loop's body, which takes a chunk of each input, runs the region and stores into the `totals`."""
    specs = {value: spec(value) for value in inputs} | totals
    wholes = {
        value: add_placeholder(body, Slot("argument", i, "argument"), specs[value]) for i, value in enumerate(specs)
    }
    pieces: dict[tuple[fx.Node, Part], fx.Node] = {(value, Unsplit.WHOLE): wholes[value] for value in inputs}
    local: dict[fx.Node, fx.Node] = {}
    relaid: set[fx.Node] = set()

    for node in members:
        # In a body, an op is forward or backward as it was captured, wherever its loop stands.
        if attrs(node).displaced:
            attrs(node).backward, attrs(node).displaced = not attrs(node).backward, False

        def operand(value: fx.Node, index: int, user: fx.Node = node) -> fx.Node:
            part = region[user].operands[index]
            if value not in local and (value, part) not in pieces:
                assert isinstance(part, Split)
                pieces[value, part] = cut.add_take(body, wholes[value], part, user)
                if not spec(pieces[value, part]).is_like(cut.piece(spec(value), part)):
                    relaid.add(pieces[value, part])
            piece = local[value] if value in local else pieces[value, part]
            if index == 0 and family(user) in COPIES_STORAGE and storage(piece).target is Primitive.TAKE:
                dense = spec(piece).dense(spec(piece).shape, spec(piece).order({**cut.bounds, CHUNK.name: 2}))
                return add_call(body, aten.clone.default, (piece,), dense, user)
            return piece

        if is_item(node):
            local[node] = add_copy(body, node, local.__getitem__)
            attrs(local[node]).spec = result_specs(local[first(node)])[result_of(node)[1]]
        else:
            local[node] = add_piece(body, node, [(cut, region[node])], operand)
            if not relaid.isdisjoint(local[node].all_input_nodes):
                attrs(local[node]).relaid = True
                relaid.update([local[node]] * is_view(node))
        if node in totals:
            _add_store(body, cut, wholes[node], local[node], part_in(region, node))
    remove_unused(body)


def _add_store(body: fx.Graph, cut: Cut, total: fx.Node, piece: fx.Node, part: Part | None) -> None:
    if isinstance(part, Split):
        add_call(body, Primitive.PUT, (total, piece, *part, cut.whole, cut.start, cut.part), None, piece)
    elif piece.target is aten.mm.default and spec(piece).dtype == spec(total).dtype:
        add_call(body, aten.addmm_.default, (total, *piece.args), None, piece)
    else:
        add_call(body, aten.add_.Tensor, (total, piece), None, piece)
