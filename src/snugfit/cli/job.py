"""What the user asked for, with the checks that need neither torch nor a model."""

import math
from dataclasses import dataclass
from pathlib import Path

from snugfit.errors import SnugfitError
from snugfit.units import parse_bytes


class JobError(SnugfitError):
    """The job cannot be done as given. The message is all that the user sees."""


@dataclass(frozen=True)
class Job:
    model: str | None
    memory: str | None
    batch: int  # rows on each rank
    seq: int
    steps: int
    text: Path | None
    save: Path | None
    lr: float
    backend: str | None
    seed: int

    def __post_init__(self) -> None:
        # A row of one token has nothing to predict.
        for option, value, least in (("--batch", self.batch, 1), ("--seq", self.seq, 2), ("--steps", self.steps, 1)):
            if value < least:
                raise JobError(f"{option} must be at least {least}, not {value}")
        if not 0 < self.lr < math.inf:
            raise JobError(f"--lr must be a finite number above 0, not {self.lr:g}")
        if not 0 <= self.seed < 2**64:
            raise JobError(f"--seed must be from 0 to 2**64 - 1, not {self.seed}")
        if self.memory is not None:
            try:
                parse_bytes(self.memory)
            except ValueError as error:
                raise JobError(f"--{error}") from error
