"""An executable that has been loaded, and is ready to run."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from snugfit._torch import bindings
from snugfit.capture.tape.arguments import Number
from snugfit.codegen import helpers
from snugfit.codegen.alignment import at_any_address
from snugfit.codegen.kernel import execute
from snugfit.codegen.program import HELPERS
from snugfit.cost.allocator import Allowance
from snugfit.distributed.transport import Axes
from snugfit.errors import BudgetError
from snugfit.executable import Executable
from snugfit.ir.sizes import Sizes
from snugfit.runtime.residence import Residence
from snugfit.units import format_bytes


class Binding(NamedTuple):
    sizes: Sizes
    counts: Mapping[str, list[int]]  # of each share, for the ranks along its axis


@dataclass(frozen=True)
class Program:
    executable: Executable
    generators: Mapping[str, Callable[..., Generator[Any, None, None]]]  # by a routine's name
    device: torch.device
    axes: Axes | None
    allowance: Allowance
    residence: Residence

    def bind(self, numbers: Sequence[Number], rows: Sequence[int]) -> Binding | None:
        """The symbols' values, given each rank's rows, or None if the program does not serve a tape's numbers."""
        found = self.executable.interface.formulas.bind(numbers)
        if found is None or self.axes is None:
            return None if found is None else Binding(found, {})
        shape, coordinate = self.axes.shape, self.axes.coordinate
        if max(rows) > self.executable.rows or any(
            share.leaves_a_rank_idle(found, shape) for share in self.executable.shares
        ):
            return None
        sizes, counts = dict(found), {}
        for share in self.executable.shares:
            dealt = counts[share.name] = share.counts(found, coordinate, np.reshape(rows, shape))
            own = coordinate[share.axes[-1]]
            sizes |= {share.name: dealt[own], share.start: sum(dealt[:own])}
        return Binding(sizes, counts)

    def refusal_beside(self, held: int, worst_backward: int) -> BudgetError | None:
        """The error, if a call would not fit beside earlier ones that still wait for their backward.

        Those hold `held` bytes, and the backward of one of them needs up to `worst_backward` bytes on top of that.
        """
        routine, budget = self.executable.accumulating, self.executable.plan.budget
        needed = held + routine.accumulating_peak
        if routine.stages:
            # Autograd holds one call's gradients until it has the other's too.
            needed = max(needed, held + routine.waiting + worst_backward) + routine.gradient_bytes
        ample = max(needed, 2 * self.executable.no_remat_bytes + held + routine.gradient_bytes)
        needed = self.allowance.budget_for(needed)
        if needed <= budget:
            return None
        return BudgetError(
            "this backward needs a call whose saved tensors were freed to make room for a later one: together they "
            f"need {format_bytes(needed)}, and the budget is {format_bytes(budget)}. The model's gradients "
            "are as they were. Call backward before the next forward, or make calls that need no gradients first and "
            "under torch.no_grad(), or make all the calls inside forward=, where they are planned together",
            minimum=self.allowance.budget_for(ample),
        )


def load(
    executable: Executable, device: torch.device, axes: Axes | None, allowance: Allowance, residence: Residence
) -> Program:
    given = {name: getattr(helpers, name) for name in HELPERS}
    namespace = execute(executable.plan.code, {"aten": bindings.aten, "device": device} | given)
    namespace |= {name: at_any_address(kernel) for name, kernel in executable.segments.items()}
    return Program(executable, namespace, device, axes, allowance, residence)
