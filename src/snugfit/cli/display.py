"""Everything that the command prints. Rank 0 speaks for all."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from snugfit.errors import BudgetError, RankLostError
from snugfit.escaping import printable, printable_lines
from snugfit.units import format_bytes

_LINES_IN_A_LOG = 10
_MOST_SECONDS_BETWEEN_LINES = 60
_SECONDS_FOR_RANK_0 = 10


def is_terminal() -> bool:
    return _is_rank_0() and _console().is_terminal


def say(text: str = "") -> None:
    if _is_rank_0():
        _console().print(printable_lines(text))


def fact(label: str, text: str) -> None:
    """One line in the columns of a plan's summary."""
    say(f"{label:<13}{printable(text)}")


def failure(error: Exception) -> None:
    if not (_is_rank_0() or isinstance(error, RankLostError)):
        # Torchrun ends all ranks once one exits. Rank 0 has the same error to print, so let it be the first.
        time.sleep(_SECONDS_FOR_RANK_0)
    lines = [f"error: {error.message if isinstance(error, BudgetError) else error}"]
    if isinstance(error, BudgetError):
        least = format_bytes(error.minimum).replace(" ", "")
        lines.append(f"Give --memory {least} or more, or lower --batch or --seq.")
    _console(stderr=True).print(printable_lines("\n".join(lines)))


@contextlib.contextmanager
def progress(steps: int, done: int = 0) -> Iterator[Callable[[int, float], None]]:
    """Gives a function to call with each step's number, from 1, and its loss."""
    if not is_terminal():
        yield _log(steps, done + 1)
        return
    columns = ("step", MofNCompleteColumn(), BarColumn(), "{task.description}", TimeRemainingColumn())
    with Progress(*columns, console=_console(), refresh_per_second=2) as bar:
        task = bar.add_task("", total=steps, completed=done)
        yield lambda number, loss: bar.update(task, completed=number, description=f"loss {loss:.4f}")


def _log(steps: int, first: int) -> Callable[[int, float], None]:
    every, last = -(-steps // _LINES_IN_A_LOG), time.monotonic()

    def note(number: int, loss: float) -> None:
        nonlocal last
        if number in (first, steps) or number % every == 0 or time.monotonic() - last > _MOST_SECONDS_BETWEEN_LINES:
            say(f"step {number:>{len(str(steps))}}/{steps}  loss {loss:.4f}")
            last = time.monotonic()

    return note


def _is_rank_0() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _console(stderr: bool = False) -> Console:
    """Names, paths and plans are printed as they are, brackets and colons included."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
