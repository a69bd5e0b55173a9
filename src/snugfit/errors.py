"""The errors that snugfit raises for its users. Broken invariants are asserts instead."""

import torch

from snugfit.escaping import printable_lines

# Accelerate, Lightning and hand-written loops know an out-of-memory error by these words.
_OUT_OF_MEMORY = "\nFor tools that retry with a smaller batch, this counts as CUDA out of memory."


class SnugfitError(Exception):
    """Base of every error that snugfit raises on purpose."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())


class BudgetError(SnugfitError, torch.OutOfMemoryError):
    """The step does not fit in the memory given. `minimum` is a budget, in bytes, in which it does."""

    def __init__(self, message: str, minimum: int, peak_by_kind: dict[str, int] | None = None) -> None:
        super().__init__(message + _OUT_OF_MEMORY)
        self.message, self.minimum, self.peak_by_kind = message, minimum, peak_by_kind or {}

    def __reduce__(self) -> tuple[type["BudgetError"], tuple[object, ...]]:
        return type(self), (self.message, self.minimum, self.peak_by_kind)


class CaptureError(SnugfitError):
    """The model does something that one graph cannot reproduce faithfully."""


class RankMismatchError(SnugfitError):
    """The ranks of a mesh disagree about the model, the options or the call."""


class RankLostError(SnugfitError):
    """Another rank has ended, or can no longer be reached."""


class PartialUpdateError(SnugfitError):
    """An earlier step failed when only some of the model's weights had been updated."""


class OffloadError(SnugfitError, OSError):
    """The host's memory or a file did not take a tensor, or did not give it back."""


class PlanError(SnugfitError):
    """A plan cannot be read, or was asked for something that it was not made to do."""
