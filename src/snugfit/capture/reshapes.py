"""Works out what the plain ints of a reshape stand for, from the symbolic shape that it is given.

    (4 * batch, length, 16).view(8, 4, 12, 16)    ->    view(batch, 4, length, 16)    if batch is 8 and length 12

The dims on both sides are cut into runs of equal products, and each run's symbols go where their values fit.
"""

import math
from collections.abc import Iterator, Sequence, Set
from typing import Any

import sympy
import torch

from snugfit import _torch

RESHAPES = frozenset({"view", "reshape", "unsafe_view", "unflatten"})


def symbolic_sizes(
    shape: Sequence[Any],
    sizes: Sequence[int],
    varies: Sequence[bool],
    world: _torch.SymbolicSizes,
    guesses: Set[sympy.Symbol],
) -> list[Any]:
    """`varies` says which of the sizes were others in an earlier call. `guesses` are symbols that may be constants."""
    old, found = list(map(_hint, shape)), list[Any](sizes)
    if 0 in old or 0 in sizes:
        return found
    new = [math.prod(old) // -math.prod(sizes) if size == -1 else size for size in sizes]
    for before, after in _runs(old, new):
        constants, shares, is_cut = {at: new[at] for at in after}, dict.fromkeys(after, 1), False
        for factor in [factor for dim in before for factor in _symbolic_factors(shape[dim], world)]:
            value = _hint(factor)
            likelihoods = {
                at: (varies[at], constants[at] == value, sizes[at] == -1) for at in after if constants[at] % value == 0
            }
            if likelihoods:
                at = max(likelihoods, key=likelihoods.__getitem__)
                constants[at], shares[at] = constants[at] // value, shares[at] * factor
            elif _torch.expression(factor).free_symbols <= guesses:
                int(factor)  # which makes it a constant. Cutting it up would bury the inputs' symbols in quotients
            else:
                is_cut = True  # as a length is into windows
        for at in after:
            found[at] = constants[at] * shares[at]
        if is_cut:
            at = max(after, key=lambda at: (sizes[at] == -1, varies[at], isinstance(found[at], int)))
            found[at] = math.prod(shape[dim] for dim in before) // math.prod(found[i] for i in after if i != at)
    return [-1 if size == -1 else value for size, value in zip(sizes, found, strict=True)]


def _runs(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    olds, news = ([at for at, size in enumerate(sizes) if size != 1] for sizes in (old, new))
    while olds and news:
        before, after = [olds.pop(0)], [news.pop(0)]
        while (ours := math.prod(old[at] for at in before)) != (theirs := math.prod(new[at] for at in after)):
            before.append(olds.pop(0)) if ours < theirs else after.append(news.pop(0))
        yield before, after


def _symbolic_factors(size: Any, world: _torch.SymbolicSizes) -> list[Any]:
    if not isinstance(size, torch.SymInt):
        return []
    powers = (factor.as_base_exp() for factor in sympy.Mul.make_args(_torch.expression(size)) if factor.free_symbols)
    bases = [base for base, exponent in powers for _ in range(exponent)]
    return list(map(world.of, sorted(bases, key=world.age)))


def _hint(size: Any) -> int:
    return _torch.hint(size) if isinstance(size, torch.SymInt) else size  # type: ignore[no-any-return]
