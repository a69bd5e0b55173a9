"""A run whose backward has the update in it. Nothing can come between its two halves, so it needs no autograd."""

from typing import Any

import torch

from snugfit.runtime.autograd import Run
from snugfit.runtime.update import Update


class UpdatingRun(Run):
    def __init__(self, update: Update, *args: Any) -> None:
        super().__init__(*args, grads=update)  # type: ignore[misc]
        self._update = update
        update.weights, update.transfers = self._parameters(), self._transfers

    def backward(self) -> None:
        ((loss, reached),), given = self.interface.reached_by.items(), self._tensors
        self._reached.update(reached)
        stages, like = self.routine.stages, self._output_specs[loss]
        assert like
        try:
            with torch.no_grad():
                self._tangents += [None] * len(self._output_specs)
                self._tangents[loss] = self._update.scaled(torch.ones((), dtype=like.dtype, device=like.device)).to(
                    like.dtype
                )
                gradients = self.gradients(range(len(stages)))
                if not stages:
                    self._run_to_the_end()
            self._update.finish()
        finally:
            self.release()
        pairs = zip((slot for stage in stages for slot in stage), gradients, strict=True)
        if of_inputs := {slot: gradient for slot, gradient in pairs if gradient is not None}:
            torch.autograd.backward([given[slot] for slot in of_inputs], list(of_inputs.values()))
