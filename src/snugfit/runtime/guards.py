"""What a program assumes, and whether that still holds."""

from collections.abc import Hashable
from typing import Any

from snugfit.capture.call import CallForm, Shapes
from snugfit.capture.state import ModelState
from snugfit.graph.sizes import Sizes
from snugfit.runtime.program import Program


def weight_kinds(state: ModelState, on_mesh: bool) -> list[Hashable]:
    """On a mesh every parameter ends up contiguous, whatever it was when it was compiled."""
    parameters = [
        (p.requires_grad, p.dtype, p.device, p.shape, on_mesh or p.stride()) for p in state.parameters.values()
    ]
    return [*parameters, *((b.dtype, b.device, b.shape, b.stride()) for b in state.buffers.values())]


class Guarded:
    """A program, with the form of call, the kinds of weights and the Python state that it was made for."""

    def __init__(self, program: Program, form: CallForm, weights: list[Hashable], state: ModelState) -> None:
        self.program, self._form, self._weights = program, form, weights
        self._conditions = state.conditions(program.capture.reads)
        self._description: Any = None  # the last one checked
        self._state_holds = False
        self._sizes: dict[Shapes, Sizes | None] = {}

    def suits(self, form: CallForm, weights: list[Hashable], state: ModelState) -> bool:
        if state.description is not self._description:
            self._description = state.description
            self._state_holds = all(state.description.get(place) == then for place, then in self._conditions.items())
        return self._state_holds and form == self._form and weights == self._weights

    def sizes_for(self, shapes: Shapes, rows: int) -> Sizes | None:
        """The symbols' values, or None if the program does not serve inputs of these sizes."""
        if shapes not in self._sizes:
            self._sizes[shapes] = self.program.capture.bind(shapes)
        return self._sizes[shapes] if rows <= self.program.rows else None
