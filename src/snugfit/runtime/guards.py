"""What a program assumes, and whether that still holds."""

from collections.abc import Hashable
from typing import Any, TypeAlias

from snugfit import _torch
from snugfit._torch.flags import function_modes, kernel_flags
from snugfit.capture.call import CallForm, Shapes
from snugfit.capture.state import ModelState
from snugfit.runtime.program import Binding, Program

Form: TypeAlias = tuple[CallForm, tuple[int | None, ...] | None]  # with the batch dims, on a mesh

_BINDINGS_KEPT = 1024


def weight_kinds(state: ModelState) -> list[Hashable]:
    parameters = [
        (type(p), p.requires_grad, p.dtype, p.device, p.shape, p.stride(), _torch.shard_layout(p))
        for p in state.parameters.values()
    ]
    return [*parameters, *((type(b), b.dtype, b.device, b.shape, b.stride()) for b in state.buffers.values())]


class Guarded:
    """A program, with the form of call, the kinds of weights, torch's flags and the Python state that it is for."""

    def __init__(self, program: Program, form: Form, weights: list[Hashable], state: ModelState) -> None:
        self.program, self._form, self._weights = program, form, weights
        self._flags = kernel_flags(), function_modes()  # read after capture, since CUDA's first attention sets one
        self._conditions = state.conditions(program.capture.reads)
        self._description: Any = None  # the last one checked
        self._state_holds = False
        self._bindings: dict[tuple[Shapes, tuple[int, ...]], Binding | None] = {}

    def suits(self, form: Form, weights: list[Hashable], state: ModelState) -> bool:
        if state.description is not self._description:
            self._description = state.description
            self._state_holds = all(state.description.get(place) == then for place, then in self._conditions.items())
        is_alike = self._state_holds and form == self._form and weights == self._weights
        return is_alike and (kernel_flags(), function_modes()) == self._flags

    def bind(self, shapes: Shapes, rows: tuple[int, ...]) -> Binding | None:
        if (shapes, rows) not in self._bindings:
            if len(self._bindings) == _BINDINGS_KEPT:
                self._bindings.clear()
            self._bindings[shapes, rows] = self.program.bind(shapes, rows)
        return self._bindings[shapes, rows]
