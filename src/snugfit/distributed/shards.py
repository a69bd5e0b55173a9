"""Turns a model's parameters into DTensors that hold rank 0's values, laid out as a plan wants them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from snugfit import _torch, lazy
from snugfit.distributed import matrix_optimizers, param_swap, replicas
from snugfit.distributed.ranks import Ranks
from snugfit.distributed.shard_spec import ShardSpec
from snugfit.distributed.sharded_tensor import note_weight, shard, wrap
from snugfit.escaping import printable
from snugfit.ir.placements import WeightDims, dims_of
from snugfit.spaces.home import loaded


class Held(NamedTuple):
    """The sharding of the parameters that are DTensors already."""

    mesh: DeviceMesh
    dims: dict[str, WeightDims]


def held(model: nn.Module, ranks: Ranks) -> Held | None:
    found = {}
    for name, parameter in model.named_parameters():
        if parameter.device != ranks.device:
            raise ValueError(
                f"{printable(name)} is on {parameter.device}, and this rank of the mesh is on {ranks.device}"
            )
        if isinstance(parameter, DTensor):
            found[name] = parameter
            mesh = next(iter(found.values())).device_mesh
            is_plain = all(type(placement) in (Shard, Replicate) for placement in parameter.placements)
            if not is_plain or parameter.device_mesh != mesh or mesh.mesh.flatten().tolist() != ranks.members:
                raise ValueError(
                    f"{printable(name)} is already sharded in another way, or over another mesh. "
                    "Give snugfit the plain model"
                )
    return Held(mesh, {name: dims_of(each.placements) for name, each in found.items()}) if found else None


@torch.no_grad()
def distribute(
    model: nn.Module,
    ranks: Ranks,
    mesh: DeviceMesh,
    weights: Mapping[str, WeightDims],
    offload: Callable[[str, Tensor], None],
) -> None:
    """One parameter at a time, so that memory only falls. A lazy model needs room for its shards and one weight.

    `offload` is given each new shard, with the name of its weight.
    """
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    specs = {id(parameter): ShardSpec(mesh, weights[name]) for name, parameter in model.named_parameters()}
    matrix_optimizers.enable()
    _build_all_but_parameters(model, ranks)
    for buffer in model.buffers():
        replicas.take_rank_0s(buffer, ranks)
    plain = [parameter for parameter in model.parameters() if not isinstance(parameter, DTensor)]
    moved = [each for each in model.parameters() if isinstance(each, DTensor) and ShardSpec.of(each) != specs[id(each)]]
    holders = param_swap.Holders(model)
    for parameter in plain + moved:
        for state in holders.optimizer_states(parameter):
            _shard_state(state, parameter.shape, specs[id(parameter)])
    for parameter in moved:
        for tensor in (parameter,) if parameter.grad is None else (parameter, parameter.grad):
            _torch.take_over_shard(tensor, shard(tensor, specs[id(parameter)]))
        offload(names[id(parameter)], _torch.local_shard(parameter))
        note_weight(parameter)
    if len(plain) == len(specs):
        model.register_load_state_dict_pre_hook(_load_own_parts)
    try:
        for old, local in _local_values(plain, specs, ranks):
            new = nn.Parameter(wrap(local, specs[id(old)], old.shape), old.requires_grad)
            del local
            offload(names[id(old)], _torch.local_shard(new))
            note_weight(new)
            if ranks.from_rank_0(old.grad is not None):
                gradient = torch.zeros(old.shape, dtype=old.dtype, device=old.device) if old.grad is None else old.grad
                new.grad = shard(ranks.broadcast(gradient), specs[id(old)])
            param_swap.retire(old, new)
    finally:  # so that after an interruption the model can still be compiled
        holders.update()


def _shard_state(state: dict[str, Any], shape: torch.Size, spec: ShardSpec) -> None:
    """An optimizer's tensors of a weight's shape are sharded like it, and its other DTensors are replicated."""
    for name, value in state.items():
        if isinstance(value, DTensor) or (isinstance(value, Tensor) and value.shape == shape and name != "step"):
            state[name] = shard(value, spec if value.shape == shape else ShardSpec(spec.mesh, (None,) * spec.mesh.ndim))


@torch.no_grad()
def _load_own_parts(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Lets `load_state_dict` take plain weights, which every rank must be given."""
    for name, parameter in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        given = state.get(name)
        is_plain = isinstance(given, Tensor) and not isinstance(given, DTensor) and given.shape == parameter.shape
        if is_plain and isinstance(parameter, DTensor):
            _torch.local_shard(parameter).copy_(ShardSpec.of(parameter).own_view(state[name]))
            state[name] = parameter


def _build_all_but_parameters(model: nn.Module, ranks: Ranks) -> None:
    parameters = set(map(id, model.parameters()))
    others = [tensor for tensor in lazy.lazy_tensors(model) if id(tensor) not in parameters]
    lazy.materialize(others, _origin_of_rank_0(others, ranks))


def _local_values(
    parameters: Sequence[Tensor], specs: Mapping[int, ShardSpec], ranks: Ranks
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each parameter with this rank's part of rank 0's values, in an order that all ranks share."""
    lazies = [parameter for parameter in parameters if lazy.is_lazy(parameter)]
    ranks.require_same("which of their weights are lazy", list(map(lazy.is_lazy, parameters)))
    origin = _origin_of_rank_0(lazies, ranks)
    for parameter in [parameter for parameter in parameters if not (origin and lazy.is_lazy(parameter))]:
        whole = next(lazy.build([parameter]))[1] if lazy.is_lazy(parameter) else loaded(parameter.detach())
        local = specs[id(parameter)].own_view(ranks.broadcast(whole)).clone(memory_format=torch.contiguous_format)
        del whole
        yield parameter, local
        del local
    if origin:  # no weight need be sent, as each rank can replay rank 0's random numbers
        entries = {id(parameter): specs[id(parameter)].own_entries(parameter.shape) for parameter in lazies}
        rows = {key: found[0] for key, found in entries.items() if 0 in specs[key].dims}
        for parameter, built in lazy.build(lazies, lambda parameter: rows.get(id(parameter)), origin):
            local = built
            if set(specs[id(parameter)].dims) - {0, None}:
                local = built[:, *entries[id(parameter)][1:]].clone(memory_format=torch.contiguous_format)
            del built
            yield parameter, local.contiguous()
            del local


def _origin_of_rank_0(tensors: Sequence[Tensor], ranks: Ranks) -> lazy.Origin | None:
    """None if the ranks' constructors differed in more than torch's random state, as by NumPy's."""
    origins = ranks.gather(lazy.random_origin(tensors))
    return origins[0] if all(origin.recipe == origins[0].recipe for origin in origins) else None
