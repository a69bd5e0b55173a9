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

_DEPTH = 3  # of the calls that are followed
_GRADIENTS = frozenset({"grad", "_grad", "clip_grad_norm_", "clip_grad_value_"})


class HookNeedsGradientsError(PlanError):
    def __init__(self, hook: object) -> None:
        super().__init__(
            f"the step hook {getattr(hook, '__qualname__', hook)} reads gradients, or changes weights before the step, "
            "and this step did not keep all gradients. Later ones will"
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
        with _Watch(hook, weights, (Tensor.grad.__get__, Tensor.data.__get__, Tensor.data.__set__)):  # type: ignore[attr-defined, union-attr]
            arguments = hook(optimizer, *arguments) or arguments
        if versions != list(map(version, weights)):
            raise HookNeedsGradientsError(hook)
    return arguments


def run_after_step(optimizer: Optimizer, weights: Collection[Tensor], arguments: Arguments) -> None:
    for hook in step_hooks(optimizer)[1]:
        with _Watch(hook, weights, (Tensor.grad.__get__,)):  # type: ignore[union-attr]
            hook(optimizer, *arguments)


class _Watch(TorchFunctionMode):
    def __init__(self, hook: object, weights: Collection[Tensor], forbidden: Collection[object]) -> None:
        super().__init__()
        self._hook, self._weights, self._forbidden = hook, set(map(id, weights)), forbidden

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in self._forbidden and id(args[0]) in self._weights:
            raise HookNeedsGradientsError(self._hook)
        return function(*args, **(kwargs or {}))


def _is_own(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("snugfit.")


def _may_touch_weights(hook: Callable[..., Any]) -> bool:
    names = set() if _is_own(hook) else set(_names(hook))
    return any(name in _GRADIENTS or name == "data" or (name[-1] == "_" != name[0]) for name in names)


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
