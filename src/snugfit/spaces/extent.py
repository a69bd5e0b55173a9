"""What the host's memory and the disk have in common."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from snugfit.ir.offload import Space
from snugfit.lazy.history import Layout

PAGE = 4096  # bytes. Direct I/O moves whole pages, to and from memory that starts on one
PADDING = 3 * PAGE  # so this is the most that a tensor which is loaded for the CPU takes beyond its bytes
STAGING_BYTES = {"cpu": 1 << 20, "cuda": 16 << 20}  # of the buffer between a file and a device, in each direction


class Pending:
    """A transfer that has been started, with the tensor that it fills or reads."""

    def __init__(self, tensor: Tensor, finish: Callable[[], object] | None) -> None:
        self.tensor, self._finish = tensor, finish

    def wait(self) -> Tensor:
        """On a GPU it is the current stream that waits, where it can."""
        if self._finish:
            self._finish()
            self._finish = None
        return self.tensor


class Extent(Protocol):
    """Offsets are in bytes from its start, and tensors are flat and of bytes."""

    nbytes: int
    space: Space
    is_writable: bool
    failure: str | None  # of a store, which leaves the contents unknown

    def load(self, offset: int, nbytes: int, layout: Layout | None = None) -> Pending:
        """Into a new tensor on the device, which has that layout if one is given."""

    def store(self, offset: int, data: Tensor, has_pages_alone: bool = False) -> Pending:
        """Wait for it before loading those bytes. It is faster if nothing else lies in their pages."""

    def mapped(self) -> Tensor:
        """A CPU tensor on the extent's own memory."""


def whole_pages(nbytes: int) -> int:
    return -(-nbytes // PAGE) * PAGE
