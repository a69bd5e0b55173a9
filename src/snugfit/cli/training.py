"""The training loop, with its clock and its memory meter."""

import functools
import math
import statistics
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from snugfit import _torch
from snugfit.cli.job import JobError
from snugfit.cost import meter
from snugfit.spaces.home import is_offloaded


@dataclass(frozen=True)
class Outcome:
    losses: list[float]
    peak_memory: int  # on this rank
    step_time: float | None  # the median, if any step was timed


def inputs(tokens: Tensor) -> dict[str, Tensor]:
    return {"input_ids": tokens, "labels": tokens}


def train(
    step: Callable[..., Tensor],
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Iterator[Tensor],
    numbers: range,
    seed: int,
    note: Callable[[int, float], None],
) -> Outcome:
    """The first step warms up and the last is metered, so neither is timed. `note` is called after each."""
    losses: list[float] = []
    seconds, peak = [], 0

    def advance(tokens: Tensor) -> None:
        losses.append(step(**inputs(tokens)).item())  # on a GPU this waits for all of the step

    for number in numbers:
        torch.manual_seed(zlib.crc32(f"{seed} {number}".encode()))  # so that a resumed run draws the same numbers
        tokens, start = next(batches), time.perf_counter()
        if number < numbers[-1]:
            advance(tokens)
            seconds.append(time.perf_counter() - start)
        else:
            peak = _peak(functools.partial(advance, tokens), model, optimizer, tokens)
        if not math.isfinite(losses[-1]):
            raise JobError(f"the loss is {losses[-1]} at step {number}, so training has stopped. Try a lower --lr")
        note(number, losses[-1])
    return Outcome(losses, peak, statistics.median(seconds[1:]) if seconds[1:] else None)


def _peak(work: Callable[[], None], model: nn.Module, optimizer: torch.optim.Optimizer, tokens: Tensor) -> int:
    if tokens.is_cuda:
        torch.cuda.reset_peak_memory_stats(tokens.device)
        work()
        return torch.cuda.max_memory_allocated(tokens.device)
    state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    shards = map(_torch.local_shard, (*model.parameters(), *model.buffers(), *state, tokens))
    return sum(each.nbytes for each in shards if not is_offloaded(each)) + meter.rise(work)
