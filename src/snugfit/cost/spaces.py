"""How much each space off the device can take, and how fast tensors travel to it."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from snugfit.cost.device import MIB, Link
from snugfit.errors import PlanError
from snugfit.ir.offload import Space
from snugfit.spaces.disk import Scratch
from snugfit.spaces.extent import PAGE
from snugfit.storage import files

UNLIMITED = 1 << 62
USUAL_DISK = Link(100e-6, 3e9), Link(100e-6, 2e9)  # an NVMe drive: reading, and writing

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs", "hugetlbfs")
_SHARE_OF_DISK = 0.95
_TIMED_BYTES, _ROUNDS = 2 * MIB, 16


class Room(NamedTuple):
    """One rank's share of a space."""

    capacity: int
    inward: Link
    outward: Link

    def shared_by(self, ranks: int) -> "Room":
        return Room(self.capacity // ranks, *(Link(each.latency, each.bandwidth / ranks) for each in self[1:]))  # type: ignore[attr-defined]

    def seconds(self, nbytes: int, is_load: bool) -> float:
        link = self.inward if is_load else self.outward
        return link.latency + nbytes / link.bandwidth


def lane(space: Space, is_load: bool) -> str:
    """PCIe carries both directions at once, and a disk is taken not to."""
    return space.value if space is Space.DISK else f"{space.value} {'in' if is_load else 'out'}"


def why_no_disk(folder: Path) -> str | None:
    if not hasattr(os, "O_DIRECT"):
        return "offloading to files needs Linux"
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.is_relative_to(each.mountpoint)]
    kind = max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else ""
    return f"{folder} is on a {kind}, which is memory and not a disk" if kind in _IN_MEMORY else None


def disk_room(folder: Path, may_time: bool) -> Room:
    """Its links are timed once for each file system."""
    capacity = int(_SHARE_OF_DISK * shutil.disk_usage(folder).free)
    if os.environ.get("SNUGFIT_CALIBRATE") == "0":
        return Room(capacity, *USUAL_DISK)
    path = files.cache_folder() / f"disk-{files.digest([os.uname().nodename, str(folder.stat().st_dev)])}.json"
    with contextlib.suppress(PlanError):
        return Room(capacity, *files.read(path, "disk", tuple[Link, Link]))
    if not may_time or capacity < _TIMED_BYTES * _ROUNDS:
        return Room(capacity, *USUAL_DISK)
    links = measure_disk(folder)
    with contextlib.suppress(OSError):  # without a cache it only takes longer
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write(path, "disk", links)
    return Room(capacity, *links)


def measure_disk(folder: Path) -> tuple[Link, Link]:
    extent = Scratch(folder, torch.device("cpu")).allocate(_TIMED_BYTES * _ROUNDS)
    data = extent.load(0, _TIMED_BYTES).wait().fill_(1)

    def link(move: Callable[[int, int], object]) -> Link:
        def seconds(nbytes: int) -> float:
            start = time.perf_counter()
            for offset in range(0, extent.nbytes, _TIMED_BYTES):
                move(offset, nbytes)
            return (time.perf_counter() - start) / _ROUNDS

        large = min(seconds(_TIMED_BYTES) for _ in range(2))
        small = seconds(PAGE)
        return Link(small, _TIMED_BYTES / max(large - small, large / 10))

    outward = link(lambda offset, nbytes: extent.store(offset, data[:nbytes]).wait())
    return link(lambda offset, nbytes: extent.load(offset, nbytes).wait()), outward
