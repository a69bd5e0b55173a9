"""The context in which tensors are recorded and not created."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from snugfit._torch import OpOverload
from snugfit._torch.lazy import before_borrowing
from snugfit.lazy import builder, patches
from snugfit.lazy.devices import call_with_stand_ins
from snugfit.lazy.recorder import Recorder, RecordingMode
from snugfit.lazy.streams import Bookmarks
from snugfit.lazy.tensor import is_lazy, lend_memory

M = TypeVar("M", bound=nn.Module)


class LazyInitContext:
    """Defers the creation of tensors on this thread, until `materialize` or `snugfit.compile` builds them.

    With `rng="eager"` the values are those of eager construction from the same random state, bit for bit. With
    `rng="per_tensor"` they have the same distribution, and only the numbers that end up in a wanted row are drawn.
    """

    def __init__(self, rng: Literal["eager", "per_tensor"] = "eager") -> None:
        if rng not in ("eager", "per_tensor"):
            raise ValueError(f"rng must be 'eager' or 'per_tensor', not {rng!r}")
        self.rng = rng
        self._entered: list[ExitStack] = []

    def __enter__(self) -> "LazyInitContext":
        before_borrowing(lend_memory)
        outer = patches.active_recorder()
        recorder = Recorder(self.rng == "per_tensor", outer.bookmarks if outer else Bookmarks())

        def record(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            patches.replace_readers()
            return recorder.record(op, args, kwargs)

        with ExitStack() as stack:
            stack.enter_context(patches.recording_with(recorder))
            stack.enter_context(_PythonCalls())
            stack.enter_context(RecordingMode(record))
            self._entered.append(stack.pop_all())
        return self

    def __exit__(self, *_error: object) -> None:
        self._entered.pop().close()

    @staticmethod
    def materialize(module: M) -> M:
        """Turn every lazy tensor that the module holds into a plain one, keeping the objects. Returns the module."""
        if not isinstance(module, nn.Module):
            raise TypeError(f"materialize takes an nn.Module, not {type(module).__name__}. A tensor has .materialize()")
        builder.materialize(builder.lazy_tensors(module))
        return module


class _PythonCalls(TorchFunctionMode):
    """What must be seen before torch's argument parser, or never becomes an ATen op."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.tensor_split, Tensor.tensor_split) and len(args) > 1 and is_lazy(args[1]):
            args = (args[0], args[1].tolist(), *args[2:])  # it reads its indices straight from memory
        return call_with_stand_ins(function, args, kwargs or {})
