"""An optimizer's step hooks run once for each step, however many calls that takes.

A hook that reads gradients needs them all to exist. Its code says whether it does, and a hook that gets at them in
some other way is stopped at that line.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from snugfit._torch import version
from snugfit._torch.optim import step_hooks
from snugfit.errors import PlanError
from snugfit.optim.partial import Optimizer

Arguments = tuple[Sequence[Any], Mapping[str, Any]]  # of `step`, with the optimizer first

_GRAD, _DATA = Tensor.grad, Tensor.data
_DEPTH = 3  # of the calls that are followed
_GRADIENTS = frozenset({"grad", "_grad", "zero_grad", "clip_grad_norm_", "clip_grad_value_"})


class HookNeedsGradientsError(PlanError):
    def __init__(self, hook: object, is_after: bool) -> None:
        super().__init__(
            f"the step hook {getattr(hook, '__qualname__', hook)} reads gradients, or changes weights before the step, "
            "and this step did not keep all gradients. Later ones will. "
            + ("Its update is complete" if is_after else "It has made no update")
        )


def need_gradients(before: Iterable[Callable[..., Any]], after: Iterable[Callable[..., Any]]) -> bool:
    """Of the hooks on either side of a step."""
    return any(map(_may_touch_weights, before)) or any(not _GRADIENTS.isdisjoint(_names(hook)) for hook in after)


def run_before_step(optimizer: Optimizer, weights: Collection[Tensor]) -> Arguments:
    """Backward has yet to read the weights."""
    arguments: Arguments = (optimizer,), {}
    for hook in step_hooks(optimizer)[0]:
        if _is_own(hook):
            hook(optimizer, *arguments)
            continue
        versions = list(map(version, weights))
        with _Watch(hook, weights, is_after=False):
            arguments = hook(optimizer, *arguments) or arguments
        if versions != list(map(version, weights)):
            raise HookNeedsGradientsError(hook, is_after=False)
    return arguments


def run_after_step(optimizer: Optimizer, weights: Collection[Tensor], arguments: Arguments) -> None:
    for hook in step_hooks(optimizer)[1]:
        with _Watch(hook, weights, is_after=True):
            hook(optimizer, *arguments)


class _Watch(TorchFunctionMode):
    def __init__(self, hook: object, weights: Collection[Tensor], is_after: bool) -> None:
        super().__init__()
        self._hook, self._weights, self._is_after = hook, set(map(id, weights)), is_after

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attribute = getattr(function, "__self__", None)  # of which it is the getter or the setter
        is_forbidden = attribute is _GRAD or (attribute is _DATA and not self._is_after)
        if is_forbidden and id(args[0]) in self._weights:
            raise HookNeedsGradientsError(self._hook, self._is_after)
        return function(*args, **(kwargs or {}))


def _is_own(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("snugfit.")


def _may_touch_weights(hook: Callable[..., Any]) -> bool:
    names = set() if _is_own(hook) else set(_names(hook))
    in_place = {name for name in names if name.endswith("_") and not name.startswith("_")}
    return bool(in_place or names & {*_GRADIENTS, "data"})


def _names(function: Any, depth: int = _DEPTH) -> Iterator[str]:
    """Those in its code, and in that of the functions and methods which it names."""
    while isinstance(function, functools.partial):
        function = function.func
    is_object = callable(function) and not isinstance(function, type) and not inspect.isroutine(function)
    owner = function if is_object else getattr(function, "__self__", None)
    function = inspect.unwrap(type(function).__call__ if is_object else getattr(function, "__func__", function))
    if not (depth and isinstance(function, types.FunctionType)):
        return
    yield from (names := list(_names_in(function.__code__)))
    named = [*_enclosed(function), *(function.__globals__[name] for name in names if name in function.__globals__)]
    methods = (inspect.getattr_static(holder, name, None) for holder in (owner, *named) for name in names)
    for callee in [*named, *filter(inspect.isfunction, methods)]:
        if callable(callee) and not str(getattr(callee, "__module__", "")).startswith("torch"):
            yield from _names(callee, depth - 1)


def _enclosed(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            yield cell.cell_contents


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
