"""The steps that a history starts from: bytes that are held in memory, and bytes that wait in a file."""

import hashlib
import os
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from snugfit.errors import SnugfitError
from snugfit.lazy.history import Layout, Ref, Step, Version

# Enough of a stored tensor to tell two checkpoints apart, without each rank reading the others' rows.
_SAMPLE_BYTES = 256


@dataclass(frozen=True, eq=False)
class Held:
    data: Tensor

    def __call__(self) -> Tensor:
        return self.data.clone()

    def window(self, start: int, stop: int) -> "Held":
        return Held(self.data[start:stop])

    def digest(self) -> str:
        return hashlib.sha256(self.data.cpu().numpy().data).hexdigest()


@dataclass(frozen=True)
class Stored:
    path: str
    stamp: tuple[int, int]
    name: str
    start: int
    stop: int

    def __call__(self) -> Tensor:
        # Read and not mapped, since mapped pages count as this process's memory and a truncated map kills it.
        data = torch.empty(self.stop - self.start, dtype=torch.uint8)
        try:
            with open(self.path, "rb") as file:
                file.seek(self.start)
                # Through DLPack, since `numpy()` would leave the storage unable to be resized.
                count = file.readinto(np.from_dlpack(data).data)
                intact = count == len(data) and stamp(file.fileno()) == self.stamp
        except OSError as error:
            raise SnugfitError(f"cannot read {self.name} from the checkpoint {self.path}: {error.strerror}") from error
        if not intact:
            raise SnugfitError(
                f"cannot read {self.name}: the checkpoint {self.path} was changed or truncated after it was opened"
            )
        return data

    def window(self, start: int, stop: int) -> "Stored":
        return replace(self, start=self.start + start, stop=min(self.start + stop, self.stop))

    def digest(self) -> str:
        return self.name + Held(self.window(0, _SAMPLE_BYTES)()).digest()


def stamp(descriptor: int) -> tuple[int, int]:
    """Changes when the file does."""
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def version_of(source: Held | Stored, nbytes: int, device: torch.device) -> Version:
    return Step(source).returned(Layout.contiguous(torch.uint8, (nbytes,)), device)


def held(storage: UntypedStorage) -> Version:
    """The contents of a storage that nothing else will change."""
    data = Layout.contiguous(torch.uint8, (storage.nbytes(),)).over(storage)
    return version_of(Held(data), storage.nbytes(), storage.device)


def snapshot(tensor: Tensor) -> Ref:
    """A real tensor as it is now. Its owner may change it before the step that read it is run."""
    copy = tensor.detach().clone()
    return Ref(held(copy.untyped_storage()), Layout.of(copy))
