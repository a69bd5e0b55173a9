"""The collectives that generated code calls.

Gloo's own `all_gather` allocates its output twice and its `reduce_scatter` sends twice what it must, so these exchange
pieces point to point, straight into their place. That also serves pieces of unequal size. NCCL keeps its own ways.
"""

import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from snugfit.graph.spec import empty_in_order
from snugfit.runtime import pieces
from snugfit.runtime.ranks import Ranks


def shard_rows(rows: int, ranks: int) -> list[int]:
    """Each rank's share of a weight's rows, as DTensor's `Shard(0)` deals them."""
    most = -(-rows // ranks)
    return [min(most, max(rows - rank * most, 0)) for rank in range(ranks)]


class Collectives:
    """For one call, in which the ranks hold `rows` rows of the batch each."""

    def __init__(self, ranks: Ranks, rows: Sequence[int]) -> None:
        self._ranks, self._rows = ranks, rows
        self._native = ranks.device.type == "cuda"

    def gather_weight(self, shard: Tensor, rows: int) -> Tensor:
        ranks = self._ranks
        whole = shard.new_empty(rows, *shard.shape[1:])
        if self._native and rows % ranks.size == 0:
            dist.all_gather_into_tensor(whole, shard, ranks.group)
        else:
            self._swap([shard] * ranks.size, whole.split(shard_rows(rows, ranks.size)))
        return whole

    def reduce_scatter(self, partial: Tensor) -> Tensor:
        """This rank's rows of the sum over ranks."""
        ranks, partial = self._ranks, partial.contiguous()
        parts = partial.split(shard_rows(len(partial), ranks.size))
        own = parts[ranks.rank]
        if self._native and len(partial) % ranks.size == 0:
            total = torch.empty_like(own)
            dist.reduce_scatter_tensor(total, partial, group=ranks.group)
            return total
        received = [own if rank == ranks.rank else torch.empty_like(own) for rank in range(ranks.size)]
        self._swap(parts, received)
        total, *others = [part for part in received if part is not own] or [torch.zeros_like(own)]
        for part in (own, *others):
            total += part
        return total

    def own_shard(self, whole: Tensor) -> Tensor:
        part = whole.split(shard_rows(len(whole), self._ranks.size))[self._ranks.rank]
        return part.clone(memory_format=torch.contiguous_format)

    def all_reduce(self, partial: Tensor, order: list[int]) -> Tensor:
        total = empty_in_order(partial, partial.shape, order).copy_(partial)
        dist.all_reduce(total.permute(order), group=self._ranks.group)
        return total

    def gather_rows(self, piece: Tensor, dim: int, outer: int, order: list[int]) -> Tensor:
        """The whole batch's tensor, from each rank's piece of it."""
        ranks, rows = self._ranks, self._rows

        def shape(count: int) -> list[int]:
            return [size // rows[ranks.rank] * count if at == dim else size for at, size in enumerate(piece.shape)]

        piece = piece.contiguous()
        received = [piece if rank == ranks.rank else piece.new_empty(shape(count)) for rank, count in enumerate(rows)]
        self._swap([piece] * ranks.size, received)
        whole = empty_in_order(piece, shape(sum(rows)), order)
        for part, start, count in zip(received, itertools.accumulate(rows, initial=0), rows, strict=False):
            pieces.put(whole, part, dim, outer, sum(rows), start, count)
        return whole

    def _swap(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        """Send `outgoing[r]` to each rank `r`, and receive `incoming[r]` from it."""
        ranks = self._ranks
        transfers = [
            dist.P2POp(operation, tensors[peer], group=ranks.group, group_peer=peer)
            for peer in range(ranks.size)
            for operation, tensors in ((dist.irecv, incoming), (dist.isend, outgoing))
            if peer != ranks.rank and tensors[peer].numel()
        ]
        requests = dist.batch_isend_irecv(transfers) if transfers else []
        if incoming[ranks.rank] is not outgoing[ranks.rank]:
            incoming[ranks.rank].copy_(outgoing[ranks.rank])
        for request in requests:
            request.wait()
