"""The ranks of a 1-D mesh, and how they find out whether they agree."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from snugfit.errors import RankMismatchError
from snugfit.search.sharding import is_sharded

T = TypeVar("T")


class Alone:
    """One process without a mesh, which agrees with itself."""

    size = 1

    def placements(self, shape: Sequence[int]) -> tuple[Any, ...]:
        return ()

    def largest(self, number: int) -> int:
        return number

    def gather(self, value: T) -> list[T]:
        return [value]

    def require_same(self, what: str, value: object, advice: str = "") -> None:
        pass

    def failing_together(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class Ranks:
    """Every method that speaks of other ranks is a collective: all ranks must call it, in the same order."""

    def __init__(self, mesh: DeviceMesh) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"mesh must be a torch.distributed DeviceMesh, not {type(mesh).__name__}")
        if mesh.ndim != 1:
            raise ValueError(
                f"mesh has {mesh.ndim} axes, and only one is supported: use init_device_mesh(type, (ranks,))"
            )
        self.mesh = mesh
        self.group = mesh.get_group()
        self.rank, self.size = mesh.get_local_rank(), mesh.size()
        on_gpu = mesh.device_type == "cuda"
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device(mesh.device_type)

    def placements(self, shape: Sequence[int]) -> tuple[Any, ...]:
        """Of a parameter of that shape."""
        from torch.distributed.tensor import Replicate, Shard  # which takes a second, so only on a mesh

        return (Shard(0),) if is_sharded(shape, self.size) else (Replicate(),)

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's numbers, in rank order."""
        table = torch.empty(self.size, len(numbers), dtype=torch.int64, device=self.device)
        dist.all_gather(list(table), torch.tensor(numbers, dtype=torch.int64, device=self.device), self.group)
        return table.tolist()  # type: ignore[no-any-return]

    def largest(self, number: int) -> int:
        return max(row[0] for row in self.exchange([number]))

    def from_rank_0(self, number: int) -> int:
        return self.exchange([number])[0][0]

    def gather(self, value: T) -> list[T]:
        """Every rank's Python value. This is slow, and only for planning and for errors."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def require_same(self, what: str, value: object, advice: str = "") -> None:
        values = self.gather(value)
        other = next((rank for rank, found in enumerate(values) if found != values[0]), None)
        if other is not None:
            ours, theirs = _first_difference(values[0], values[other])
            raise RankMismatchError(
                f"the ranks differ in {what}: rank 0 has {ours} and rank {other} has {theirs}. {advice}".strip()
            )

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """For work without collectives: if it raises on any rank it raises on all, so that none is left waiting."""
        try:
            yield
        except Exception as error:
            self.gather(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure:
                raise RankMismatchError(f"rank {rank} failed where this rank did not, with {failure}")


def _first_difference(ours: object, theirs: object) -> tuple[object, object]:
    if not (isinstance(ours, list) and isinstance(theirs, list)):
        return ours, theirs
    return next(
        pair for pair in zip([*ours, "nothing more"], [*theirs, "nothing more"], strict=False) if pair[0] != pair[1]
    )
