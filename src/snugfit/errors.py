"""The errors that snugfit raises for its users. Broken invariants are asserts instead."""


class SnugfitError(Exception):
    """Base of every error that snugfit raises on purpose."""


class BudgetError(SnugfitError):
    """The step does not fit in the memory given. `minimum` is a budget, in bytes, in which it does."""

    def __init__(self, message: str, minimum: int) -> None:
        super().__init__(message)
        self.minimum = minimum

    def __reduce__(self) -> tuple[type["BudgetError"], tuple[str, int]]:
        return type(self), (str(self), self.minimum)


class CaptureError(SnugfitError):
    """The model does something that one graph cannot reproduce faithfully."""


class RankMismatchError(SnugfitError):
    """The ranks of a mesh disagree about the model, the options or the call."""


class PlanError(SnugfitError):
    """A plan was asked for something that it was not made to do."""
