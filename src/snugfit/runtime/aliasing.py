"""A plan takes its tensors to be apart, so it cannot follow a change of one that shows in another."""

from collections import defaultdict

from torch import Tensor

from snugfit import _torch, lazy
from snugfit.capture.tape.log import Log
from snugfit.errors import PlanError


def refuse_overlapping_writes(log: Log) -> None:
    written = [~ref for ref in log.written if ref < 0]
    if not written:
        return
    tensors = list(map(_torch.local_shard, log.tensors))
    storages, sharing = list(map(_torch.storage_id, tensors)), defaultdict(list)
    for place, storage in enumerate(storages):
        sharing[storage].append(place)
    for place in written:
        for other in sharing[storages[place]]:
            if other != place and _overlap(tensors[place], tensors[other]):
                raise PlanError(
                    f"forward changes {_name(log, place)} in place, and also uses {_name(log, other)}, which shares "
                    "its memory. A plan cannot follow that: use a clone, or take the view inside forward"
                )


def shares_a_trained_weight(log: Log) -> bool:
    """Whether the update of a weight would change another tensor, which backward may have yet to read."""
    tensors = [_torch.local_shard(each) for each in log.tensors]
    sharing = defaultdict(list)
    for place, tensor in enumerate(tensors):
        if not lazy.is_lazy(tensor):
            sharing[_torch.storage_id(tensor)].append(place)
    return any(
        other != place and _overlap(tensors[place], tensors[other])
        for places in sharing.values()
        if len(places) > 1
        for place in places
        if log.sources[place].slot.kind == "parameter" and log.sources[place].metadata.requires_grad
        for other in places
    )


def _overlap(first: Tensor, second: Tensor) -> bool:
    (start, end), (other_start, other_end) = _span(first), _span(second)
    return max(start, other_start) < min(end, other_end)


def _span(tensor: Tensor) -> tuple[int, int]:
    """The bytes from its first element to its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    length = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + length


def _name(log: Log, place: int) -> str:
    slot = log.sources[place].slot
    return "a tensor" if slot.kind == "constant" else slot.name
