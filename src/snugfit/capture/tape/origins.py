"""Where each call on a tape comes from: its module, the user's line and its checkpoint regions."""

import contextlib
import contextvars
import functools
import itertools
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from snugfit._torch.tape import MODULE_CALL

Region: TypeAlias = tuple[int, ...]

_LIBRARY_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parents[2])
_MOST_TRAILS = 300_000

played_line = contextvars.ContextVar[str | None]("played_line", default=None)  # while a tape is played


class Origin(NamedTuple):
    module: str
    source: str
    checkpoint: Region
    selective: Callable[[], Any] | None  # the innermost region's `context_fn`, if it has a policy


def regions_of(origins: Iterable[Origin]) -> Hashable:
    """What a plan depends on, of the places of a tape's calls."""
    return tuple([(at, each.checkpoint, not each.selective) for at, each in enumerate(origins) if each.checkpoint])


class Trail(dict[Hashable, "Trail"]):
    """A node in the tree of all the ways that earlier calls took. Walking the stack for each op would be slow."""

    __slots__ = ("origin",)
    origin: Origin


class Trails:
    def __init__(self) -> None:
        self._root, self.count = Trail(), 0

    def start(self) -> Trail:
        if self.count > _MOST_TRAILS:
            self._root, self.count = Trail(), 0
        return self._root


class Locator:
    """Follows one call."""

    def __init__(self, trails: Trails, paths: Mapping[nn.Module, str]) -> None:
        self._trails, self._paths, self._trail = trails, paths, trails.start()
        self._region: Region = ()
        self._selective: Callable[[], Any] | None = None
        self._regions_in: Counter[Region] | None = None

    def after(self, event: Hashable) -> Origin:
        """The present place, which is taken to be the same as ever after the same events."""
        trail = self._trail.get(event)
        if trail is None:
            trail = self._trail[event] = Trail()
            trail.origin = Origin(self._module(), user_line(), self._region, self._selective)
            self._trails.count += 1
        self._trail = trail
        return trail.origin

    @contextlib.contextmanager
    def in_region(self, context_fn: Callable[[], Any]) -> Iterator[None]:
        outer, context = (self._region, self._selective), context_fn()[0]
        counts = self._regions_in = self._regions_in or Counter()
        counts[self._region] += 1
        self._region += (counts[self._region] - 1,)
        self._selective = context_fn if hasattr(context, "policy_fn") else None
        self.after((self._region, bool(self._selective)))
        try:
            with contextlib.nullcontext() if self._selective else context:
                yield
        finally:
            self._region, self._selective = outer
            self.after(self._region)

    def _module(self) -> str:
        modules = (frame.f_locals["self"] for frame, _ in _stack() if frame.f_code is MODULE_CALL)
        return next((self._paths[module] for module in modules if module in self._paths), "")


def user_line(error: BaseException | None = None) -> str:
    """The innermost line outside torch and snugfit, in an error's traceback or else in the present stack."""
    raised_at = reversed(list(traceback.walk_tb(error.__traceback__))) if error else ()
    return _first_user_line(raised_at) or played_line.get() or _first_user_line(_stack()) or "<unknown>:0"


def user_lines() -> list[tuple[str, int]]:
    """The innermost few, since the first may be inside a library's helper."""
    lines = ((frame.f_code.co_filename, line) for frame, line in _stack() if _is_users(frame.f_code.co_filename))
    return list(itertools.islice(lines, 3)) or [("<unknown>", 1)]


def foreign_kernel() -> str:
    """Names the Triton kernel that is being launched, if one is."""
    owners = (frame.f_locals.get("self") for frame, _ in _stack())
    kernels = (owner for owner in owners if type(owner).__name__ == "JITFunction")
    return next((f"the Triton kernel {kernel.__name__}" for kernel in kernels), "this line")  # type: ignore[union-attr]


def _stack() -> Iterator[tuple[FrameType, int]]:
    return traceback.walk_stack(sys._getframe(1))


def _first_user_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    return next((f"{f.f_code.co_filename}:{line}" for f, line in frames if _is_users(f.f_code.co_filename)), None)


@functools.cache
def _is_users(filename: str) -> bool:
    inside = any(Path(filename).is_relative_to(folder) for folder in _LIBRARY_FOLDERS)
    inside = inside or Path(filename).match("site-packages/triton/*/*")
    return not inside and not filename.startswith("<frozen") and filename != contextlib.__file__
