"""Where generated code adds up a large weight's gradient: in `.grad` itself, so that it needs no second copy."""

from collections.abc import Container, Mapping

import torch
from torch import Tensor

from snugfit import _torch
from snugfit._torch.distributed import accumulates_into
from snugfit.ir.attributes import Slot


class GradientBuffers:
    def __init__(self, tensors: Mapping[Slot, Tensor], reached: Container[Slot]) -> None:
        """By the time of backward, `reached` has the weights that get a gradient."""
        self._tensors, self._reached, self._added = tensors, reached, set[Slot]()

    def buffer(self, name: str) -> Tensor:
        """A new one if there is no `.grad`, or if autograd would not add to that."""
        slot = next(each for each in self._tensors if each.kind == "parameter" and each.name == name)
        weight = self._tensors[slot]
        held = None if weight.grad is None else _torch.local_shard(weight.grad)
        is_plain = held is not None and not held.is_sparse and held.is_contiguous() and held.dtype == weight.dtype
        if is_plain and slot in self._reached and accumulates_into(weight) and not _torch.hooks_see_gradient(weight):
            self._added.add(slot)
            return held.detach()  # type: ignore[union-attr]
        return torch.zeros_like(_torch.local_shard(weight), memory_format=torch.contiguous_format)

    def was_added(self, slot: Slot) -> bool:
        return slot in self._added

    def release(self) -> None:
        self._tensors = {}
