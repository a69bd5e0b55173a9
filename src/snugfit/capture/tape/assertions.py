"""Assertions on tensors. Python goes on as if they held, the plan computes them, and they are checked after it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from snugfit._torch.tape import ASSERT, CHECK_ALL, MATRIX_CHECKS
from snugfit.capture.assertion_sites import expected_truth
from snugfit.capture.tape.origins import user_lines
from snugfit.capture.tape.tracer import Tracer
from snugfit.capture.tape.values import read

_DEFAULT_MESSAGE = "Expected cond to be True, but got False"


@dataclass(frozen=True)
class Assertion:
    holds: Tensor
    error: type[BaseException]
    message: str | Callable[[], Any] | None
    lines: Sequence[tuple[str, int]]  # the user's files and lines, from the innermost out

    def fail(self) -> None:
        """The traceback shows the user's lines, though those ran a while ago."""
        message = self.message() if callable(self.message) else self.message or _DEFAULT_MESSAGE
        text = f"{self.lines[0][0]}:{self.lines[0][1]}: {message}"
        try:
            error = self.error(text)
        except TypeError:  # its class wants other arguments
            error = RuntimeError(text)
        _raise_through(self.lines, error)


class Verdicts:
    """Brings the truth of some assertions to the host, while the device goes on with what follows."""

    def __init__(self, assertions: Sequence[Assertion]) -> None:
        self._assertions = assertions
        self._truths = [each.holds.to("cpu", non_blocking=True) for each in assertions]
        on_gpus = {each.holds.device for each in assertions if each.holds.is_cuda}
        self._arrivals = [torch.cuda.current_stream(device).record_event() for device in on_gpus]

    @property
    def are_in(self) -> bool:
        return not self._arrivals

    def check(self) -> None:
        """It raises only once."""
        assertions, self._assertions = self._assertions, ()
        for arrival in self._arrivals if assertions else ():
            arrival.synchronize()
        for assertion, truth in zip(assertions, self._truths, strict=False):
            if not truth:
                assertion.fail()


def truth(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`bool(tensor)` and `tensor.item()`."""
    tensor, frame = args[0], _caller()
    if tensor.numel() == 1 and (function is Tensor.__bool__ or tensor.dtype == torch.bool):
        if frame.f_code is CHECK_ALL:
            if _put_off(tracer, tensor, True, frame.f_locals["error_type"], frame.f_locals["message"]):
                return True
        elif frame.f_code in MATRIX_CHECKS:
            if _put_off(tracer, tensor, True, ValueError, "Expected the distribution's matrix to be symmetric"):
                return True
        elif (site := expected_truth(frame)) and _put_off(tracer, tensor, site.truth, site.error, site.message):
            return site.truth
    return read(tracer, function, args, kwargs)


def asserted(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """`torch._assert` and `torch._assert_async`."""
    condition, message, *_ = *args, *kwargs.values(), None
    error = AssertionError if function is ASSERT else RuntimeError
    if not (isinstance(condition, Tensor) and _put_off(tracer, condition, True, error, message)):
        read(tracer, function, args, kwargs)


def _put_off(tracer: Tracer, tensor: Tensor, expected: bool, error: type[BaseException], message: Any) -> bool:
    """Unless it can be checked at once at no cost, which also protects the ops that follow."""
    if (
        tensor.device.type == "cpu"
        and tracer.log.world.is_alone
        and not tracer.log.needs_weights(tracer.look_up(tensor)[0])
    ):
        return False
    holds = tracer.call(Tensor.ne if expected else Tensor.eq, [tensor, 0])
    if holds.ndim:  # a dim could be taken for the batch, of which a rank may have nothing
        holds = tracer.call(Tensor.all, [holds])
    tracer.assertions.append(Assertion(holds, error, message, user_lines()))
    return True


def _raise_through(lines: Sequence[tuple[str, int]], error: BaseException) -> None:
    if not lines:
        raise error
    filename, line = lines[-1]
    statement = compile("\n" * (line - 1) + "inner()", filename, "exec")
    exec(statement, {"inner": lambda: _raise_through(lines[:-1], error)})


def _caller() -> FrameType:
    """The frame that called torch, past those of any function modes."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame  # type: ignore[no-any-return]
