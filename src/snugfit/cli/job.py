"""What the user asked for, with the checks that need no model."""

import contextlib
import importlib.util
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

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
    checkpoints: Path | None
    every: int
    lr: float
    backend: str | None
    seed: int
    offload: Path | None

    def __post_init__(self) -> None:
        # A row of one token has nothing to predict.
        check_at_least(batch=(self.batch, 1), seq=(self.seq, 2), steps=(self.steps, 1), every=(self.every, 1))
        if not 0 < self.lr < math.inf:
            raise JobError(f"--lr must be a finite number above 0, not {self.lr:g}")
        if not 0 <= self.seed < 2**64:
            raise JobError(f"--seed must be from 0 to 2**64 - 1, not {self.seed}")
        check_memory(self.memory)

    def is_checkpointed(self, step: int) -> bool:
        return step % self.every == 0 or step == self.steps


@dataclass(frozen=True)
class PlanningJob:
    model: str
    cluster: str
    batch: int | Literal["max"] | None  # rows on each rank
    seq: int | None
    memory: str | None
    dtype: str | None
    step: str  # "update", "clipped" or "backward"
    offload: Path | None
    host_memory: str | None
    out: Path | None
    report: Path | None
    as_json: bool

    def __post_init__(self) -> None:
        check_at_least(batch=(self.batch, 1), seq=(self.seq, 2))
        check_memory(self.memory)
        check_memory(self.host_memory, "host-")


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[str | Path] = ()) -> None:
    """Refuse now a file that could not be written, or that would replace another of the command's files."""
    taken = set(map(os.path.realpath, inputs))
    for path in filter(None, outputs):
        with writing(path):
            if path.is_dir() or not path.absolute().parent.is_dir():
                raise JobError(f"cannot write {path}: " + ("it is a folder" if path.is_dir() else "no such folder"))
            if os.path.realpath(path) in taken and (path.is_file() or not path.exists()):
                raise JobError(f"cannot write {path}: the command also reads or writes that file for another purpose")
        taken.add(os.path.realpath(path))


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JobError(f"cannot write {path}: {error.strerror}") from error


@contextlib.contextmanager
def explained(what: str, kind: type[Exception] = OSError) -> Iterator[None]:
    """Turns that kind of error into a message that begins with `what`."""
    try:
        yield
    except kind as error:
        raise JobError(f"{what}: {error}") from error


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise JobError("this needs transformers. In snugfit's checkout, run: pip install '.[hf]'")


def check_at_least(**options: tuple[object, int]) -> None:
    for name, (value, least) in options.items():
        if isinstance(value, int) and value < least:
            raise JobError(f"--{name} must be at least {least}, not {value}")


def check_memory(memory: str | None, prefix: str = "") -> None:
    if memory is not None:
        try:
            parse_bytes(memory)
        except ValueError as error:
            raise JobError(f"--{prefix}{error}") from error
