"""In arithmetic, a number that changes from call to call becomes a 0-d tensor, which is an input like any other.

Such an op can still be fused. Elsewhere a float is left to `float_arguments`, and an int is treated as a size is.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snugfit.capture.tape.signatures import Call, Signature

_ORDERINGS = frozenset({"lt", "le", "gt", "ge"})
_ROUNDING = _ORDERINGS | {"eq", "ne", "remainder", "fmod", "setitem"}  # these give the number their tensor's dtype
# These may be given a size, as in `total / len(x)`, and lose nothing if the number is an input from the start.
ARITHMETIC = _ORDERINGS | {"add", "sub", "rsub", "mul", "div", "rdiv", "true_divide"}
_POWERS = frozenset({"pow", "rpow", "ipow"})  # only for ints, since torch has no symbols for those here
_BINARY = frozenset(
    getattr(owner, form.format(name), None)
    for name in ARITHMETIC | _ROUNDING | _POWERS | {"floordiv", "floor_divide"}
    for owner in (torch, Tensor)
    for form in ("{}", "{}_", "__{}__")
)


def may_be_inputs(call: Call) -> list[bool]:
    """For each of the call's numbers."""
    if call.function is Tensor.__setitem__:
        marks = [object() for _ in call.numbers]
        (_, _, value), _ = call.bound(call.operands, marks)
        return [mark is value for mark in marks]
    is_binary = len(call.numbers) == len(call.operands) == 1 and call.function in _BINARY
    return [is_binary and (call.name not in _POWERS or isinstance(number, int)) for number in call.numbers]


def dtype_for(signature: Signature, number: float) -> torch.dtype:
    """That in which eager would compute with the number."""
    if signature.call.name in _ROUNDING and signature.call.operands[0].dtype.is_floating_point:
        return signature.call.operands[0].dtype
    likes = [each.metadata for each in signature.results] + list(signature.call.operands)
    inexact = [like.dtype for like in likes if like.dtype.is_floating_point or like.dtype.is_complex]
    if not inexact and isinstance(number, int):
        return torch.int64
    return torch.float64 if {torch.float64, torch.complex128} & set(inexact) else torch.float32


def play(signature: Signature, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Any:
    """Make a call whose last number is a tensor."""
    call, tensor = signature.call, tensors[0]
    is_narrow = tensor.is_floating_point() and tensor.dtype.itemsize < 4
    if call.function is Tensor.__setitem__:
        return call.on(tensors, [*numbers[:-1], numbers[-1].to(tensor.dtype)])
    # A GPU would round a 0-d tensor to 16 bits, where it does not round a number.
    if is_narrow and not tensor.is_cpu and call.name not in _ROUNDING:
        result = call.on([tensor.float()], numbers)
        return tensor.copy_(result) if signature.writes else result.to(tensor.dtype)
    result = call.on(tensors, numbers)
    return result if signature.writes else result.to(signature.results[0].metadata.dtype)
