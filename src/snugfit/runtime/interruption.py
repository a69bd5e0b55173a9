"""Keeps a model from being used unawares with only some of its weights updated.

Ctrl-C waits for the end of the update. If that ends in an error, or Ctrl-C is pressed again, the model is marked, and
further steps and `state_dict` calls refuse.
"""

import signal
import threading
import weakref
from collections.abc import Sequence
from types import FrameType, TracebackType
from typing import Any, NoReturn

from torch import nn

from snugfit._torch import version
from snugfit.errors import PartialUpdateError
from snugfit.optim.partial import Optimizer

_marks = weakref.WeakKeyDictionary[nn.Module, "_Mark"]()


class Uninterrupted:
    """A context around a step, inside which weights change only between `begin` and `complete`."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._model, self._optimizers = model, optimizers
        self._is_partial = self._was_pressed = False
        self._usual: Any = None  # the handler of Ctrl-C, while it is replaced

    def __enter__(self) -> "Uninterrupted":
        refuse_if_partly_updated(self._model)
        return self

    def begin(self) -> None:
        if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT)):
            self._usual = signal.signal(signal.SIGINT, self._postpone)
        self._is_partial = True

    def complete(self) -> None:
        self._is_partial = False

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        try:
            if error and self._is_partial:
                _marks[self._model] = mark = _Mark(self._model, self._optimizers, error)
                error.add_note(f"snugfit: {mark.message}")
        finally:
            if self._usual:
                signal.signal(signal.SIGINT, self._usual)
        if self._was_pressed and error is None:
            self._usual(signal.SIGINT, None)

    def _postpone(self, number: int, frame: FrameType | None) -> None:
        was_pressed, self._was_pressed = self._was_pressed, not self._was_pressed
        if was_pressed:
            self._usual(number, frame)


def refuse_if_partly_updated(model: nn.Module) -> None:
    if mark := _marks.get(model):
        raise PartialUpdateError(mark.message)


def unmark(model: nn.Module) -> None:
    if mark := _marks.pop(model, None):
        for handle in mark.handles:
            handle.remove()


class _Mark:
    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], error: BaseException) -> None:
        self.message = (
            f"a step was ended by {type(error).__name__} when only some weights had been updated. Load the model's "
            "state dict and the optimizer's from a checkpoint, or call the step's accept_partial_update()"
        )
        refusal = _Refusal(self.message)
        savers = [*model.modules(), *(each for each in optimizers if hasattr(each, "register_state_dict_pre_hook"))]
        self.handles = [each.register_state_dict_pre_hook(refusal) for each in savers]
        self.handles.append(model.register_load_state_dict_post_hook(_unmark_if_loaded))
        self.stamps = _stamps(model)


def _unmark_if_loaded(model: nn.Module, _incompatible_keys: object) -> None:
    """This hook also runs in a load that is about to fail."""
    if (mark := _marks.get(model)) and mark.stamps.isdisjoint(_stamps(model)):
        unmark(model)


def _stamps(model: nn.Module) -> set[tuple[int, int]]:
    return {(id(weight), version(weight)) for weight in model.parameters() if weight.requires_grad}


class _Refusal:
    """A hook that can be pickled with its model."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __call__(self, *_args: object) -> NoReturn:
        raise PartialUpdateError(self._message)
