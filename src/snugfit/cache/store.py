"""The folder of cached executables, one file for each key.

A file is written under another name and then renamed, so two jobs can share the folder. One that is damaged, or that
cannot be read or written, only costs a compilation. When the folder is too large, the least recently used files go.
"""

import contextlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from snugfit.cache import codec
from snugfit.cache.key import key_of
from snugfit.codegen.inductor import SavedBuild, segment
from snugfit.distributed.ranks import Alone, Ranks
from snugfit.errors import PlanError
from snugfit.executable import Executable
from snugfit.job import Job
from snugfit.storage import files
from snugfit.units import parse_bytes

_DEFAULT_SIZE = "256MiB"
_SIMILAR_ROOM = 1 + 1 / 16  # free memory is never quite the same twice
_PATTERN = "plan-" + "[0-9a-f]" * 32 + ".json"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Entry:
    executable: Executable
    room: int  # that it was the fastest plan in
    builds: Mapping[str, Sequence[SavedBuild]]  # of each segment


class PlanStore:
    """The place of one job in the cache."""

    def __init__(self, job: Job) -> None:
        size = os.environ.get("SNUGFIT_CACHE_SIZE") or _DEFAULT_SIZE
        self._job, self._most_bytes = job, 0 if size == "0" else parse_bytes(size)
        key = key_of(job) if self._most_bytes else None
        if self._most_bytes and key is None:
            _log.info("this step runs code outside torch, or has a saved plan, and so is not cached")
        self._path = files.cache_folder() / f"plan-{key}.json" if key else None
        self._given = [job.decompositions, *(step.signature for step in job.request.tape.steps)]

    def load(self, ranks: Ranks | Alone) -> Executable | None:
        """All ranks call it. They use their entries only if all have the same plan."""
        entry = self._read()
        plan = entry and (entry.executable.plan.record, entry.executable.needs, entry.executable.cached_gathers)
        if any(theirs != plan for theirs in ranks.gather(plan)) or entry is None:
            return None
        for name, kernel in entry.executable.segments.items():
            segment(kernel, torch.get_num_threads()).adopt(entry.builds[name])
        _log.info("the plan comes from %s", self._path)
        return entry.executable

    def save(self, executable: Executable) -> None:
        if self._path is None:
            return
        try:
            segments = executable.segments.items()
            builds = {name: segment(kernel, torch.get_num_threads()).saved() for name, kernel in segments}
            table = codec.encode(_Entry(executable, self._job.options.room, builds), self._given)
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            files.write(self._path, "executable", table)
            _evict(self._path.parent, self._most_bytes)
        except (OSError, TypeError) as error:
            _log.info("the plan is not cached: %s", error)

    def _read(self) -> _Entry | None:
        if self._path is None:
            return None
        try:
            entry: _Entry = codec.decode(files.read(self._path, "executable", list), self._given)
        except PlanError as error:
            _log.info("no cached plan: %s", error)
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path)
        room, executable = self._job.options.room, entry.executable
        if any(
            executable.footprint.bytes_in(space) > each.capacity
            for space, each in self._job.options.spaces.rooms.items()
        ):
            return None
        # On a mesh, more room may favour another sharding.
        was_ample = entry.room >= executable.no_remat_bytes and not executable.plan.mesh_shape
        return entry if executable.needs <= room and (was_ample or room <= _SIMILAR_ROOM * entry.room) else None


def _evict(folder: Path, most_bytes: int) -> None:
    found = []
    for path in folder.glob(_PATTERN):
        with contextlib.suppress(FileNotFoundError):  # another job has evicted it
            found.append((path.stat(), path))
    total = 0
    for status, path in sorted(found, key=lambda pair: -pair[0].st_mtime_ns):
        total += status.st_size
        if total > most_bytes:
            path.unlink(missing_ok=True)
