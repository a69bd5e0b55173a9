"""The global batch as real tensors: for Python that reads its values, and for a call in which some rank has no rows.

For the latter, every rank takes the whole batch, and then its own rows of the outputs.
"""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snugfit.capture.tape.take import Take
from snugfit.capture.tape.tape import Source, Tape
from snugfit.errors import RankMismatchError
from snugfit.graph.sizes import evaluate
from snugfit.runtime.guards import Guarded
from snugfit.runtime.pieces import window
from snugfit.runtime.ranks import Occasion, Ranks

Cut = tuple[int, int] | None  # the dim of an output that carries the batch, and the entries that are major to it there


@dataclass(frozen=True)
class OnMesh:
    """All ranks' Python must see the same values, and so must ask for them together."""

    ranks: Ranks
    rows: Sequence[int]
    is_alone = False
    has_backward = True

    def whole(self, tensor: Tensor, source: Source) -> Tensor:
        dim, ranks, pieces = source.batch_dim, self.ranks, []
        if dim is None:
            return tensor
        self._meet(source.slot)
        for rank, count in enumerate(self.rows):
            if count and rank == ranks.rank:
                ranks.broadcast(tensor.detach().to(ranks.device), rank)
            elif count:
                shape = *tensor.shape[:dim], count, *tensor.shape[dim + 1 :]
                pieces.append(ranks.broadcast(tensor.new_empty(shape, device=ranks.device), rank).to(tensor.device))
            pieces += [tensor] * (rank == ranks.rank)
        return torch.cat(pieces, dim)

    def agreed(self, drawn: Tensor) -> Tensor:
        self._meet((tuple(drawn.shape), drawn.dtype))
        return self.ranks.broadcast(drawn.to(self.ranks.device))

    def _meet(self, purpose: object) -> None:
        heard = self.ranks.exchange([zlib.crc32(repr(purpose).encode())], Occasion.READING_A_VALUE)
        if len(set(map(tuple, heard))) > 1:
            raise RankMismatchError(
                f"the ranks' Python reads different tensors: rank {self.ranks.rank} reads {purpose}"
            )


def share_the_batch(take: Take, world: OnMesh) -> None:
    log = take.log
    for at, source in enumerate(log.sources):
        if source.batch_dim is not None:
            log.tensors[at], log.sources[at] = world.whole(log.tensors[at], source), source._replace(batch_dim=None)


def cuts(take: Take, tape: Tape, programs: Iterable[Guarded], rows: int) -> list[Cut]:
    """As a program for the same calls has them. Without one, the batch is in the first dim of its size."""
    for guarded in programs:
        if _calls(guarded.tape) == _calls(tape) and guarded.program.output_splits:
            sizes = guarded.program.capture.formulas.values(tape.numbers)
            return [split and (split.dim, evaluate(split.outer, sizes)) for split in guarded.program.output_splits]
    return [(each.shape.index(rows), 1) if rows in each.shape else None for each in take.outputs]


def own_rows(outputs: Sequence[Tensor], where: Sequence[Cut], rows: Sequence[int], rank: int) -> list[Tensor]:
    def own(output: Tensor, dim: int, outer: int) -> Tensor:
        return window(output, dim, outer, sum(rows), sum(rows[:rank]), rows[rank]).flatten(dim, dim + 2)

    return [own(output, *cut) if cut else output for output, cut in zip(outputs, where, strict=False)]


def _calls(tape: Tape) -> list[Any]:
    batch_dims = [source.batch_dim for source in tape.sources]
    return [batch_dims, len(tape.outputs), *(step.signature.call.outline for step in tape.steps)]
