"""What `offload=` comes to: the spaces that tensors may go to, and each rank's share of them."""

import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from snugfit.cost.cluster import Cluster
from snugfit.cost.device import Device
from snugfit.cost.host import usable_host_memory
from snugfit.cost.spaces import UNLIMITED, USUAL_DISK, Room, disk_room, why_no_disk
from snugfit.distributed.ranks import Alone, Ranks
from snugfit.errors import OffloadError
from snugfit.ir.offload import Space
from snugfit.spaces.extent import STAGING_BYTES

Offload: TypeAlias = str | os.PathLike[str] | Literal[False] | None


@dataclass(frozen=True)
class Offloading:
    rooms: Mapping[Space, Room] = field(default_factory=dict)  # the faster first
    folder: Path | None = None
    obstacle: str | None = None  # why that folder has no room

    @property
    def is_asked_for(self) -> bool:
        return self.folder is not None


def check(offload: object) -> None:
    if not (offload is None or offload is False or isinstance(offload, str | os.PathLike)):
        raise TypeError(f"offload must be a folder, None or False, not {offload!r}")
    if offload == "":
        raise ValueError("offload must name a folder, and is empty. For the current one, pass '.'")


def here(offload: Offload, device: Device, ranks: Ranks | Alone) -> Offloading:
    """The same on all ranks. Those of one node share its memory and its disk."""
    nodes = ranks.gather(platform.node())
    sharers, rooms, folder, obstacle = max(map(nodes.count, nodes)), {}, _folder(offload), None
    if offload is not False and device.type == "cuda":
        rooms[Space.HOST] = _host_room(usable_host_memory(sharers), device)
    if folder:
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if not (obstacle := why_no_disk(folder)):
                rooms[Space.DISK] = disk_room(folder, may_time=ranks.rank == 0).shared_by(sharers)
        except OSError as error:
            raise OffloadError(f"cannot offload to {folder}: {error.strerror or error}") from error
    heard = ranks.gather((rooms, obstacle))
    common = {
        space: room._replace(capacity=min(theirs[space].capacity for theirs, _ in heard))
        for space, room in heard[0][0].items()
        if all(space in theirs for theirs, _ in heard)
    }
    return Offloading(common, folder, next((each for _, each in heard if each), None))


def on_paper(offload: Offload, cluster: Cluster, is_this_machine: bool = False) -> Offloading:
    """It makes no folder and times none. Another machine's disk is taken to be large enough."""
    device, folder, rooms, obstacle = cluster.device, _folder(offload), {}, None
    sharers = min(cluster.size, device.per_node)
    if offload is not False and device.type == "cuda":
        free = usable_host_memory() if is_this_machine else device.host_memory or UNLIMITED
        rooms[Space.HOST] = _host_room(free // sharers, device)
    if folder and not is_this_machine:
        rooms[Space.DISK] = Room(UNLIMITED, *USUAL_DISK).shared_by(sharers)
    elif folder:
        existing = next(each for each in (folder, *folder.parents) if each.exists())
        if not (obstacle := why_no_disk(existing)):
            rooms[Space.DISK] = disk_room(existing, may_time=False)
    return Offloading(rooms, folder, obstacle)


def _folder(offload: Offload) -> Path | None:
    return Path(offload).expanduser().resolve() if offload else None


def _host_room(free: int, device: Device) -> Room:
    return Room(max(free - 2 * STAGING_BYTES["cuda"], 0), device.to_host, device.to_host)
