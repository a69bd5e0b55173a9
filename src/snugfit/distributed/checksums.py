"""Sees a change to a tensor that its version counter misses, such as one through `.data` or NumPy."""

import ctypes
import functools
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from snugfit.spaces.home import home_of, is_offloaded

_COLUMNS = 1021  # a prime, so that rows of a weight that swap places land in other columns
_ROW_BYTES = 4 * _COLUMNS


class Checksums:
    """One for each tensor's memory, which is read once. Only `values` waits for the device."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._found = list(map(_started, tensors))
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        self._arrivals = [torch.cuda.current_stream(device).record_event() for device in devices]

    def values(self) -> list[int]:
        for arrival in self._arrivals:
            arrival.synchronize()
        return [each if isinstance(each, int) else _crc(each) for each in self._found]


def _started(tensor: Tensor) -> int | list[Tensor]:
    if is_offloaded(tensor):  # its home counts all writes
        return home_of(tensor).writes
    return _crc(_condensed(tensor)) if tensor.is_cpu else [p.to("cpu", non_blocking=True) for p in _condensed(tensor)]


def _condensed(tensor: Tensor) -> list[Tensor]:
    """All the memory that it spans, as a table of words that is summed by column, and the bytes around that table."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    length = tensor.numel() and (1 + sum((size - 1) * step for size, step in steps)) * tensor.itemsize
    start = int(tensor.storage_offset()) * tensor.itemsize
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    memory.set_(tensor.untyped_storage(), start, [length], [1])
    if length < 4 * _ROW_BYTES:
        return [memory]
    head = -start % 4
    tail = length - (length - head) % _ROW_BYTES
    sums = memory.new_zeros(_COLUMNS, dtype=torch.int32)
    torch.sum(memory[head:tail].view(torch.int32).view(-1, _COLUMNS), 0, dtype=torch.int32, out=sums)
    return [piece for piece in (memory[:head], sums, memory[tail:]) if len(piece)]


def _crc(pieces: Sequence[Tensor]) -> int:
    return functools.reduce(lambda so_far, piece: zlib.crc32(_bytes(piece), so_far), pieces, 0)


def _bytes(piece: Tensor) -> bytes:
    """`numpy()` would forbid resizing the tensor from then on."""
    return ctypes.string_at(piece.data_ptr(), piece.nbytes)
