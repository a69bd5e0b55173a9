"""Turns a model's parameters into DTensors that hold rank 0's values."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from snugfit import lazy
from snugfit.graph.spec import dense_strides
from snugfit.runtime import successors
from snugfit.runtime.collectives import shard_rows
from snugfit.runtime.ranks import Ranks
from snugfit.search.sharding import is_sharded


def check_distributable(model: nn.Module, ranks: Ranks) -> None:
    for name, parameter in model.named_parameters():
        if parameter.device != ranks.device:
            raise ValueError(f"{name} is on {parameter.device}, and this rank of the mesh is on {ranks.device}")
        expected = (ranks.mesh, ranks.placements(parameter.shape))
        if isinstance(parameter, DTensor) and (parameter.device_mesh, parameter.placements) != expected:
            raise ValueError(
                f"{name} is already sharded in another way, or over another mesh. Give snugfit the plain model"
            )


@torch.no_grad()
def distribute(model: nn.Module, ranks: Ranks) -> None:
    """One parameter at a time, so that memory only falls, or for a lazy model rises only to its shards and one more."""
    _build_all_but_parameters(model, ranks)
    for buffer in model.buffers():
        shared = _from_rank_0(buffer, ranks)
        if shared is not buffer:
            buffer.copy_(shared)
    olds = tuple(parameter for parameter in model.parameters() if not isinstance(parameter, DTensor))
    for old, local in _local_values(olds, ranks):
        new = nn.Parameter(_as_dtensor(local, old.shape, ranks), old.requires_grad)
        if ranks.from_rank_0(old.grad is not None):
            gradient = torch.zeros(old.shape, dtype=old.dtype, device=old.device) if old.grad is None else old.grad
            new.grad = _sharded(_from_rank_0(gradient, ranks), ranks)
        successors.retire(old, new)
    successors.replace_references(olds, lambda whole: _sharded(whole, ranks))


def _build_all_but_parameters(model: nn.Module, ranks: Ranks) -> None:
    parameters = set(map(id, model.parameters()))
    others = [tensor for tensor in lazy.lazy_tensors(model) if id(tensor) not in parameters]
    lazy.materialize(others, _origin_of_rank_0(others, ranks))


def _local_values(parameters: Sequence[Tensor], ranks: Ranks) -> Iterator[tuple[Tensor, Tensor]]:
    """Each parameter with this rank's part of rank 0's values, in an order that all ranks share."""
    lazies = [parameter for parameter in parameters if lazy.is_lazy(parameter)]
    ranks.require_same("which of their weights are lazy", list(map(lazy.is_lazy, parameters)))
    origin = _origin_of_rank_0(lazies, ranks)
    for parameter in [parameter for parameter in parameters if not (origin and lazy.is_lazy(parameter))]:
        whole = next(lazy.build([parameter]))[1] if lazy.is_lazy(parameter) else parameter.detach()
        local = _own_part(_from_rank_0(whole, ranks), ranks)
        del whole
        yield parameter, local
    if origin:  # no weight need be sent, as each rank can replay rank 0's random numbers
        built = lazy.build(lazies, lambda parameter: _own_rows(parameter.shape, ranks), origin)
        yield from ((parameter, local.contiguous()) for parameter, local in built)


def _origin_of_rank_0(tensors: Sequence[Tensor], ranks: Ranks) -> lazy.Origin | None:
    """None if the ranks' constructors differed in more than torch's random state, as by NumPy's."""
    origins = ranks.gather(lazy.random_origin(tensors))
    return origins[0] if all(origin.recipe == origins[0].recipe for origin in origins) else None


def _from_rank_0(tensor: Tensor, ranks: Ranks) -> Tensor:
    tensor = tensor.contiguous()
    dist.broadcast(tensor.view(-1).view(torch.uint8), group=ranks.group, group_src=0)
    return tensor


def _own_rows(shape: Sequence[int], ranks: Ranks) -> slice | None:
    if not is_sharded(shape, ranks.size):
        return None
    counts = shard_rows(shape[0], ranks.size)
    return slice(sum(counts[: ranks.rank]), sum(counts[: ranks.rank + 1]))


def _own_part(whole: Tensor, ranks: Ranks) -> Tensor:
    return whole[_own_rows(whole.shape, ranks) or ...].clone(memory_format=torch.contiguous_format)


def _sharded(whole: Tensor, ranks: Ranks) -> DTensor:
    return _as_dtensor(_own_part(whole, ranks), whole.shape, ranks)


def _as_dtensor(local: Tensor, shape: torch.Size, ranks: Ranks) -> DTensor:
    stride = dense_strides(shape, range(len(shape)))
    return DTensor.from_local(local, ranks.mesh, ranks.placements(shape), shape=shape, stride=stride)
