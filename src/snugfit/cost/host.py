"""How much more of the host's memory this process can take: the least that the machine and its limits leave."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil
import torch

_SELF = Path("/proc/self")
_MIB = 1 << 20
_SHARE = 0.9  # the rest is for the gaps in malloc's heap
_PLANNER = 256 * _MIB  # what planning leaves in the process: the compiler's modules, graphs and kernels
# A thread reserves address space that it mostly never touches: a stack, which is data too, and malloc's arena.
_STACK, _ARENA = 8 * _MIB, 64 * _MIB
_OTHER_THREADS = 4  # beside those that compute


def usable_host_memory(sharers: int = 1) -> int:
    """The bytes for new tensors, if the machine and the cgroup are divided among `sharers` processes."""
    shared = min([psutil.virtual_memory().available, *_left_by_cgroups()])
    return max(min([_usable(shared // sharers, 0), *_usable_by_rlimits()]), 0)


def _usable(left: int, for_threads: int) -> int:
    """The deductions are guesses, and some may be paid already, so they never leave a small step with nothing."""
    return max(int(_SHARE * (left - _PLANNER - for_threads)), left // 8)


def _usable_by_rlimits() -> Iterator[int]:
    if sys.platform != "linux":  # others do not enforce them
        return
    process, threads = psutil.Process(), torch.get_num_threads() + _OTHER_THREADS
    taken = process.memory_info()
    for kind, used, each in (
        (psutil.RLIMIT_AS, taken.vms, _STACK + _ARENA),
        (psutil.RLIMIT_DATA, taken.data, _STACK),
    ):
        if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
            yield _usable(limit - used, threads * each)


def _left_by_cgroups() -> Iterator[int]:
    """A group's limit covers all the groups below it, so each ancestor counts, with its own usage."""
    for folder in _cgroups():
        stat = {name: int(value) for name, value in map(str.split, _lines(folder / "memory.stat"))}
        # Version 1 also tells the lowest limit of the ancestors that a container cannot see.
        limits = [*_numbers(folder, "memory.max", "memory.high", "memory.limit_in_bytes")]
        limits += [stat[name] for name in ("hierarchical_memory_limit",) if name in stat]
        # The kernel drops cached files to make room, but those that are mapped are in use, perhaps as weights.
        cached = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
        droppable = max(cached - stat.get("total_mapped_file", stat.get("file_mapped", 0)), 0)
        used = max(sum(_numbers(folder, "memory.current", "memory.usage_in_bytes")) - droppable, 0)
        yield from (limit - used for limit in limits)


def _cgroups() -> Iterator[Path]:
    """The folders of this process's memory cgroup and of its visible ancestors, in either version."""
    groups = {}
    for _, controllers, group in (line.split(":", 2) for line in _lines(_SELF / "cgroup")):
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for fields in map(str.split, _lines(_SELF / "mountinfo")):
        root, mount = map(_unescaped, fields[3:5])
        kind, options = fields[fields.index("-") + 1], fields[-1].split(",")
        if kind in groups and (kind == "cgroup2" or "memory" in options):
            # A container may be told its group's name on the host, and have that very group mounted.
            below = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else PurePosixPath()
            yield from (Path(mount, each) for each in (below, *below.parents))


def _numbers(folder: Path, *names: str) -> Iterator[int]:
    return (int(line) for name in names for line in _lines(folder / name) if line.isdigit())


def _lines(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text(errors="surrogateescape").splitlines()
    return []


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)
