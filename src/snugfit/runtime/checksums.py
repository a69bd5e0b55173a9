"""Sees a change to a tensor that its version counter misses, such as one through `.data` or NumPy."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)


class Checksums:
    """The sum of each tensor's memory, read as integers. Only `values` waits for the device."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._count = len(tensors)
        by_device = defaultdict(list)
        for index, tensor in enumerate(tensors):
            by_device[tensor.device].append(index)
        self._sums = [
            (indices, torch.zeros(len(indices), dtype=torch.int64, device=device))
            for device, indices in by_device.items()
        ]
        for indices, sums in self._sums:
            for at, index in enumerate(indices):
                words = _words(tensors[index])
                torch.sum(words, 0, dtype=words.dtype, out=sums[at : at + 1].view(words.dtype)[0])

    def values(self) -> list[int]:
        found = {
            index: total for indices, sums in self._sums for index, total in zip(indices, sums.tolist(), strict=True)
        }
        return [found[index] for index in range(self._count)]


def _words(tensor: Tensor) -> Tensor:
    """All the memory that it spans, in the widest words that fit. Summing into wider ones would copy it."""
    span = tensor.numel() and 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    memory = tensor.detach().as_strided([span], [1]).view(torch.uint8)
    return memory.view(
        next(w for w in _WORDS if not (len(memory) % w.itemsize or memory.storage_offset() % w.itemsize))
    )
