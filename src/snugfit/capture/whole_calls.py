"""Calls that a forward-only graph must keep whole, since their ATen ops alone would not behave as they do."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from snugfit import _torch
from snugfit.capture.recorder import Recorder

# Their fused kernels round differently from the unrolled steps that fake tensors take.
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


@contextlib.contextmanager
def kept_whole(recorder: Recorder) -> Iterator[None]:
    """Record each custom autograd function as one node, so that it keeps its own backward."""
    thread = threading.get_ident()

    def apply(function: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return run(*args, **kwargs)
        return recorder.record_whole(function.apply, run, args, kwargs)

    with _torch.autograd_functions_intercepted(apply), _RecurrentLayers(recorder):
        yield


class _RecurrentLayers(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _RECURRENT:
            return self._recorder.record_whole(function, function, args, kwargs or {})
        return function(*args, **(kwargs or {}))
