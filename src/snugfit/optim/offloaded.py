"""Lets an optimizer step weights and state that are offloaded. They are on the device for as long as that takes."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from snugfit._torch import local_shard, sharded_like
from snugfit._torch.optim import replace_parts, step_hooks
from snugfit.ir.offload import Space
from snugfit.lazy.history import Layout
from snugfit.optim.partial import InPlace, Optimizer, PartialStep, weights_in
from snugfit.spaces import moving, pieces
from snugfit.spaces.extent import Pending
from snugfit.spaces.home import Home, home_of, is_offloaded, load, mapped, over, rows_of, store
from snugfit.spaces.tensor import OffloadedTensor

_SMALL = 1024  # bytes
_PORTABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)  # each of whose kernels the CPU has too


class StateHome(NamedTuple):
    spaces: moving.Spaces
    space: Space
    is_elementwise: bool  # whether the weight can be stepped a few rows at a time

    def new(self, nbytes: int) -> Home:
        return self.spaces.new_home(self.space, nbytes)

    def empty_like(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        """With its strides, since fused kernels pair elements by their order in memory."""
        layout = Layout.of(torch.empty_like(like, dtype=dtype, device="meta"))
        return over(self.new(layout.nbytes), layout, self.spaces.device, OffloadedTensor)


STATE_HOMES: Any = WeakIdKeyDictionary()  # for each weight whose state is offloaded, or is to be once it exists


def replace_state(optimizers: Iterable[Optimizer], weight: Tensor, convert: Callable[[Tensor], Tensor]) -> None:
    """Each tensor of a weight's state, or each part of one that is sharded or quantised."""
    for state in (getattr(each, "state", {}).get(weight, {}) for each in optimizers):
        state.update({key: replace_parts(value, convert) for key, value in state.items() if isinstance(value, Tensor)})


def state_tensors(optimizers: Iterable[Optimizer], weight: Tensor) -> list[Tensor]:
    found: dict[int, Tensor] = {}
    replace_state(optimizers, weight, lambda each: found.setdefault(id(each), each))
    return list(found.values())


def is_weights_own(tensor: Tensor, shape: Sequence[int]) -> bool:
    """Of a tensor in the state of a weight of that shape. A small one may be a counter, or a table that all share."""
    return tensor.numel() > 1 and not tensor.requires_grad and (tensor.shape == shape or tensor.nbytes > _SMALL)


def send_state(optimizers: Iterable[Optimizer], weight: Tensor) -> list[Pending]:
    """What is still on the device, and should not be."""
    if (home := STATE_HOMES.get(weight)) is None:
        return []
    stores: dict[int, tuple[Tensor, Pending]] = {}

    def sent(tensor: Tensor) -> Tensor:
        if is_offloaded(tensor) and not moving.is_in(home.space, tensor):
            moving.send(tensor, home.new(tensor.nbytes))
        if is_offloaded(tensor) or not is_weights_own(tensor, local_shard(weight).shape):
            return tensor
        if id(tensor) not in stores and moving.can_move(tensor, home.spaces.device):
            stores[id(tensor)] = moving.start_sending(tensor, home.new(tensor.nbytes))
        return stores[id(tensor)][0] if id(tensor) in stores else tensor

    replace_state(optimizers, weight, sent)
    return [pending for _, pending in stores.values()]


def wait_for(pendings: Iterable[Pending]) -> None:
    for pending in pendings:
        pending.wait()


class FromHomes(InPlace):
    """It loads what a step needs and stores it afterwards, unless a plan has `lent` it and will see to that."""

    def __init__(self, casts: Mapping[Home, Sequence[torch.dtype]] | None = None) -> None:
        self.lent: dict[Home, Tensor] = {}
        self.planned: set[int] = set()  # the ids of the weights whose new state a plan will send home
        self._casts = casts or {}
        self._ahead: dict[Home, Pending] = {}
        self._behind = defaultdict[Home, list[Pending]](list)

    @contextlib.contextmanager
    def whole(self, optimizer: Optimizer, weights: Sequence[Tensor]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for weight in weights:
                stack.enter_context(self._on_device(optimizer, weight))
            yield

    @contextlib.contextmanager
    def _on_device(self, optimizer: Optimizer, weight: Tensor) -> Iterator[None]:
        shard = local_shard(weight)
        offloaded = {id(each): each for each in (shard, *state_tensors([optimizer], weight)) if is_offloaded(each)}
        own = {key: load(each) for key, each in offloaded.items() if home_of(each) not in self.lent}
        values = {key: own[key].wait() if key in own else self.lent[home_of(each)] for key, each in offloaded.items()}
        shown = {key: each.detach() for key, each in values.items() if key != id(shard)}
        keys = {id(each): key for key, each in shown.items()}

        def taken_back(tensor: Tensor) -> Tensor:
            """One that has been given other `.data` is new state."""
            key = keys.get(id(tensor))
            return offloaded[key] if key and tensor.is_set_to(values[key]) else tensor

        replace_state([optimizer], weight, lambda each: shown.get(id(each), each))
        try:
            with moving.lent(shard, values[id(shard)]) if is_offloaded(shard) else contextlib.nullcontext():
                yield
        finally:
            replace_state([optimizer], weight, taken_back)
        wait_for([store(offloaded[key], values[key]) for key in own])
        offloaded.clear()  # so that new state can take the room of any that it replaces
        wait_for(() if id(weight) in self.planned else send_state([optimizer], weight))

    def take(self, tensor: Tensor, rows: slice) -> Tensor:
        """The next rows are loaded meanwhile. They are never more than these."""
        if not is_offloaded(local := local_shard(tensor)):
            return super().take(tensor, rows)
        count, home = rows.stop - rows.start, home_of(local)
        piece = (self._ahead.pop(home, None) or load(rows_of(local, rows))).wait()
        if rows.stop < len(local):
            self._ahead[home] = load(rows_of(local, slice(rows.stop, rows.stop + count)))
        return piece[:count]

    def put(self, tensor: Tensor, rows: slice, piece: Tensor) -> None:
        if not is_offloaded(local := local_shard(tensor)):
            return super().put(tensor, rows, piece)
        home, values = home_of(local), piece.detach().to(local.dtype).contiguous()
        wait_for(self._behind.pop(home, ()))
        self._behind[home] = moving.store_with_casts(local, values, self._casts.get(home, ()), rows)
        return wait_for(self._behind.pop(home) if rows.stop == len(local) else ())

    def under_way(self) -> list[Pending]:
        return [*self._ahead.values(), *(each for some in self._behind.values() for each in some)]

    def new_state(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        if (home := STATE_HOMES.get(weight)) is None:
            return super().new_state(weight, dtype)
        return sharded_like(weight, home.empty_like(local_shard(weight), dtype))


class OnHost(FromHomes):
    """The step runs on the CPU, on the very memory of homes that are there."""

    def take(self, tensor: Tensor, rows: slice) -> Tensor:
        local = local_shard(tensor).detach()
        return mapped(local)[rows] if is_offloaded(local) else local[rows].cpu()

    def put(self, tensor: Tensor, rows: slice, piece: Tensor) -> None:
        local = local_shard(tensor).detach()
        if is_offloaded(local):
            moving.write_on_host(local, piece.detach(), self._casts.get(home_of(local), ()))
        else:  # it is too small to be offloaded
            local[rows] = piece.detach()

    def copy(self, counter: Tensor) -> Tensor:
        return local_shard(counter).to("cpu", copy=True)

    def counter(self, advanced: Tensor, weight: Tensor, group: Mapping[str, Any]) -> Tensor:
        """Where the optimizer would have made it."""
        return advanced.to(weight.device) if group.get("fused") else advanced


def runs_on_any_device(optimizer: Optimizer) -> bool:
    """Unless it is set up for CUDA graphs, which takes its numbers to be tensors there."""
    groups = optimizer.param_groups if type(optimizer) in _PORTABLE else []
    is_bound = any(
        group.get("capturable") or any(map(torch.is_tensor, (group["lr"], *group.get("betas", ())))) for group in groups
    )
    return bool(groups) and not is_bound


def has_offloaded(optimizers: Iterable[Optimizer]) -> bool:
    trained = (each for each in weights_in(optimizers) if each.requires_grad)
    return any(is_offloaded(local_shard(each)) or each in STATE_HOMES for each in trained)


def step_weight_by_weight(optimizer: Optimizer) -> None:
    """As `optimizer.step()`, with its hooks, on the gradients in `.grad`."""
    before, after = step_hooks(optimizer)
    args, kwargs = (optimizer,), dict[str, Any]()
    for hook in before:
        args, kwargs = hook(optimizer, args, kwargs) or (args, kwargs)
    step = PartialStep(optimizer, args[1:], kwargs, FromHomes())
    gradients = [(weight, weight.grad) for weight in weights_in([optimizer]) if weight.grad is not None]
    with torch.no_grad():
        for weight, gradient in gradients:
            weight.grad = None
            step.update([(weight, gradient)])
        step.finish()
    for weight, gradient in gradients:
        weight.grad = gradient
    for hook in after:
        hook(optimizer, args, kwargs)


@torch.no_grad()
def create_state(optimizer: Optimizer) -> None:
    """For a checkpoint to be loaded into, by a step at a rate of 0. Torch would make all gradients at once for that."""
    if optimizer.state:
        return
    rates = [(group, group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
    try:
        for group, rate in rates:
            group["lr"] = rate * 0
        step = PartialStep(optimizer, access=FromHomes())
        trained = [each for each in weights_in([optimizer]) if each.requires_grad]
        for weight in sorted(trained, key=Tensor.numel, reverse=True):  # while the others' state leaves room
            _step_on_zeros(step, weight)
    finally:
        for group, rate in rates:
            group["lr"] = rate


def _step_on_zeros(step: PartialStep, weight: Tensor) -> None:
    local, home = local_shard(weight), STATE_HOMES.get(weight)
    if not (home and home.is_elementwise and pieces.is_worth_splitting(local)):
        return step.update([(weight, torch.zeros_like(weight))])
    for rows in pieces.row_ranges(local):
        step.update_rows(weight, local.new_zeros(rows.stop - rows.start, *local.shape[1:]), rows.start)
    return None


def load_state_to_homes(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """A hook before `load_state_dict`, which would otherwise put all the state on the device."""
    theirs, ours = ([group["params"] for group in each] for each in (saved["param_groups"], optimizer.param_groups))
    if list(map(len, theirs)) != list(map(len, ours)):  # for which torch has the error
        return saved
    weights = dict(zip(itertools.chain(*theirs), itertools.chain(*ours), strict=True))

    def at_home(weight: Tensor, value: Any) -> Any:
        if type(value) is not Tensor or not is_weights_own(value, weight.shape):
            return value
        dtype = weight.dtype if weight.is_floating_point() else value.dtype  # as torch converts it
        return STATE_HOMES[weight].empty_like(value, dtype).copy_(value)

    state = dict(saved["state"])
    for key, weight in weights.items():
        if weight in STATE_HOMES and key in state:
            optimizer.state.pop(weight, None)  # so that the new can take its room
            state[key] = {name: at_home(weight, value) for name, value in state[key].items()}
    return saved | {"state": state}
