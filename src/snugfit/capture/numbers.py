"""Numbers that change from call to call become 0-d tensors, which the plan is given like any other input."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.capture.tape.signatures import Call, Signature

# These may be given a size, as in `total / len(x)`, and lose nothing if the number is an input from the start.
ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "rdiv", "true_divide", "lt", "le", "gt", "ge"})


class _Rule(NamedTuple):
    parameters: Sequence[str]  # the first ones, in order
    inputs: Sequence[str]  # those that may be inputs
    compute: Callable[..., Any] | None  # from the arguments by name. None if the function itself takes tensors


def may_be_inputs(call: Call) -> list[bool]:
    """For each of the call's numbers."""
    marks = [object() for _ in call.numbers]
    rule = _RULES.get(call.name)
    given = _by_name(rule, *call.bound(call.operands, marks)) if rule and marks else {}
    allowed = {id(given.get(name)) for name in rule.inputs} if rule else set()
    return [id(mark) in allowed for mark in marks]


def dtype_for(signature: Signature, number: float) -> torch.dtype:
    """That in which eager would compute with the number."""
    likes = [each.metadata for each in signature.results] + list(signature.call.operands)
    inexact = [like.dtype for like in likes if like.dtype.is_floating_point or like.dtype.is_complex]
    if not inexact and isinstance(number, int):
        return torch.int64
    return torch.float64 if {torch.float64, torch.complex128} & set(inexact) else torch.float32


def play(signature: Signature, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Any:
    """Make a call in which some of the numbers are tensors."""
    call, rule = signature.call, _RULES[signature.call.name]
    args, kwargs = call.bound(tensors, numbers)
    if rule.compute is None and signature.writes:
        return call.function(*args, **kwargs)
    result = rule.compute(**_by_name(rule, args, kwargs)) if rule.compute else call.function(*args, **kwargs)
    return args[0].copy_(result) if signature.writes else result.to(signature.results[0].metadata.dtype)


def _by_name(rule: _Rule, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(rule.parameters, args, strict=False)) | kwargs


def _wide(value: Any) -> Any:
    """A 0-d tensor would be rounded to 16 bits beside such a tensor, where a number is not."""
    is_narrow = isinstance(value, Tensor) and value.is_floating_point() and value.dtype.itemsize < 4
    return value.float() if is_narrow else value


def _add(input: Any, other: Any, alpha: Any = 1) -> Any:
    return _wide(input) + (other if type(alpha) is int and alpha == 1 else _wide(other) * alpha)


def _sub(input: Any, other: Any, alpha: Any = 1) -> Any:
    return _wide(input) - (other if type(alpha) is int and alpha == 1 else _wide(other) * alpha)


def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """With a tensor for a bound, backward would save more, and the other bound would have to be one too."""
    result = input if min is None else torch.where(input < min, min, input)
    return result if max is None else torch.where(result > max, max, result)


def _filled(size: Sequence[int], fill_value: Tensor, **_: Any) -> Tensor:
    return fill_value.expand(size).clone()


_PAIR = ("input", "other")
_TAKING_TENSORS = "lt le gt ge eq ne pow rpow remainder fmod floordiv floor_divide"
_RULES: dict[str, _Rule] = {
    **{name: _Rule(_PAIR, _PAIR, None) for name in _TAKING_TENSORS.split()},
    "add": _Rule(_PAIR, (*_PAIR, "alpha"), _add),
    "sub": _Rule(_PAIR, (*_PAIR, "alpha"), _sub),
    "rsub": _Rule(("other", "input"), _PAIR, _sub),
    "mul": _Rule(_PAIR, _PAIR, lambda input, other: _wide(input) * _wide(other)),
    "div": _Rule(_PAIR, _PAIR, lambda input, other, **mode: torch.div(_wide(input), _wide(other), **mode)),
    "true_divide": _Rule(_PAIR, _PAIR, lambda input, other: _wide(input) / _wide(other)),
    "rdiv": _Rule(("other", "input"), _PAIR, lambda input, other: input / _wide(other)),
    **{name: _Rule(("input", "min", "max"), ("min", "max"), _clamp) for name in ("clamp", "clip", "clamp_min")},
    "clamp_max": _Rule(("input", "max"), ("max",), _clamp),
    "where": _Rule(("condition", *_PAIR), _PAIR, None),
    "masked_fill": _Rule(("input", "mask", "value"), ("value",), lambda input, mask, value: value.where(mask, input)),
    "fill": _Rule(("input", "value"), ("value",), lambda input, value: value),
    "setitem": _Rule(("input", "index", "value"), ("value",), None),
    "full": _Rule(("size", "fill_value"), ("fill_value",), _filled),
    "new_full": _Rule(("input", "size", "fill_value"), ("fill_value",), _filled),
    "full_like": _Rule(("input", "fill_value"), ("fill_value",), lambda input, **rest: _filled(input.shape, **rest)),
}
