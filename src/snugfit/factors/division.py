"""Applying a rule: given how one tensor of an op is split, how all the others are, and the op that runs on a piece."""

import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from torch import fx

from snugfit.factors.rule import Rule, parse, rule_for
from snugfit.graph.edit import add_call, add_copy
from snugfit.graph.nodes import Primitive, arguments, result_specs, spec
from snugfit.graph.sizes import Size, Sizes, evaluate, normal, product, quotient
from snugfit.graph.spec import Spec


class Split(NamedTuple):
    """The split factor lies in `dim`, behind major factors whose sizes multiply to `outer`."""

    dim: int
    outer: Size = 1


class Unsplit(enum.Enum):
    WHOLE = "whole"  # every piece has the same value
    PARTIAL = "partial"  # the value is the sum of the pieces'


Layout: TypeAlias = Split | Unsplit


@dataclass(frozen=True)
class Division:
    """One way to run an op in pieces."""

    operands: tuple[Layout, ...]  # in the order of `nodes.operands`
    results: tuple[Layout, ...]
    sizes: Mapping[str, Split]  # the arguments that are sizes and hold the factor


@dataclass(frozen=True)
class Cut:
    """A factor of size `whole`, of which the piece at hand has `part` from `start` on."""

    whole: Size
    part: Size
    start: Size
    bounds: Sizes  # the symbols' upper bounds, which tell how dims are ordered in memory

    def from_operand(self, node: fx.Node, index: int, split: Split) -> Division | None:
        rule = rule_for(node)
        return self._divide(node, rule, list(_operand_dims(node, rule))[index], split) if rule else None

    def from_result(self, node: fx.Node, index: int, split: Split) -> Division | None:
        rule = rule_for(node)
        return self._divide(node, rule, rule.results[index], split) if rule and index < len(rule.results) else None

    def piece(self, whole: Spec, layout: Layout) -> Spec:
        """The spec of a piece, laid out like the whole."""
        if not isinstance(layout, Split):
            return whole
        span = evaluate(whole.stride[layout.dim], self.bounds) * evaluate(whole.shape[layout.dim], self.bounds)
        outer = [dim != layout.dim and 0 < span <= evaluate(step, self.bounds) for dim, step in enumerate(whole.stride)]
        return replace(
            whole,
            shape=tuple(self._shrunk(size) if dim == layout.dim else size for dim, size in enumerate(whole.shape)),
            stride=tuple(
                self._shrunk(step) if shrinks else step for step, shrinks in zip(whole.stride, outer, strict=True)
            ),
        )

    def add_piece(
        self, graph: fx.Graph, node: fx.Node, division: Division, operand: Callable[[fx.Node, Layout], fx.Node]
    ) -> fx.Node:
        """Add the op that computes one piece of `node`. `operand` supplies each argument in the layout needed."""
        layouts = iter(division.operands)
        piece = add_copy(graph, node, lambda argument: operand(argument, next(layouts)))
        for position, (name, value) in enumerate(arguments(node).items() if division.sizes else ()):
            if name in division.sizes:
                dim = division.sizes[name].dim
                sizes = [self._shrunk(size) if i == dim else size for i, size in enumerate(_as_list(value))]
                piece.update_arg(position, sizes if isinstance(value, list | tuple) else sizes[0])
        specs = tuple(
            whole and self.piece(whole, layout)
            for whole, layout in zip(result_specs(node), division.results, strict=True)
        )
        piece.meta["spec"] = specs if isinstance(node.meta["spec"], tuple) else specs[0]
        return piece

    def add_take(self, graph: fx.Graph, whole: fx.Node, split: Split, like: fx.Node) -> fx.Node:
        """Add the op that takes the piece at hand from a whole tensor."""
        order = spec(whole).order(self.bounds)
        piece = spec(whole).dense(self.piece(spec(whole), split).shape, order)
        return add_call(graph, Primitive.TAKE, (whole, *split, self.whole, self.start, self.part, order), piece, like)

    def _shrunk(self, size: Size) -> Size:
        rest = quotient(size, self.whole)
        return size if rest is None else normal(rest * self.part)

    def _divide(self, node: fx.Node, rule: Rule, dims: str | None, split: Split) -> Division | None:
        found = self._factor_holding(rule, parse(dims)[split.dim], split.outer) if dims else None
        if found is None:
            return None
        factor, outer = found

        def layout(dims: str | None, otherwise: Unsplit) -> Layout:
            for dim, letters in enumerate(parse(dims or "")):
                if factor in letters:
                    return Split(dim, product([outer, *(rule.sizes[major] for major in letters.partition(factor)[0])]))
            return otherwise

        results = [layout(dims, Unsplit.PARTIAL) for dims in rule.results] + [Unsplit.WHOLE] * len(result_specs(node))
        given = arguments(node)
        sizes = {
            name: holder
            for name, dims in rule.arguments.items()
            if isinstance(dims, str) and given.get(name) is not None and not isinstance(given[name], fx.Node)
            if isinstance(holder := layout(dims, Unsplit.WHOLE), Split)
        }
        operands = tuple(layout(dims, Unsplit.WHOLE) for dims in _operand_dims(node, rule))
        return Division(operands, tuple(results[: len(result_specs(node))]), sizes)

    def _factor_holding(self, rule: Rule, letters: str, outer: Size) -> tuple[str, Size] | None:
        """Which of a dim's factors the split lies in, and the size of what is major to it there."""
        if len(letters) == 1:
            return None if letters == "_" else (letters, outer)
        left: Size | None = outer
        for letter in letters.rstrip("_"):
            if left is None:
                break
            if quotient(rule.sizes[letter], normal(left * self.whole)) is not None:
                return letter, left
            left = quotient(left, rule.sizes[letter])
        return None


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _operand_dims(node: fx.Node, rule: Rule) -> Iterator[str | None]:
    for name, value in arguments(node).items():
        tensors = [item for item in _as_list(value) if isinstance(item, fx.Node)]
        dims = rule.arguments.get(name)
        yield from dims if isinstance(dims, list) else [dims] * len(tensors)
