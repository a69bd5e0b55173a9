"""The loads and stores of one call. Generated code knows this as `spaces`."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from snugfit.errors import OffloadError
from snugfit.ir.offload import Footprint, Space
from snugfit.lazy.history import Layout
from snugfit.optim.offloaded import FromHomes, OnHost, send_state, state_tensors, wait_for
from snugfit.runtime.residence import Residence
from snugfit.spaces import moving
from snugfit.spaces.extent import PAGE, Extent, Pending, whole_pages
from snugfit.spaces.home import AtHome, bytes_of, home_of, is_offloaded, load, load_as, store


class Weights(dict[str, Tensor]):
    """Those that are on the device. Any other is found at its home, for the ops that read it in pieces."""

    def __init__(self, tensors: Mapping[str, Tensor], away: Iterable[str]) -> None:
        super().__init__(tensors)
        self.away = {name: self.pop(name) for name in away if name in self}

    def __missing__(self, name: str) -> Tensor:
        return self.away[name]


class Transfers:
    def __init__(
        self, residence: Residence, footprint: Footprint, values: Mapping[str, Tensor], parameters: Mapping[str, Tensor]
    ) -> None:
        """`values` are what the step reads of the `parameters`, and of buffers."""
        self._residence, self._parameters, self._casts = residence, parameters, footprint.homes.casts
        self.weights = Weights(values, footprint.homes.weights)
        self._away = {name: each for name, each in self.weights.away.items() if is_offloaded(each)}
        for name in self._casts.keys() & self._away.keys():  # now, when nothing else takes memory
            for dtype in self._casts[name]:
                moving.cast_of(self._away[name], dtype)
        casts = {home_of(each): self._casts.get(name, ()) for name, each in self._away.items()}
        self.access, self.host_access = FromHomes(casts), OnHost(casts)
        self._arenas = {space: residence.borrow(space, nbytes) for space, nbytes in footprint.spilled.items()}
        self._filled = dict.fromkeys(self._arenas, 0)
        self._spilled: dict[int, tuple[Extent, int, Layout]] = {}
        self._under_way: dict[object, list[Pending]] = {}  # by a load's key, a stored tensor's id, or a weight's name
        self._state: dict[str, list[tuple[AtHome, Pending]]] = {}

    def load(self, key: str | int, dtype: torch.dtype | None = None) -> None:
        """A weight by its name, perhaps cast, or a spilled tensor by its number."""
        if isinstance(key, int):
            pending = load_as(*self._spilled[key])
        elif dtype and key in self._away:
            pending = load(moving.cast_of(self._away[key], dtype))
        else:  # a rank's shard may be empty, and is then not offloaded
            pending = load(self.weights.away[key].to(dtype) if dtype else self.weights.away[key])
        self._under_way.setdefault((key, dtype), []).append(pending)

    def arrived(self, key: str | int, dtype: torch.dtype | None = None) -> Tensor:
        return self._under_way[key, dtype].pop(0).wait()

    def store(self, name: str, values: Tensor) -> None:
        weight, casts = self._away.get(name), self._casts.get(name, ())
        self._under_way[id(values)] = [] if weight is None else moving.store_with_casts(weight, values, casts)

    def spill(self, number: int, tensor: Tensor, where: str) -> None:
        space, data = Space(where), bytes_of(tensor)
        offset = self._filled[space] + (data.data_ptr() % PAGE if data.is_cpu else 0)  # so that it needs no copy
        self._filled[space] = whole_pages(offset + len(data))
        self._spilled[number] = self._arenas[space], offset, Layout.of(tensor)
        self._under_way[id(tensor)] = [self._arenas[space].store(offset, data, has_pages_alone=True)]

    def on_host(self, number: int) -> Tensor:
        """A spilled tensor, where it lies."""
        arena, offset, layout = self._spilled[number]
        return replace(layout, offset=offset // layout.dtype.itemsize).over(arena.mapped().untyped_storage())

    def wait(self, tensor: Tensor) -> None:
        wait_for(self._under_way.pop(id(tensor)))

    def load_state(self, name: str) -> None:
        tensors = filter(is_offloaded, state_tensors(self._residence.optimizers, self._parameters[name]))
        self._state[name] = [(each, load(each)) for each in tensors]
        self._under_way[name] = [pending for _, pending in self._state[name]]

    def store_state(self, name: str) -> None:
        """With any that the update has made, and without any that it has dropped."""
        optimizers, weight = self._residence.optimizers, self._parameters[name]
        current = set(map(id, state_tensors(optimizers, weight)))
        stores = [store(each, loading.tensor) for each, loading in self._state.pop(name) if id(each) in current]
        self._under_way[name] = stores + send_state(optimizers, weight)

    def wait_for_state(self, name: str) -> None:
        wait_for(self._under_way.pop(name))

    @contextlib.contextmanager
    def lending(self, names: Iterable[str]) -> Iterator[None]:
        """To the update of those weights, all that has been loaded for it."""
        for name in names:
            if name in self._away and name in self.weights:
                self.access.lent[home_of(self._away[name])] = self.weights[name]
            if name in self._state:
                self.access.lent |= {home_of(each): loading.tensor for each, loading in self._state[name]}
                self.access.planned.add(id(self._parameters[name]))
        try:
            yield
        finally:
            self.access.lent.clear()

    def close(self) -> None:
        """After an error, transfers may still be under way. A store that fails marks its extent."""
        for pending in [*(each for some in self._under_way.values() for each in some), *self.access.under_way()]:
            with contextlib.suppress(OffloadError):
                pending.wait()
        for arena in self._arenas.values():
            self._residence.give_back(arena)
        for held in (self._under_way, self._state, self._arenas, self._spilled, self.weights):
            held.clear()
