"""What a device must have beyond the bytes of a step's tensors, and how much it has.

CUDA's caching allocator normally takes a fixed segment from the driver for each large request, and cannot give it back
while one tensor lies in it. A step that frees tensors of many sizes then can lose a fifth of the card. Expandable
segments are mapped page by page, so that only pages which are partly in use are lost.
"""

import bisect
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import torch

from snugfit._torch import cuda

_PAGE = 20 << 20  # of the pool of large tensors
_OUTSIDE_THE_ALLOCATOR = 1 << 30


class Allowance(NamedTuple):
    """The part of a budget that is left to fragmentation: a share of the tensors' bytes, and a fixed amount."""

    share: Fraction = Fraction(0)
    fixed: int = 0

    def budget_for(self, tensor_bytes: int) -> int:
        return math.ceil(tensor_bytes * (1 + self.share)) + self.fixed

    def room_in(self, budget: int) -> int:
        """The most bytes of tensors that a budget holds."""
        return max(math.floor((budget - self.fixed) / (1 + self.share)), 0)


EXPANDABLE = Allowance(Fraction(1, 16), 4 * _PAGE)
_NOT_EXPANDABLE = Allowance(Fraction(1, 3), 4 * _PAGE)


def use_expandable_segments() -> None:
    """For all later allocations of the process, unless the user has chosen. Their other options stay."""
    if torch.cuda.get_allocator_backend() == "native":
        theirs = cuda.allocator_settings()["PYTORCH_CUDA_ALLOC_CONF"]
        if "expandable_segments" not in theirs:
            cuda.set_allocator_settings(",".join(filter(None, [theirs.strip(", "), "expandable_segments:True"])))
    torch.cuda.empty_cache()  # or the step would fill the fixed segments that are free, and pin them


def allowance(device: torch.device, held: Iterable[torch.Tensor]) -> Allowance:
    """With the allocator as it is now. The gaps in the fixed segments that the `held` tensors pin are lost too."""
    if device.type != "cuda":
        return Allowance()
    if torch.cuda.get_allocator_backend() != "native":
        return _NOT_EXPANDABLE
    settings = cuda.allocator_settings()
    share, fixed = EXPANDABLE if settings["expandable_segments"] else _NOT_EXPANDABLE
    rounding = max((Fraction(1, n) for n in settings["roundup_power2_divisions"].values() if n > 1), default=0)
    # Other tensors in such a segment count as gaps, so that a budget still fits after they have been freed.
    gaps = sum(segment.size - own for segment, own in _pinned_segments(device, held) if own)
    return Allowance(share + rounding, fixed + gaps)


def usable_gpu_memory(device: torch.device, held: Iterable[torch.Tensor]) -> int:
    """What the allocator can still take from the driver, and what it has cached that a step can use."""
    free, total = torch.cuda.mem_get_info(device)
    reserved = torch.cuda.memory_reserved(device)
    allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total) - reserved
    of_others = sum(segment.unused for segment, own in _pinned_segments(device, held) if not own)
    cached = reserved - torch.cuda.memory_allocated(device) - of_others
    return min(less_headroom(free + cached), allowed + cached)


def less_headroom(free: int) -> int:
    """Kernels and NCCL's buffers are loaded later, and not through the allocator."""
    return free - min(_OUTSIDE_THE_ALLOCATOR, free // 4)


def _pinned_segments(device: torch.device, held: Iterable[torch.Tensor]) -> Iterator[tuple[cuda.Segment, int]]:
    """Those that the allocator cannot give back, in whole or in part, each with the bytes of `held` in it."""
    plain = (each for each in held if type(each) in (torch.Tensor, torch.nn.Parameter))  # a wrapper has no address
    sizes = {storage.data_ptr(): storage.nbytes() for storage in map(torch.Tensor.untyped_storage, plain)}
    addresses = sorted(sizes)
    for segment in cuda.segments(device):
        if segment.is_private or not (segment.is_expandable or segment.unused == segment.size):
            start, stop = (bisect.bisect_left(addresses, segment.address + offset) for offset in (0, segment.size))
            yield segment, sum(sizes[address] for address in addresses[start:stop])
