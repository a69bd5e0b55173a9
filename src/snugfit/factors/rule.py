"""An op is described as an einsum is: `mm` is `self=mk, mat2=kn -> mn`.

Each letter is a factor along which the op can be split.

- An argument without that factor is used whole by every piece.
- A result without it is the sum of the pieces' results.
- `_` is a dim that cannot be split, and `(ab)` a dim made of two factors, the major one first.
- An argument that is a size, or a list of them, is described like a tensor of that shape.
- A result that is not described is private to each piece, as a kernel's random seed is.

An op without a rule is never split, which is slow and right.
"""

import re
import string
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, TypeAlias, cast

import torch
from torch import fx

from snugfit._torch import OpOverload
from snugfit.graph.nodes import arguments, family, result_specs, spec
from snugfit.graph.sizes import Size
from snugfit.graph.spec import Spec

LETTERS = string.ascii_letters


@dataclass(frozen=True)
class Rule:
    results: tuple[str, ...]
    arguments: Mapping[str, str | list[str]]  # a list describes a list of tensors, one by one
    sizes: Mapping[str, Size] = field(default_factory=dict)  # of the factors that share a dim

    def __str__(self) -> str:
        given = ", ".join(f"{name}={dims}" for name, dims in self.arguments.items())
        return f"{given} -> {', '.join(self.results)}"


class Op(SimpleNamespace):
    """An op's arguments by name, with specs in place of tensors, and its results."""

    results: tuple[Spec | None, ...]

    @property
    def result(self) -> Spec:
        return next(result for result in self.results if result)

    def tensors_by_name(self) -> dict[str, Spec]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Spec)}


RuleMaker: TypeAlias = Callable[[Op], Rule | None]

_TABLE: dict[Any, RuleMaker] = {}


def rule(*ops: Any) -> Callable[[RuleMaker], RuleMaker]:
    """Register the rule of some ops, of whole families of overloads, or of every op with a tag."""

    def register(maker: RuleMaker) -> RuleMaker:
        _TABLE.update(dict.fromkeys(ops, maker))
        return maker

    return register


def factors(*results: str, **arguments: str | list[str]) -> Rule:
    return Rule(results, arguments)


def rule_for(node: fx.Node) -> Rule | None:
    if not isinstance(node.target, OpOverload) or node.meta["spec"] is None:
        return None
    tags = [tag for tag in node.target.tags if tag == torch.Tag.pointwise]
    maker = next((_TABLE[key] for key in (node.target, family(node), *tags) if key in _TABLE), None)
    if maker is None:
        return None
    return maker(Op(**fx.map_arg(arguments(node), cast(Any, spec)), results=result_specs(node)))


def parse(dims: str) -> list[str]:
    """The factors of each dim: "a(bc)_" gives ["a", "bc", "_"]."""
    return [dim.strip("()") for dim in re.findall(r"\(\w*\)|\w", dims)]


def named(ndim: int, *, but: Collection[int] = ()) -> str:
    """A factor for each dim, apart from those that cannot be split."""
    fixed = {dim % ndim for dim in but} if ndim else set()
    return "".join("_" if dim in fixed else LETTERS[dim] for dim in range(ndim))


def leading(ndim: int, count: int) -> str:
    """A factor for each of the first `count` dims only."""
    return named(ndim, but=range(count, ndim))


def broadcast(operand: Spec, shape: tuple[Size, ...], dims: str) -> str:
    """The factors of an operand that is broadcast to `shape`, whose factors are `dims`."""
    start = len(shape) - operand.ndim
    pairs = zip(operand.shape, shape[start:], dims[start:], strict=True)
    return "".join("_" if size == 1 and full != 1 else dim for size, full, dim in pairs)


def without(dims: str, dim: int) -> str:
    dim %= max(len(dims), 1)
    return dims[:dim] + dims[dim + 1 :]
