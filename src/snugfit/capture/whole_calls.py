"""Calls that a forward-only graph must keep whole, since their ATen ops alone would not behave as they do."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from snugfit import _torch
from snugfit.capture.recorder import Recorder
from snugfit.capture.recurrent import RECURRENT


@contextlib.contextmanager
def kept_whole(recorder: Recorder) -> Iterator[None]:
    """Record each custom autograd function as one node, so that it keeps its own backward."""
    thread = threading.get_ident()

    def announce(function: Any, ctx: Any) -> None:
        if threading.get_ident() == thread:
            _record_next_forward(function, ctx, recorder)

    with _torch.autograd_functions_announced(announce), _RecurrentLayers(recorder):
        yield


def _record_next_forward(function: Any, ctx: Any, recorder: Recorder) -> None:
    forward, grad_enabled = function.forward, torch.is_grad_enabled()

    @functools.wraps(forward)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        patch.stop()
        context = [argument for argument in args[:1] if argument is ctx]  # a function with `setup_context` gets none

        def unshared(output: Any) -> Any:
            """Autograd would itself take a view of a returned input, which would then be recorded as an op."""
            is_input = isinstance(output, torch.Tensor) and any(output is argument for argument in args)
            is_dirty = any(output is changed for changed in ctx.dirty_tensors or ())
            return output.view_as(output) if is_input and not is_dirty else output

        @torch.no_grad()
        def run(*args: Any, **kwargs: Any) -> Any:
            return _torch.pytree.tree_map(unshared, forward(*context, *args, **kwargs))

        with torch.set_grad_enabled(grad_enabled):
            return recorder.record_whole(function.apply, run, args[len(context) :], kwargs)

    patch = mock.patch.object(function, "forward", staticmethod(recorded))
    patch.start()


class _RecurrentLayers(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in RECURRENT:  # their fused kernels round differently from the steps that fake tensors take
            return self._recorder.record_whole(function, function, args, kwargs or {})
        return function(*args, **(kwargs or {}))
