"""Keeps the hooks of a weight quiet in a backward that gives it no gradient.

In eager, the weights of an unused head are not part of backward at all. Here every output leads to every weight, so
autograd would call their hooks with None.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from snugfit import _torch


def skip_hooks_without_gradient(leaf: Tensor) -> None:
    """It lasts, since it changes nothing for a weight that does get a gradient."""
    if not _torch.runs_hooks_in_backward(leaf):
        return
    arrival = next((hook for hook in _torch.gradient_hooks(leaf)[0].values() if isinstance(hook, _Arrival)), None)
    if arrival is None:
        leaf.register_hook(arrival := _Arrival())
    for hooks, is_after in zip(_torch.gradient_hooks(leaf), (False, True), strict=True):
        for key, hook in hooks.items():
            if not isinstance(hook, _Arrival | _IfArrived):
                hooks[key] = _IfArrived(hook, arrival if is_after else None)


class _Arrival:
    """Tells the hooks that follow accumulation whether there was anything to accumulate."""

    has_gradient = False

    def __call__(self, gradient: Tensor | None) -> None:
        self.has_gradient = gradient is not None


class _IfArrived:
    def __init__(self, hook: Callable[[Tensor], Any], arrival: _Arrival | None) -> None:
        self._hook, self._arrival = hook, arrival

    def __call__(self, tensor: Tensor | None) -> Any:
        if tensor is None or (self._arrival and not self._arrival.has_gradient):
            return None
        return self._hook(tensor)
