"""Moves tensors between the device and their homes. A weight stays the same object, so its holders need not know."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from snugfit import lazy
from snugfit._torch.lazy import plain_torch
from snugfit.ir.offload import Space
from snugfit.lazy.history import Layout
from snugfit.spaces import pieces
from snugfit.spaces.disk import CheckpointExtent, Scratch
from snugfit.spaces.extent import Extent, Pending
from snugfit.spaces.home import AtHome, Home, bytes_of, empty_like, home_of, is_offloaded, mapped, over, rows_of, store
from snugfit.spaces.host import HostExtent
from snugfit.spaces.tensor import OffloadedTensor, become_offloaded


class Spaces:
    """Gives out room in the spaces of one device."""

    homes_made = 0  # by all. While it stays the same, no tensor of the process has left its device

    def __init__(self, device: torch.device, folder: Path | None) -> None:
        self.device, self._folder = device, folder

    @functools.cached_property
    def scratch(self) -> Scratch:
        assert self._folder
        return Scratch(self._folder, self.device)

    def allocator(self, space: Space) -> Callable[[int], Extent]:
        return functools.partial(HostExtent, device=self.device) if space is Space.HOST else self.scratch.allocate

    def apart(self, space: Space, nbytes: int) -> Extent:
        """One that is given back to the system when it is freed."""
        return Spaces(self.device, self._folder).allocator(space)(nbytes)

    def new_home(self, space: Space, nbytes: int) -> Home:
        return self.home_in(self.allocator(space)(nbytes))

    def home_in(self, extent: Extent) -> Home:
        Spaces.homes_made += 1
        return Home(extent, self.allocator(extent.space))


def can_move(tensor: Tensor, device: torch.device) -> bool:
    """Whether a tensor is plain, and all that its storage holds."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and tensor.is_leaf
    if not (is_plain and tensor.device == device and tensor.numel() > 1):
        return False
    return not tensor.storage_offset() and Layout.of(tensor).covers(tensor.untyped_storage().nbytes())


def is_in(space: Space, tensor: Tensor) -> bool:
    return is_offloaded(tensor) and home_of(tensor).extent.space is space


def start_sending(tensor: Tensor, home: Home) -> tuple[AtHome, Pending]:
    """An offloaded tensor to take a plain one's place, and the store that fills it."""
    with torch.inference_mode(False), plain_torch():
        return over(home, Layout.of(tensor), tensor.device, OffloadedTensor), home.extent.store(0, bytes_of(tensor))


def send(tensor: Tensor, home: Home) -> None:
    """From the device, or from another home. If that fails, the tensor is as it was."""
    with plain_torch():
        if is_offloaded(tensor):
            tensor.data = over(home, Layout.of(tensor), tensor.device, OffloadedTensor).copy_(tensor)
        else:
            home.extent.store(0, bytes_of(tensor)).wait()
            become_offloaded(tensor, home)


def build_at_home(weight: Tensor, spaces: Spaces, space: Space) -> None:
    """A lazy weight, a piece at a time. A frozen one that is bound for the disk stays in its checkpoint, if it can."""
    stored = lazy.stored(weight) if space is Space.DISK and not weight.requires_grad else None
    if stored:
        home = spaces.home_in(CheckpointExtent(stored, spaces.device))
    else:
        home = spaces.new_home(space, weight.nbytes)
        target = over(home, Layout.of(weight), spaces.device, OffloadedTensor)
        pieces.fill(target, _built_in_pieces(weight, target))
    become_offloaded(weight, home)
    lazy.forget_history(weight)


def builds_in_pieces(weight: Tensor) -> bool:
    return pieces.is_worth_splitting(weight) and lazy.can_build_rows(weight, pieces.row_ranges(weight)[-1])


def _built_in_pieces(weight: Tensor, target: AtHome) -> Iterator[tuple[AtHome, Tensor]]:
    if not builds_in_pieces(weight):
        yield target, next(lazy.build([weight]))[1]
        return
    for rows in pieces.row_ranges(weight):
        yield rows_of(target, rows), next(lazy.build([weight], lambda _, rows=rows: rows))[1]  # type: ignore[misc]


@contextlib.contextmanager
def lent(weight: AtHome, values: Tensor) -> Iterator[None]:
    """Meanwhile its ops run on those values, and its views and its `.data` are plain."""
    home = home_of(weight)
    home.lent = values
    try:
        yield
    finally:
        left, home.lent = home.lent, None
        if left is not values:  # its `.data` has been assigned to
            values.copy_(left)


def cast_of(weight: AtHome, dtype: torch.dtype) -> AtHome:
    """The copy in that dtype which is kept beside it. It is made again if the weight has changed."""
    home = home_of(weight)
    cast, writes = home.casts.get(dtype, (None, -1))
    if writes != home.writes:
        with torch.inference_mode(False), plain_torch():
            cast = empty_like(weight, dtype) if cast is None else cast
            home.casts[dtype] = cast.copy_(weight), home.writes  # type: ignore[assignment]
    return home.casts[dtype][0]


def store_with_casts(
    weight: AtHome, values: Tensor, dtypes: Sequence[torch.dtype], rows: slice | None = None
) -> list[Pending]:
    """All of a weight or some rows, and the same of those casts, which must be current."""
    home = home_of(weight)
    targets = [weight, *(home.casts[dtype][0] for dtype in dtypes)]
    pending = [store(rows_of(each, rows) if rows else each, values.to(each.dtype)) for each in targets]  # type: ignore[arg-type]
    _casts_are_current(home, dtypes)
    return pending


def write_on_host(weight: AtHome, values: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    """The same, for homes in the host's memory and values there. They may be the weight's own."""
    home = home_of(weight)
    for target in (weight, *(home.casts[dtype][0] for dtype in dtypes)):
        mapped(target).copy_(values)
    home.writes += 1
    _casts_are_current(home, dtypes)


def _casts_are_current(home: Home, dtypes: Sequence[torch.dtype]) -> None:
    home.casts |= {dtype: (home.casts[dtype][0], home.writes) for dtype in dtypes}
