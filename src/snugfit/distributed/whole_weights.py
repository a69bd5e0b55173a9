"""Plain, whole weights from a sharded model, without any device holding more than its budget allows."""

import contextlib
import errno
import itertools
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from snugfit import _torch
from snugfit._torch.arguments import substitute, written_tensors
from snugfit.distributed import replicas
from snugfit.distributed.ranks import Occasion, Ranks
from snugfit.distributed.shard_spec import ShardSpec
from snugfit.errors import BudgetError, PlanError, RankLostError, RankMismatchError
from snugfit.spaces.home import home_of, is_offloaded
from snugfit.units import format_bytes

_FOR_WEIGHTS = 0.75  # of the room. The rest is for the caller's activations
_ALIGNMENT = 64
_NOTHING = -1
_CHANGED = "weights cannot be changed inside gathered(), where most are copies. Change them before it, on all ranks"


@torch.no_grad()
def full_state_dict(model: nn.Module, ranks: Ranks | None, scratch: str | os.PathLike[str] | None) -> dict[str, Tensor]:
    """Tied weights stay one tensor."""
    state = model.state_dict(keep_vars=True)
    distinct = {id(value): value for value in state.values()}
    sharded = {key: value for key, value in distinct.items() if isinstance(value, DTensor)}
    wholes: dict[int, Tensor] = {}
    if ranks:
        with ranks.detector.in_step():
            ranks.exchange([], Occasion.GATHERING_WEIGHTS)
            with ranks.failing_together():
                if ranks.rank == 0:
                    wholes = dict(zip(sharded, _backed_by_a_file(list(sharded.values()), scratch), strict=True))
            gatherer = Gatherer(sharded.values(), ranks)
            for key, weight in sharded.items():
                gatherer.fill(wholes.get(key), weight)
        if ranks.rank:
            return {}
    offloaded = {key: value for key, value in distinct.items() if is_offloaded(value)}
    for (key, value), whole in zip(
        offloaded.items(), _backed_by_a_file(list(offloaded.values()), scratch), strict=True
    ):
        wholes[key] = whole.copy_(value)
    plain = {key: wholes.get(key, value) for key, value in distinct.items()}
    on_cpu = {key: value.detach().cpu() if isinstance(value, Tensor) else value for key, value in plain.items()}
    return {name: on_cpu[id(value)] for name, value in state.items()}


@contextlib.contextmanager
def gathered(model: nn.Module, ranks: Ranks, budget: int, held: int) -> Iterator[None]:
    """As many weights as fit beside the `held` bytes stay whole. Each of the others is gathered for each op."""
    with ranks.detector.in_step():
        plain, on_demand = _gather_what_fits(model, ranks, budget, held)
    with _replaced(model, plain), on_demand.serving() if on_demand.numbers else contextlib.nullcontext():
        yield


def _gather_what_fits(model: nn.Module, ranks: Ranks, budget: int, held: int) -> tuple[dict[int, Tensor], "_OnDemand"]:
    ranks.exchange([], Occasion.GATHERING_WEIGHTS)
    weights = [weight for weight in model.parameters() if isinstance(weight, DTensor)]
    sharded = sorted((each for each in weights if set(ShardSpec.of(each).dims) - {None}), key=lambda each: each.nbytes)
    sizes = [each.nbytes for each in sharded]
    in_transit = ranks.largest(max((each.nbytes + _torch.local_shard(each).nbytes for each in sharded), default=0))
    if held + in_transit > budget:
        needed = held + in_transit
        raise BudgetError(f"gathering needs {format_bytes(needed)}, and the budget is {format_bytes(budget)}", needed)
    room = _FOR_WEIGHTS * (budget - held - in_transit)
    staying = sum(total <= room for total in itertools.accumulate(sizes))
    gatherer = Gatherer(sharded, ranks)
    on_demand = _OnDemand(sharded[staying:], gatherer)
    plain = {id(each): _torch.local_shard(each) for each in weights if id(each) not in on_demand.numbers}
    plain |= {id(each): gatherer.whole(each) for each in sharded[:staying]}
    return plain, on_demand


class _OnDemand(_torch.TorchDispatchMode):
    """Gathers a weight for each op. Ranks may run different ops, so each serves the others until all are done."""

    def __init__(self, weights: Sequence[DTensor], gatherer: "Gatherer") -> None:
        super().__init__()
        self._weights, self._gatherer = weights, gatherer
        self.numbers = {id(weight): number for number, weight in enumerate(weights)}
        self._copies: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        in_step = True
        try:
            with self:
                yield
        except (RankLostError, RankMismatchError):
            in_step = False
            raise
        finally:
            while in_step and self._round(_NOTHING):
                pass

    def __torch_dispatch__(self, op: _torch.OpOverload, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def plain(tensor: DTensor) -> Tensor:
            number = self.numbers.get(id(tensor))
            if number is None:
                return tensor
            whole = self._round(number)[number]
            assert whole is not None
            self._copies.add(whole.untyped_storage())
            return whole

        args, kwargs = substitute(DTensor, plain, (args, kwargs or {}))
        written = (each for each in written_tensors(op, args, kwargs) if each.layout == torch.strided)
        if any(each.untyped_storage() in self._copies for each in written):
            raise PlanError(_CHANGED)
        return op(*args, **kwargs)

    def _round(self, wanted: int) -> dict[int, Tensor | None]:
        heard = self._gatherer.ranks.exchange([wanted], Occasion.GATHERING_WEIGHTS)
        wholes: dict[int, Tensor | None] = dict.fromkeys(sorted({number for (number,) in heard} - {_NOTHING}))
        for number in wholes:
            if number == wanted:
                wholes[number] = self._gatherer.whole(self._weights[number])
            else:
                self._gatherer.fill(None, self._weights[number])
        return wholes


class Gatherer:
    """Moves weights a piece at a time, all through one buffer."""

    def __init__(self, weights: Iterable[DTensor], ranks: Ranks) -> None:
        self.ranks = ranks
        largest = max((ShardSpec.of(each).most_entries(each.shape) * each.itemsize for each in weights), default=0)
        self._buffer = torch.empty(largest, dtype=torch.uint8, device=ranks.device)

    def whole(self, weight: DTensor) -> Tensor:
        self.fill(whole := _torch.local_shard(weight).new_empty(weight.shape), weight)
        return whole

    def fill(self, whole: Tensor | None, weight: DTensor) -> None:
        """A rank that gives no tensor only contributes its piece."""
        for entries, piece in self.pieces(weight):
            if whole is not None:
                whole[tuple(entries)] = piece

    def pieces(self, weight: DTensor) -> Iterator[tuple[list[slice], Tensor]]:
        """Each rank's shard, with the entries that it holds. The next one overwrites it."""
        spec, shape = ShardSpec.of(weight), weight.device_mesh.shape
        for coordinate in np.ndindex(*(1 if dim is None else n for dim, n in zip(spec.dims, shape, strict=True))):
            entries, source = spec.entries(weight.shape, coordinate), int(np.ravel_multi_index(coordinate, shape))
            sizes = [each.stop - each.start for each in entries]
            if 0 in sizes:
                continue
            free = self._buffer[: math.prod(sizes) * weight.itemsize].view(weight.dtype).view(sizes)
            own = _torch.local_shard(weight).detach()
            yield entries, self.ranks.broadcast(_sendable(own, free) if source == self.ranks.rank else free, source)


def _sendable(own: Tensor, free: Tensor) -> Tensor:
    return free.copy_(own) if is_offloaded(own) else own.to(free.device)


def _backed_by_a_file(weights: Sequence[Tensor], folder: str | os.PathLike[str] | None) -> list[Tensor]:
    """Empty tensors like the weights, which can be paged out, since a model may be larger than the host's memory."""
    if not weights:
        return []
    starts = list(itertools.accumulate((-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in weights), initial=0))
    folder = folder or tempfile.gettempdir()
    if shutil.disk_usage(folder).free < starts[-1]:  # writing to a mapping on a full disk would end the process
        raise OSError(errno.ENOSPC, f"No room for {format_bytes(starts[-1])} of gathered weights", os.fspath(folder))
    with tempfile.TemporaryFile(dir=folder) as file:
        memory = np.memmap(file, np.uint8, "w+", shape=starts[-1] + 1)
    return [
        torch.from_numpy(memory[start : start + each.nbytes]).view(each.dtype).view(each.shape)
        for start, each in zip(starts, weights, strict=False)
    ]


def _fingerprint(weight: Tensor) -> int:
    return home_of(weight).writes if is_offloaded(weight) else replicas.digest([weight])


@contextlib.contextmanager
def _replaced(model: nn.Module, plain: dict[int, Tensor]) -> Iterator[None]:
    registries = [_torch.registries(module)[0] for module in model.modules()]
    originals = [dict(registry) for registry in registries]
    stand_ins = {key: nn.Parameter(tensor.detach(), requires_grad=False) for key, tensor in plain.items()}
    before = list(map(_fingerprint, stand_ins.values()))
    try:
        for registry in registries:
            registry |= {name: stand_ins[id(each)] for name, each in registry.items() if id(each) in stand_ins}
        yield
        if before != list(map(_fingerprint, stand_ins.values())):
            raise PlanError(_CHANGED)
    finally:
        for registry, original in zip(registries, originals, strict=True):
            registry |= original
