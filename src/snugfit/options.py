"""The options of `compile`, checked, completed with their defaults, and agreed between ranks."""

import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from snugfit import _torch, lazy, offload_options
from snugfit._torch import inductor
from snugfit.capture.call import BatchDims, Call, CallForm
from snugfit.cost import allocator
from snugfit.cost.cluster import Cluster
from snugfit.cost.device import Device
from snugfit.cost.host import usable_host_memory
from snugfit.cost.optimizer import GivenOptimizer, is_optimizer
from snugfit.distributed import machine
from snugfit.distributed.ranks import Alone, Ranks
from snugfit.escaping import printable
from snugfit.ir.placements import WeightDims
from snugfit.offload_options import Offload
from snugfit.report.plan import Plan
from snugfit.report.record import Record
from snugfit.sharding.pins import Pin, pinned
from snugfit.spaces.home import is_offloaded
from snugfit.storage.files import digest
from snugfit.units import parse_bytes

BACKENDS = ("inductor", "eager")


class Given(NamedTuple):
    """As the user wrote them."""

    memory: float | str | None
    forward: Callable[..., Any] | None
    optimizer: GivenOptimizer | None
    backend: str | None
    batch_dims: BatchDims | None
    pin: Pin | None
    plan: Plan | str | os.PathLike[str] | None
    batch: str | None
    offload: Offload


@dataclass(frozen=True)
class Options:
    asked: int | None  # the budget as given
    budget: int  # and no more than is usable
    usable: int
    forward: Callable[..., Any] | None
    optimizer: GivenOptimizer | None
    backend: str
    batch_dims: BatchDims
    batch: str | None  # "global", or None if the user has not said
    pins: Mapping[str, WeightDims]
    record: Record | None  # of a saved plan
    cluster: Cluster  # without a mesh, one of no axes
    allowance: allocator.Allowance  # for fragmentation
    spaces: offload_options.Offloading  # where tensors may go
    measuring: bool = True  # whether kernels may be run and compiled

    @property
    def fusing(self) -> bool:
        return self.backend == "inductor"

    @property
    def room(self) -> int:
        """What the budget leaves for tensors."""
        return self.allowance.room_in(self.budget)


def check_module(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def off_meta(form: CallForm, model: nn.Module) -> CallForm:
    """An example on `meta` stands for one on the model's device."""
    device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), torch.device("cpu"))
    inputs = (each._replace(device=device) if each.device.type == "meta" else each for each in form.inputs)
    return form._replace(inputs=tuple(inputs))


def check_model(model: nn.Module) -> None:
    check_module(model)
    if lazy.is_lazy(torch.ones(1)):
        raise ValueError("compile builds the model's weights, so call it after the LazyInitContext and not inside")
    for name, parameter in model.named_parameters():
        problem = f"{printable(name)} has no values yet"
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{problem}. Call the model once, so that its nn.Lazy layers take shape")
        if parameter.is_meta:
            raise ValueError(f"{problem}. Build the model in a LazyInitContext, in place of on meta")


def example_call(args: Any, kwargs: Any) -> Call:
    if not isinstance(args, tuple | list):
        hint = "kwargs=batch" if isinstance(args, Mapping) else "args=(x,)"
        raise TypeError(
            f"args must be a tuple of the call's positional arguments, not {type(args).__name__}: write {hint}"
        )
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict of the call's keyword arguments, not {type(kwargs).__name__}")
    return Call.of(args, kwargs or {})


def device_of(parameters: Iterable[torch.Tensor], form: CallForm) -> torch.device:
    """Where the step runs. Stray scalars may sit on the CPU beside a model on a GPU."""
    devices = {parameter.device for parameter in parameters} | {each.device for each in form.inputs}
    accelerators = devices - {torch.device("cpu")}
    if len(accelerators) > 1:
        raise ValueError(f"the model and its inputs must be on one device, and are on {sorted(map(str, devices))}")
    return accelerators.pop() if accelerators else torch.device("cpu")


def resolve(model: nn.Module, call: Call, ranks: Ranks | Alone, given: Given) -> Options:
    device = device_of(model.parameters(), call.form)
    if Device.nominal(device).type == "cuda":
        allocator.use_expandable_segments()
    found = _agreed(model, call, ranks, given, ranks.shape)
    # Timing kernels takes memory. Only what the gradients will need anyway is sure to be within the budget.
    room = sum(each.nbytes for each in model.parameters() if each.requires_grad and each.grad is None) // ranks.size
    cluster = machine.figures(device, ranks, room, found.fusing)
    return replace(found, cluster=cluster, spaces=offload_options.here(given.offload, cluster.device, ranks))


def on_paper(model: nn.Module, call: Call, cluster: Cluster | None, given: Given) -> Options:
    if not isinstance(cluster, Cluster | None):
        raise TypeError(f"cluster must be a snugfit.Cluster, not {type(cluster).__name__}")
    found = _agreed(model, call, Alone(), given, cluster.shape if cluster else ())
    if cluster and cluster.device.type == "cuda":
        usable = cluster.device.usable
        return replace(
            found,
            backend="inductor",
            usable=usable,
            budget=min(found.asked or usable, usable),
            cluster=cluster,
            allowance=allocator.EXPANDABLE,
            spaces=offload_options.on_paper(given.offload, cluster),
            measuring=False,
        )
    is_here = cluster is None
    cluster = cluster or machine.figures(device_of(model.parameters(), call.form), Alone(), 0, found.fusing)
    allowance = allocator.EXPANDABLE if cluster.device.type == "cuda" else allocator.Allowance()
    spaces = offload_options.on_paper(given.offload, cluster, is_here)
    budget = found.asked or found.usable
    return replace(found, budget=budget, cluster=cluster, allowance=allowance, spaces=spaces, measuring=False)


def _agreed(model: nn.Module, call: Call, ranks: Ranks | Alone, given: Given, shape: tuple[int, ...]) -> Options:
    _check(model, call, ranks, given)
    saved = given.plan if isinstance(given.plan, Plan | None) else Plan.load(given.plan)
    asked = parse_bytes(given.memory) if given.memory is not None else saved.budget if saved else None
    pins, device = pinned(model, given.pin, len(shape)), device_of(model.parameters(), call.form)
    cluster = Cluster(shape, Device.nominal(device))
    if saved:
        saved.record.check(model, shape)
    wants_eager = (given.backend or (saved and saved.backend)) == "eager"
    has_toolchain = not wants_eager and inductor.has_toolchain(device.type)
    if given.backend == "inductor" and not has_toolchain:
        needed = "a C++ compiler" if device.type == "cpu" else "Triton"
        raise ValueError(f"backend='inductor' needs {needed}, and none was found. Install it, or use backend='eager'")
    said = {
        "memory": asked,
        "backend": given.backend,
        "batch_dims": given.batch_dims,
        "batch": given.batch,
        "offload": "a folder" if given.offload else given.offload,
        "pin": pins,
        "plan": saved and digest([repr(saved.record)]),
    }
    ranks.require_same("the options of compile", [f"{name}={value!r}" for name, value in said.items()])
    held = [
        _torch.local_shard(tensor)
        for tensor in (*model.parameters(), *model.buffers(), *call.tensors)
        if not (lazy.is_lazy(tensor) or is_offloaded(_torch.local_shard(tensor)))
    ]
    usables, allowances = zip(*ranks.gather((_usable(device, held), allocator.allowance(device, held))), strict=True)
    usable = min(usables)
    return Options(
        asked=asked,
        budget=min(asked or usable, usable),
        usable=usable,
        forward=given.forward,
        optimizer=given.optimizer,
        backend="inductor" if all(ranks.gather(has_toolchain)) else "eager",
        batch_dims=given.batch_dims or {},
        batch=given.batch,
        pins=pins,
        record=saved.record if saved else None,
        cluster=cluster,
        allowance=allocator.Allowance(*map(max, zip(*allowances, strict=True))),
        spaces=offload_options.Offloading(),
    )


def _usable(device: torch.device, held: list[torch.Tensor]) -> int:
    """This process's share of the free memory, and what the step's own tensors already take."""
    if device.type == "cuda":
        free = allocator.usable_gpu_memory(device, held)
    else:
        free = usable_host_memory(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return free + sum(tensor.nbytes for tensor in held)


def check_clipping(max_grad_norm: object, scaler: object) -> None:
    if isinstance(max_grad_norm, bool) or not isinstance(max_grad_norm, numbers.Real | None):
        raise TypeError(f"max_grad_norm must be a number or None, not {type(max_grad_norm).__name__}")
    if max_grad_norm is not None and not float(max_grad_norm) > 0:
        raise ValueError(f"max_grad_norm must be above 0, not {max_grad_norm}. For no clipping, pass None")
    if not isinstance(scaler, torch.amp.GradScaler | None):
        raise TypeError(f"scaler must be a torch.amp.GradScaler, not {type(scaler).__name__}")


def _check(model: nn.Module, call: Call, ranks: Ranks | Alone, given: Given) -> None:
    _, forward, optimizer, backend, batch_dims, pin, plan, batch, offload = given
    offload_options.check(offload)
    if not isinstance(batch, str | None):
        raise TypeError(f"batch must be 'global' or None, not {type(batch).__name__}. An example goes in kwargs")
    if batch not in (None, "global"):
        reason = "is not available yet" if batch == "local" else "has no meaning"
        raise ValueError(f"batch={batch!r} {reason}. Pass 'global' or None")
    if not isinstance(plan, Plan | str | os.PathLike | None):
        raise TypeError(f"plan must be a Plan or the path of a saved one, not {type(plan).__name__}")
    if plan and pin:
        raise ValueError("a saved plan places every weight itself, so give either plan or pin")
    if forward is not None and not callable(forward):
        raise TypeError(f"forward must be a function of the model and its inputs, not {type(forward).__name__}")
    if optimizer is not None and not is_optimizer(optimizer):
        raise TypeError(
            "optimizer must be an optimizer, a list of them, or a function that makes them from parameters, "
            f"not {type(optimizer).__name__}"
        )
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS} or None, not {backend!r}")
    if not isinstance(batch_dims, Mapping | None):
        raise TypeError(f"batch_dims must map an input's name or position to a dim, not be {type(batch_dims).__name__}")
    known = [key for key, _, _ in call.form.arguments]
    for key, dim in (batch_dims or {}).items():
        if key not in known or not isinstance(dim, int | None):
            raise ValueError(f"batch_dims has {key!r}: {dim!r}, but it maps one of the inputs {known} to a dim or None")
    sharded = [name for name, parameter in model.named_parameters() if _torch.local_shard(parameter) is not parameter]
    if sharded and isinstance(ranks, Alone):
        raise ValueError(f"{printable(sharded[0])} is sharded over a mesh, so compile needs that mesh as mesh=")
