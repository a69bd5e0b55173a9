"""Extents in files: in a scratch file of snugfit's own, or in a checkpoint, which is only read."""

import os
import tempfile
import weakref
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from snugfit.errors import OffloadError
from snugfit.ir.offload import Space
from snugfit.lazy.history import Layout
from snugfit.lazy.sources import Stored
from snugfit.spaces.direct_io import File
from snugfit.spaces.extent import Pending, whole_pages
from snugfit.units import format_bytes

_checkpoints = weakref.WeakValueDictionary[object, File]()


class FileExtent:
    space, is_writable = Space.DISK, True

    def __init__(self, file: File, start: int, nbytes: int) -> None:
        self.file, self.nbytes, self._start = file, nbytes, start
        self.failure: str | None = None
        self._mapped = weakref.WeakSet[torch.UntypedStorage]()

    def load(self, offset: int, nbytes: int, layout: Layout | None = None) -> Pending:
        self._check_intact()
        return self.file.load(self._start + offset, nbytes, layout)

    def store(self, offset: int, data: Tensor, has_pages_alone: bool = False) -> Pending:
        has_pages_alone = has_pages_alone or data.numel() == self.nbytes
        return self.file.store(
            self._start + offset, data, has_pages_alone, lambda error: setattr(self, "failure", str(error))
        )

    def mapped(self) -> Tensor:
        """On the same storage each time, by which torch knows that tensors are tied."""
        self._check_intact()
        if (storage := next(iter(self._mapped), None)) is None:
            self._mapped.add(storage := self.file.mapped(self._start, self.nbytes).untyped_storage())
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)

    def _check_intact(self) -> None:
        if self.failure:
            raise OffloadError(f"this tensor's values were lost ({self.failure}). Load them from a checkpoint")


class CheckpointExtent(FileExtent):
    """A tensor's place in a safetensors file."""

    is_writable = False

    def __init__(self, stored: Stored, device: torch.device) -> None:
        key, name = (stored.path, stored.stamp, device), f"the checkpoint {stored.path}"
        try:
            file = _checkpoints.get(key) or File(open(stored.path, "rb", 0), name, device, stored.stamp)  # noqa: SIM115
        except OSError as error:
            raise OffloadError(f"cannot read {name}: {error.strerror}") from error
        super().__init__(_checkpoints.setdefault(key, file), stored.start, stored.stop - stored.start)


class Scratch:
    """A file without a name. So nobody else can open it, and it goes when the process does, however that ends."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        name = f"the scratch file in {folder}"
        try:
            self.file = File(tempfile.TemporaryFile(buffering=0, prefix=".snugfit-", dir=folder), name, device)  # noqa: SIM115
        except OSError as error:
            raise OffloadError(f"cannot make {name}: {error.strerror}") from error
        self._end = self._reserved = 0
        self._free = defaultdict[int, list[int]](list)  # the starts, by length

    def reserve(self, nbytes: int) -> None:
        """Take that much of the disk in all, so that no later write finds it full."""
        if nbytes > self._reserved:
            with self.file.failing_to(f"reserve {format_bytes(nbytes)} for"):
                try:
                    os.posix_fallocate(self.file.descriptor, self._reserved, nbytes - self._reserved)
                except OSError:
                    os.ftruncate(self.file.descriptor, self._reserved)  # it keeps what it has got
                    raise
            self._reserved = nbytes

    def allocate(self, nbytes: int) -> FileExtent:
        length = whole_pages(nbytes)
        if self._free[length]:
            start = self._free[length].pop()
        else:
            self.reserve(self._end + length)
            start, self._end = self._end, self._end + length
        extent = FileExtent(self.file, start, nbytes)
        weakref.finalize(extent, self._free[length].append, start)
        return extent
