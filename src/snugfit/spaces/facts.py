"""What the compiler must know of a model's weights to offload them, and cannot see in its graph."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from snugfit import lazy
from snugfit._torch import local_shard
from snugfit.spaces import moving
from snugfit.spaces.home import home_of, is_offloaded, memory_of


class WeightFacts(NamedTuple):
    can_move: bool
    is_in_checkpoint: bool = False  # it is frozen, and a file has its very bytes
    is_built_whole: bool = False  # it is lazy, and cannot be built in pieces


def weight_facts(
    parameters: Mapping[str, Tensor], buffers: Iterable[Tensor], device: torch.device, is_on_mesh: bool
) -> dict[str, WeightFacts]:
    """On a mesh it is a shard that moves, which is a new tensor and is cut from the whole weight."""
    if is_on_mesh:
        return {name: WeightFacts(True, is_built_whole=lazy.is_lazy(each)) for name, each in parameters.items()}
    sharers = Counter(map(_memory, [*parameters.values(), *buffers]))
    return {name: _facts(each, device, sharers[_memory(each)] == 1) for name, each in parameters.items()}


def _facts(weight: Tensor, device: torch.device, is_alone: bool) -> WeightFacts:
    """Two weights on one storage would part, and a subclass would lose its class."""
    if is_offloaded(weight):
        return WeightFacts(is_alone, not (home_of(weight).extent.is_writable or weight.requires_grad))
    if not lazy.is_lazy(weight):
        return WeightFacts(is_alone and type(weight) is nn.Parameter and moving.can_move(weight, device))
    if not (is_alone and lazy.is_alone(weight) and weight.numel() > 1 and weight.device == device):
        return WeightFacts(False)
    return WeightFacts(
        True, bool(not weight.requires_grad and lazy.stored(weight)), not moving.builds_in_pieces(weight)
    )


def _memory(tensor: Tensor) -> object:
    return lazy.storage_of(tensor) if lazy.is_lazy(tensor) else memory_of(local_shard(tensor))
