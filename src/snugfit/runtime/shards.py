"""Turns a model's parameters into DTensors that hold rank 0's values."""

import gc
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from snugfit import _torch
from snugfit.graph.spec import dense_strides
from snugfit.runtime.collectives import Collectives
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
    """One parameter at a time, so that memory only falls."""
    for buffer in model.buffers():
        shared = _from_rank_0(buffer, ranks)
        if shared is not buffer:
            buffer.copy_(shared)
    plain = tuple(parameter for parameter in model.parameters() if not isinstance(parameter, DTensor))
    for old in plain:
        new = nn.Parameter(_own_part(_from_rank_0(old.detach(), ranks), ranks), old.requires_grad)
        if ranks.from_rank_0(old.grad is not None):
            new.grad = _own_part(_from_rank_0(torch.zeros_like(old) if old.grad is None else old.grad, ranks), ranks)
        vars(new).update(vars(old))
        _torch.move_hooks(old, new)
        old.grad, old.data = None, old.new_empty(0)
        old.__class__ = _Forwarder
        vars(old)["successor"] = new
    _replace_references(plain, ranks)


def _from_rank_0(tensor: Tensor, ranks: Ranks) -> Tensor:
    tensor = tensor.contiguous()
    dist.broadcast(tensor.view(-1).view(torch.uint8), group=ranks.group, group_src=0)
    return tensor


def _own_part(whole: Tensor, ranks: Ranks) -> DTensor:
    local = (
        Collectives(ranks, ()).own_shard(whole)
        if is_sharded(whole.shape, ranks.size)
        else whole.clone(memory_format=torch.contiguous_format)
    )
    return DTensor.from_local(
        local,
        ranks.mesh,
        ranks.placements(whole.shape),
        shape=whole.shape,
        stride=dense_strides(whole.shape, range(whole.ndim)),
    )


def _replace_references(olds: tuple[nn.Parameter, ...], ranks: Ranks) -> None:
    """Put each successor in every list and dict that holds its parameter: the modules', the optimizers' and the user's.

    The object itself cannot become a DTensor, since Python cannot change a class to one with other `__slots__`.
    """
    successors = {id(old): vars(old)["successor"] for old in olds}
    for holder in gc.get_referrers(*olds) if olds else ():
        if isinstance(holder, list):
            holder[:] = [successors.get(id(item), item) for item in holder]
        elif isinstance(holder, dict):
            entries = tuple(holder.items())
            if any(id(key) in successors for key, _ in entries):
                holder.clear()
            for key, value in entries:
                if id(key) in successors and isinstance(value, dict):
                    _shard_optimizer_state(value, successors[id(key)], ranks)
                if id(key) in successors or id(value) in successors or key not in holder:
                    holder[successors.get(id(key), key)] = successors.get(id(value), value)


def _shard_optimizer_state(state: dict[str, Any], parameter: Tensor, ranks: Ranks) -> None:
    for name, value in state.items():
        if type(value) is Tensor and value.shape == parameter.shape and name != "step":
            state[name] = _own_part(value, ranks)


class _Forwarder(nn.Parameter):
    """What is left of a replaced parameter, for references that cannot be changed, such as those in a tuple."""

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _torch.pytree.tree_map_only(cls, lambda old: vars(old)["successor"], (args, kwargs or {}))
        return function(*args, **kwargs)
