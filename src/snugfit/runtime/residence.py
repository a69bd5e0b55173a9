"""Keeps a model's weights and optimizer state where the plan that is about to run has them."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from snugfit import lazy
from snugfit._torch import local_shard
from snugfit._torch.optim import add_load_hook
from snugfit.ir.offload import Footprint, Homes, Space
from snugfit.optim.offloaded import STATE_HOMES, StateHome, load_state_to_homes, replace_state, send_state, wait_for
from snugfit.optim.partial import Optimizer
from snugfit.spaces import moving
from snugfit.spaces.extent import Extent
from snugfit.spaces.home import home_of, is_offloaded
from snugfit.spaces.tensor import become_plain


class Residence:
    def __init__(self, spaces: moving.Spaces, optimizers: Sequence[Optimizer]) -> None:
        self.spaces, self.optimizers = spaces, optimizers
        self.elementwise: Collection[str] = ()
        self._arenas: dict[Space, Extent] = {}  # for spilled tensors, while no call has them
        self._all_on_device_at: int | None = None  # by `homes_made`

    def homes(self, parameters: Mapping[str, Tensor]) -> Homes:
        """As they are now."""
        shards = {name: local_shard(each) for name, each in parameters.items()}
        return Homes(
            weights={name: home_of(each).extent.space for name, each in shards.items() if is_offloaded(each)},
            state={name: STATE_HOMES[each].space for name, each in parameters.items() if each in STATE_HOMES},
        )

    def reserve(self, footprint: Footprint, parameters: Mapping[str, Tensor]) -> None:
        """So that too small a disk shows before anything has moved."""
        if nbytes := footprint.at_home.get(Space.DISK):
            shards = [local_shard(parameters[name]) for name in footprint.homes.weights]
            files = (getattr(home_of(each).extent, "file", None) for each in shards if is_offloaded(each))
            if all(file is self.spaces.scratch.file for file in files):  # or else an earlier step has taken the room
                self.spaces.scratch.reserve(nbytes)
        for space, nbytes in footprint.spilled.items():
            self.give_back(self.borrow(space, nbytes))

    def settle(self, homes: Homes, parameters: Mapping[str, Tensor]) -> None:
        if not homes and self._all_on_device_at == moving.Spaces.homes_made:
            return
        with torch.inference_mode(False), torch.no_grad():
            self._move(homes, parameters)
        self._all_on_device_at = None if homes else moving.Spaces.homes_made

    def _move(self, homes: Homes, parameters: Mapping[str, Tensor]) -> None:
        """What leaves goes first, to make room for what comes back."""
        for name in homes.weights:
            self.send(homes, name, local_shard(parameters[name]))
        for name, space in homes.state.items():
            STATE_HOMES[parameters[name]] = StateHome(self.spaces, space, name in self.elementwise)
            wait_for(send_state(self.optimizers, parameters[name]))
        for optimizer in self.optimizers if homes.state else ():
            add_load_hook(optimizer, load_state_to_homes)
        for name, weight in parameters.items():
            if name not in homes.weights and is_offloaded(shard := local_shard(weight)):
                become_plain(shard, shard.detach().clone())
            if self.optimizers and name not in homes.state:
                STATE_HOMES.pop(weight, None)
                replace_state(self.optimizers, weight, lambda each: each.clone() if is_offloaded(each) else each)

    def send(self, homes: Homes, name: str, weight: Tensor) -> None:
        """A weight, or a shard of one, if it has a home and is not there yet."""
        if (space := homes.weights.get(name)) is None:
            return
        if lazy.is_lazy(weight):
            moving.build_at_home(weight, self.spaces, space)
        elif not moving.is_in(space, weight) and weight.numel():
            moving.send(weight, self.spaces.new_home(space, weight.nbytes))

    def borrow(self, space: Space, nbytes: int) -> Extent:
        if space in self._arenas and self._arenas[space].nbytes >= nbytes:
            return self._arenas.pop(space)
        self._arenas.pop(space, None)
        return self.spaces.apart(space, nbytes)

    def give_back(self, arena: Extent) -> None:
        if not arena.failure:
            self._arenas[arena.space] = arena
