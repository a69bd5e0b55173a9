"""A base class for modules with a checkpoint switch."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

_running: ContextVar[nn.Module | None] = ContextVar("running", default=None)


class CheckpointModule(nn.Module):
    """Subclasses write an ordinary `forward`. While `checkpoint` is true and the module trains, it is checkpointed."""

    def __init__(self, checkpoint: bool = False) -> None:
        super().__init__()
        self.checkpoint = checkpoint

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not hasattr(cls.forward, "_is_switched"):  # whether it is the class's own or a mixin's
            cls.forward = _switched(cls.forward)  # type: ignore[method-assign]


def _switched(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def switched(self: CheckpointModule, *args: Any, **kwargs: Any) -> Any:
        # A call to `super().forward` is inside the checkpoint already.
        if not (self.checkpoint and self.training and torch.is_grad_enabled()) or _running.get() is self:
            return forward(self, *args, **kwargs)

        def run(*args: Any) -> Any:
            token = _running.set(self)
            try:
                return forward(self, *args, **kwargs)
            finally:
                _running.reset(token)

        return checkpoint(run, *args, use_reentrant=False)

    switched._is_switched = True  # type: ignore[attr-defined]
    return switched
