"""Moves a tensor's bytes to and from a file, past the page cache, which would take the memory that they leave.

One thread reads and one writes. The disk reaches a CPU's tensor itself, if that lies in its pages as it does in the
file's. All else goes through a staging buffer: a GPU's tensors, and pages of which only a part is written.
"""

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, NamedTuple

import torch
from torch import Tensor

from snugfit.errors import OffloadError
from snugfit.lazy.history import Layout
from snugfit.lazy.sources import stamp
from snugfit.spaces import host
from snugfit.spaces.extent import PAGE, STAGING_BYTES, Pending, whole_pages


class File:
    def __init__(
        self, file: IO[bytes], name: str, device: torch.device, stamped: tuple[int, int] | None = None
    ) -> None:
        """It takes the open file over. `name` is for errors. A `stamped` one is only read, and must not change."""
        self.descriptor, self.name, self._device, self._stamp = file.fileno(), name, device, stamped
        self._mappings: list[mmap.mmap] = []  # all are kept, since addresses in them have been handed out
        weakref.finalize(self, file.close)
        with contextlib.suppress(OSError):  # some file systems have no direct I/O
            fcntl.fcntl(file, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))

    def load(self, start: int, nbytes: int, layout: Layout | None) -> Pending:
        """The worker is woken last, as each call of torch after that would hand it the interpreter's lock."""
        read: Callable[[_Worker, int, _Bytes], None]
        if self._device.type == "cuda":
            read, data = self._read_staged, _Bytes.of(torch.empty(nbytes, dtype=torch.uint8, device=self._device))
            tensor = layout.over(data.tensor.untyped_storage()) if layout else data.tensor
        else:
            pages = torch.UntypedStorage(whole_pages(start % PAGE + nbytes) + PAGE, device="cpu")
            first = -pages.data_ptr() % PAGE + start % PAGE
            tensor = (layout or Layout.contiguous(torch.uint8, [nbytes])).over(pages[first : first + nbytes])
            read, data = self._read_directly, _Bytes(tensor, 0, nbytes, pages.data_ptr() + first)
        return Pending(tensor, _worker("read", self._device).start(read, start, data))

    def store(
        self, start: int, data: Tensor, has_pages_alone: bool, on_failure: Callable[[OffloadError], None]
    ) -> Pending:
        """If it `has_pages_alone`, the rest of its first page and of its last may be overwritten."""

        def write(worker: _Worker, start: int, data: _Bytes) -> None:
            try:
                self._write(worker, start, data, has_pages_alone)
            except OffloadError as error:
                on_failure(error)
                raise

        return Pending(data, _worker("write", self._device).start(write, start, _Bytes.of(data)))

    def mapped(self, start: int, nbytes: int) -> Tensor:
        """The pages that are read through it leave the process when it is freed."""
        self._check_unchanged()
        if not self._mappings or len(self._mappings[-1]) < start + nbytes:
            access = mmap.ACCESS_COPY if self._stamp else mmap.ACCESS_WRITE
            self._mappings.append(mmap.mmap(self.descriptor, 0, access=access))
        mapping, skew = self._mappings[-1], start % PAGE
        data = torch.frombuffer(mapping, dtype=torch.uint8, offset=start, count=nbytes)
        weakref.finalize(data.untyped_storage(), mapping.madvise, mmap.MADV_DONTNEED, start - skew, skew + nbytes)
        return data

    @contextlib.contextmanager
    def failing_to(self, action: str) -> Iterator[None]:
        try:
            yield
        except OffloadError:
            raise
        except OSError as error:
            raise OffloadError(f"cannot {action} {self.name}: {error.strerror}") from error

    def _read_directly(self, _worker: "_Worker", start: int, data: "_Bytes") -> None:
        skew = start % PAGE
        self._read_pages(start - skew, data.address - skew, skew + data.nbytes)

    def _read_staged(self, worker: "_Worker", start: int, data: "_Bytes") -> None:
        for part, first, skew in worker.parts(start, data):
            self._read_pages(first, worker.staging.address, skew + part.nbytes)
            worker.copy(part, worker.staging.part(skew, part.nbytes))

    def _write(self, worker: "_Worker", start: int, data: "_Bytes", has_pages_alone: bool) -> None:
        if self._device.type == "cuda" or (data.address - start) % PAGE:
            self._write_staged(worker, start, data)
        elif has_pages_alone:
            self._write_pages(
                start - start % PAGE, data.address - start % PAGE, whole_pages(start % PAGE + data.nbytes)
            )
        else:
            head = min(-start % PAGE, data.nbytes)
            tail = data.nbytes - (data.nbytes - head) % PAGE
            self._write_pages(start + head, data.address + head, tail - head)
            self._write_staged(worker, start, data.part(0, head))
            self._write_staged(worker, start + tail, data.part(tail, data.nbytes - tail))

    def _write_staged(self, worker: "_Worker", start: int, data: "_Bytes") -> None:
        for part, first, skew in worker.parts(start, data):
            address, stop = worker.staging.address, skew + part.nbytes
            for partly_written in {edge - edge % PAGE for edge in (skew, stop) if edge % PAGE}:
                self._read_pages(first + partly_written, address + partly_written, PAGE)
            worker.copy(worker.staging.part(skew, part.nbytes), part)
            self._write_pages(first, address, whole_pages(stop))

    def _read_pages(self, start: int, address: int, needed: int) -> None:
        """The file may end in the last page."""
        done = 0
        with self.failing_to("read"):
            while done < needed:
                count = os.preadv(self.descriptor, [_at(address + done, whole_pages(needed) - done)], start + done)
                done += count
                if done < needed and (count == 0 or done % PAGE):
                    raise OffloadError(f"cannot read {self.name}: it ends at byte {start + done} of {start + needed}")
        self._check_unchanged()

    def _write_pages(self, start: int, address: int, nbytes: int) -> None:
        done = 0
        with self.failing_to("write"):
            while done < nbytes:
                done += (count := os.pwritev(self.descriptor, [_at(address + done, nbytes - done)], start + done))
                if count == 0:
                    raise OffloadError(f"cannot write {self.name}: the disk takes no more bytes")

    def _check_unchanged(self) -> None:
        if self._stamp and stamp(self.descriptor) != self._stamp:
            raise OffloadError(f"cannot read {self.name}: it was changed or truncated after it was opened")


def _at(address: int, nbytes: int) -> memoryview:
    return memoryview(_ADDRESS_SPACE)[address : address + nbytes]


_ADDRESS_SPACE = (ctypes.c_char * (1 << 62)).from_address(0)  # a type for each length would never be freed


class _Bytes(NamedTuple):
    """Some of a flat tensor. A worker that called torch for these would keep the computing thread waiting."""

    tensor: Tensor
    offset: int
    nbytes: int
    address: int

    @classmethod
    def of(cls, tensor: Tensor) -> "_Bytes":
        return cls(tensor, 0, tensor.numel(), tensor.data_ptr())

    def part(self, offset: int, nbytes: int) -> "_Bytes":
        return _Bytes(self.tensor, self.offset + offset, nbytes, self.address + offset)


class _Worker:
    def __init__(self, name: str, device: torch.device) -> None:
        self._thread, self._device = ThreadPoolExecutor(1, f"snugfit-{name}"), device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        nbytes = STAGING_BYTES[device.type]
        self.staging = _Bytes.of(host.pinned(nbytes, self) if self._stream else host.unpinned(nbytes))

    def start(self, work: Callable[["_Worker", int, _Bytes], None], start: int, data: _Bytes) -> Callable[[], None]:
        """The thread gives the tensor up before it is done, so that the memory is freed just where the plan says."""
        given, ready = [data], self._stream and torch.cuda.current_stream(self._device).record_event()

        def run() -> None:
            if ready:
                ready.synchronize()
            work(self, start, given.pop())

        return self._thread.submit(run).result

    def copy(self, target: _Bytes, source: _Bytes) -> None:
        if self._stream is None:
            ctypes.memmove(target.address, source.address, source.nbytes)
            return
        with torch.inference_mode(), self._stream:
            to, of = (each.tensor[each.offset : each.offset + each.nbytes] for each in (target, source))
            to.copy_(of)

    def parts(self, start: int, data: _Bytes) -> Iterator[tuple[_Bytes, int, int]]:
        """Each fits the staging buffer, and comes with its first page in the file and its place in that."""
        done = 0
        while done < data.nbytes:
            skew = (start + done) % PAGE
            part = data.part(done, min(self.staging.nbytes - skew, data.nbytes - done))
            yield part, start + done - skew, skew
            done += part.nbytes


def _worker(name: str, device: torch.device) -> _Worker:
    return _worker_of_process(name, device, os.getpid())  # threads do not survive a fork


@functools.cache
def _worker_of_process(name: str, device: torch.device, _process: int) -> _Worker:
    with torch.inference_mode(False):
        return _Worker(name, device)
