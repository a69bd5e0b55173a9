"""The public entry: what each function checks, and what it hands to the driver."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from snugfit import options
from snugfit.capture.call import BatchDims, Call
from snugfit.capture.calling import Caller, OneDevice, OnPaper
from snugfit.capture.forward_graph import forward_graph
from snugfit.capture.stand_in_kernels import as_on_a_gpu
from snugfit.capture.step_graph import Request
from snugfit.codegen.regions import Boundary, RegionCodeGen, canonical
from snugfit.cost.cluster import Cluster
from snugfit.cost.optimizer import GivenOptimizer
from snugfit.cost.optimizer.instances import optimizers_in
from snugfit.distributed.ranks import Alone, Ranks
from snugfit.driver import Driver, collecting_seldom
from snugfit.offload_options import Offload
from snugfit.report.plan import Plan
from snugfit.runtime.batch import LocalBatch
from snugfit.runtime.dispatch import Dispatcher
from snugfit.runtime.loss import ending_in_loss
from snugfit.runtime.module import CompiledModule, original
from snugfit.runtime.train_step import TrainStep, spec_for
from snugfit.runtime.update import waits_for_norm
from snugfit.sharding.pins import Pin


@collecting_seldom()
def compile(
    model: nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    memory: float | str | None = None,
    mesh: DeviceMesh | None = None,
    forward: Callable[..., Any] | None = None,
    optimizer: GivenOptimizer | None = torch.optim.AdamW,
    offload: Offload = None,
    backend: str | None = None,
    batch_dims: BatchDims | None = None,
    batch: str | None = None,
    pin: Pin | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
) -> CompiledModule:
    """Return a module that trains like `model`, as fast as was found possible within `memory`.

    Args:
        model: Any module, built or lazy. The result shares its parameters, which on a mesh become DTensors.
        args: The positional arguments of one example call, as this rank will make it. Smaller inputs reuse its plan.
        kwargs: Its keyword arguments.
        memory: Bytes for each device, as a number or as text such as "24GiB". By default, what is usable.
        mesh: A device mesh of any rank. Each rank passes its own rows, and the model sees the global batch.
        forward: `forward(model, *args, **kwargs)` is compiled in place of `model(*args, **kwargs)`.
        optimizer: An optimizer, several, or a function from parameters to those. A copy is stepped, to size it.
        offload: Where tensors may go. By default a GPU's go to the host's memory. A folder adds files there, and False
            keeps all on the device. Activations and frozen weights may go, and with `train_step` all kinds.
        backend: "inductor" or "eager". By default Inductor, where its toolchain is present.
        batch_dims: On a mesh, each input's batch dim where that is not 0, or None for an input that all ranks share.
        batch: "global" says that a model which picks rows by their position means those of the global batch.
        pin: Patterns of parameter names, each with the DTensor placements that those weights must have.
        plan: An earlier plan, or the path of a saved one, to use in place of a search.

    Raises:
        BudgetError: No plan fits. Nothing has been changed, and `.minimum` is a budget that does fit.
        CaptureError: The model does something that cannot be reproduced faithfully.
        OffloadError: The host's memory or the folder did not take the tensors.
        PlanError: `plan` is damaged, or is for another model or mesh.
        RankMismatchError: The ranks disagree about the model, the options or the call.
    """
    given = options.Given(memory, forward, optimizer, backend, batch_dims, pin, plan, batch, offload)
    dispatcher, call = _dispatcher(model, args, kwargs, mesh, given, forward or _plain_forward)
    dispatcher.prepare(call)
    return CompiledModule(dispatcher)


@collecting_seldom()
def train_step(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    memory: float | str | None = None,
    mesh: DeviceMesh | None = None,
    forward: Callable[..., Any] | None = None,
    max_grad_norm: float | None = None,
    scaler: torch.amp.GradScaler | None = None,
    offload: Offload = None,
    backend: str | None = None,
    batch_dims: BatchDims | None = None,
    batch: str | None = None,
    pin: Pin | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
) -> TrainStep:
    """Return a function that trains on one batch within `memory`, with no need for all gradients to exist at once.

    A call equals `loss.backward(); clip_grad_norm_(); optimizer.step(); optimizer.zero_grad()`. The other arguments
    and the errors are those of `compile`.

    Args:
        optimizer: Your own, or a list of them. Together they must have all the model's trainable parameters.
        forward: It returns the loss, or a tuple or dict that begins with it. By default it is the model's.
        max_grad_norm: The gradients are scaled down to this total 2-norm.
        scaler: For float16. The step scales the loss, skips an update that is not finite, and updates the scaler.
    """
    optimizers = optimizers_in(optimizer)

    def check(peers: Ranks | Alone) -> None:
        if not optimizers:
            raise TypeError(
                "optimizer must be an optimizer or a list of them, such as torch.optim.AdamW(model.parameters()), "
                f"not {getattr(optimizer, '__name__', type(optimizer).__name__)}"
            )
        options.check_clipping(max_grad_norm, scaler)
        peers.require_same("max_grad_norm and scaler", (max_grad_norm, bool(scaler and scaler.is_enabled())))

    given = options.Given(memory, forward, optimizers or None, backend, batch_dims, pin, plan, batch, offload)
    to_loss = functools.partial(ending_in_loss, forward or _plain_forward)
    dispatcher, call = _dispatcher(model, args, kwargs, mesh, given, to_loss, check)
    return TrainStep(dispatcher, optimizers, max_grad_norm, scaler, call)


@collecting_seldom()
def plan(
    model: nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    memory: float | str | None = None,
    cluster: Cluster | None = None,
    forward: Callable[..., Any] | None = None,
    optimizer: GivenOptimizer | None = torch.optim.AdamW,
    batch_dims: BatchDims | None = None,
    batch: str | None = None,
    pin: Pin | None = None,
    offload: Offload = None,
    train_step: bool = False,
    max_grad_norm: float | None = None,
    scaler: torch.amp.GradScaler | None = None,
) -> Plan:
    """Run the search of `compile`, without building a weight, running its kernels or starting a process group.

    The example is one rank's call, and `memory` may be more than this machine has. Kernels' workspace is estimated,
    where `compile` measures it. With `train_step` it is that function's search, and takes its last two options.
    """
    options.check_clipping(max_grad_norm, scaler)
    if (max_grad_norm or scaler) and not train_step:
        raise ValueError("max_grad_norm and scaler are options of a whole training step, so pass train_step=True")
    options.check_model(model)
    model, call = original(model), options.example_call(args, kwargs)
    given = options.Given(memory, forward, optimizer, None, batch_dims, pin, None, batch, offload)
    chosen = options.on_paper(model, call, cluster, given)
    shapes, dims, rows = call.shapes, None, 1
    if chosen.cluster.shape:
        own = LocalBatch.of(call, chosen.batch_dims)
        own.check_rows([own.rows])
        shapes, dims, rows = own.with_rows(own.rows * chosen.cluster.size), own.dims, own.rows
    forward, update = (
        forward or _plain_forward,
        spec_for(optimizer, model, waits_for_norm(max_grad_norm, scaler)) if train_step else None,
    )
    caller = Caller(model, functools.partial(ending_in_loss, forward) if train_step else forward)
    is_absent = chosen.cluster.device.type != options.device_of(model.parameters(), call.form).type
    with as_on_a_gpu() if is_absent else contextlib.nullcontext():
        take, tape = caller.rehearse(call, shapes, dims, OneDevice() if dims is None else OnPaper())
    take.abandon()
    request = Request(model, caller.state, call.form, shapes, tape, dims, for_absent_gpu=is_absent, update=update)
    return Driver(chosen, Alone()).plan(request, rows)


def trace(model: nn.Module, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> fx.GraphModule:
    """Return the model's forward pass, for calls like the example, as a graph that shares the model's parameters.

    No values are read, so the model and the inputs may be on `meta`. Each node's `meta` has its "module", its "source"
    line and its "checkpoint" region, and the generated code runs each region through checkpointing.
    """
    options.check_module(model)
    model = original(model)
    signature = inspect.signature(model.forward)
    options.example_call(args, kwargs)
    call = Call.of(*canonical(signature, args, kwargs or {}))
    call = call._replace(form=options.off_meta(call.form, model))
    graph, structure, selective = forward_graph(model, _plain_forward, call)
    graph.set_codegen(RegionCodeGen(Boundary(signature, call.form, call.shapes, structure), selective))
    return fx.GraphModule(model, graph)


def _dispatcher(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    mesh: DeviceMesh | None,
    given: options.Given,
    forward: Callable[..., Any],
    check: Callable[[Ranks | Alone], None] = lambda _: None,
) -> tuple[Dispatcher, Call]:
    """And the example's call. What fails on one rank, in `check` too, fails on all."""
    ranks = None if mesh is None else Ranks(mesh)
    peers = ranks or Alone()
    with peers.failing_together():
        peers.require_same_mesh()
        options.check_model(model)
        check(peers)
        model, call = original(model), options.example_call(args, kwargs)
        chosen = options.resolve(model, call, peers, given)
    return Dispatcher(model, forward, ranks, chosen.batch_dims, Driver(chosen, peers)), call


def _plain_forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)
