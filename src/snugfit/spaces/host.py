"""The host's memory, as a GPU sees it."""

import functools
import mmap
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from snugfit.errors import OffloadError
from snugfit.ir.offload import Space
from snugfit.lazy.history import Layout
from snugfit.spaces.extent import Pending
from snugfit.units import format_bytes


def unpinned(nbytes: int) -> Tensor:
    """Bytes that start on a page."""
    return torch.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), dtype=torch.uint8)


def pinned(nbytes: int, owner: object) -> Tensor:
    """They are pinned while `owner` lives. Torch's own allocator would round them up to a power of two."""
    try:
        memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_DONTFORK)  # or starting a data loader's workers would copy all of it
        data = torch.frombuffer(memory, dtype=torch.uint8)
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(data.data_ptr(), nbytes, 0))  # type: ignore[no-untyped-call]
    except (OSError, torch.cuda.CudaError) as error:
        raise OffloadError(f"cannot pin {format_bytes(nbytes)} of the host's memory: {error}") from error
    weakref.finalize(owner, _unpin, data).atexit = False
    return data


def _unpin(data: Tensor) -> None:
    _synchronize()
    torch.cuda.cudart().cudaHostUnregister(data.data_ptr())  # type: ignore[no-untyped-call]


class _OnStream(Pending):
    def __del__(self) -> None:
        """After an error, the allocator must still not hand out memory that a copy is using."""
        self.wait()


class HostExtent:
    space, is_writable = Space.HOST, True
    failure: str | None = None

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.nbytes, self._device, self._memory = nbytes, device, pinned(max(nbytes, 1), self)[:nbytes]

    def load(self, offset: int, nbytes: int, layout: Layout | None = None) -> Pending:
        data = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        tensor = layout.over(data.untyped_storage()) if layout else data
        return _OnStream(tensor, self._copy(data, self._memory[offset : offset + nbytes], "in"))

    def store(self, offset: int, data: Tensor, has_pages_alone: bool = False) -> Pending:
        return _OnStream(data, self._copy(self._memory[offset : offset + len(data)], data, "out"))

    def mapped(self) -> Tensor:
        _synchronize()
        return self._memory

    def _copy(self, target: Tensor, source: Tensor, lane: str) -> Callable[[], None]:
        """It follows all that the current stream has been given, which may still use that memory or fill it."""
        stream, computing = _stream(self._device, lane), torch.cuda.current_stream(self._device)
        stream.wait_stream(computing)
        with stream:
            target.copy_(source, non_blocking=True)
        return functools.partial(_wait_for, stream.record_event(), self._device)


def _wait_for(event: torch.cuda.Event, device: torch.device) -> None:
    torch.cuda.current_stream(device).wait_event(event)


_streams: dict[tuple[torch.device, str], torch.cuda.Stream] = {}


def _stream(device: torch.device, lane: str) -> torch.cuda.Stream:
    if (device, lane) not in _streams:
        _streams[device, lane] = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    return _streams[device, lane]


def _synchronize() -> None:
    for stream in list(_streams.values()):
        stream.synchronize()
