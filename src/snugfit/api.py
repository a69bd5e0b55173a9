"""The public entry, and the pipeline behind it: capture, shard, chunk, schedule, emit, load."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn
from torch.distributed.device_mesh import DeviceMesh

from snugfit import options
from snugfit.capture.call import BatchDims, Call
from snugfit.capture.decompositions import decompositions, exact_decompositions
from snugfit.capture.forward_graph import forward_graph
from snugfit.capture.pipeline import Request, capture, record_forward
from snugfit.capture.state import ModelState
from snugfit.cost.kernels import Costs
from snugfit.cost.optimizer import MakeOptimizer
from snugfit.cost.resident import resident_memory
from snugfit.emit.program import generate
from snugfit.emit.regions import Boundary, RegionCodeGen, canonical
from snugfit.emit.workspace import Workspaces
from snugfit.lazy import LazyInitContext
from snugfit.report import summary
from snugfit.report.plan import Plan
from snugfit.runtime.dispatch import Dispatcher
from snugfit.runtime.module import CompiledModule, original
from snugfit.runtime.program import Program
from snugfit.runtime.ranks import Alone, Ranks
from snugfit.runtime.routine import load
from snugfit.search.choice import Judge
from snugfit.search.chunking import chunked
from snugfit.search.frontier import find_frontier
from snugfit.search.rewrites import add_embedding_gradients_in_place, enforce_layouts, tune_products
from snugfit.search.scheduling import Scheduler
from snugfit.search.sharding import sharded


def compile(
    model: nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    memory: float | str | None = None,
    mesh: DeviceMesh | None = None,
    forward: Callable[..., Any] | None = None,
    optimizer: MakeOptimizer | None = torch.optim.AdamW,
    backend: str | None = None,
    batch_dims: BatchDims | None = None,
) -> CompiledModule:
    """Return a module that trains like `model`, as fast as was found possible within `memory`.

    Args:
        model: Any module, built or lazy. The result shares its parameters, which on a mesh become DTensors.
        args: The positional arguments of one example call, as this rank will make it. Smaller inputs reuse its plan.
        kwargs: Its keyword arguments.
        memory: Bytes for each device, as a number or as text such as "24GiB". By default, what is usable.
        mesh: A 1-D device mesh. Each rank passes its own rows, and the model sees the global batch.
        forward: `forward(model, *args, **kwargs)` is compiled in place of `model(*args, **kwargs)`.
        optimizer: Makes an optimizer from parameters. It is used only to size the state and temporaries.
        backend: "inductor" or "eager". By default Inductor, where its toolchain is present.
        batch_dims: On a mesh, each input's batch dim where that is not 0, or None for an input that all ranks share.

    Raises:
        BudgetError: No plan fits. Nothing has been changed, and `.minimum` is a budget that does fit.
        CaptureError: The model does something that cannot be reproduced faithfully.
        RankMismatchError: The ranks disagree about the model, the options or the call.
    """
    ranks = None if mesh is None else Ranks(mesh)
    peers = ranks or Alone()
    with peers.failing_together():
        options.check_model(model)
        model, call = original(model), options.example_call(args, kwargs)
    chosen = options.resolve(model, call, peers, memory, forward, optimizer, backend, batch_dims)
    pipeline = _Pipeline(chosen, peers)
    dispatcher = Dispatcher(model, forward or _plain_forward, ranks, chosen.batch_dims, pipeline.build)
    if ranks:
        from snugfit.runtime import shards  # importing DTensor takes a second

        with ranks.failing_together():
            shards.check_distributable(model, ranks)
    dispatcher.match(call)
    if ranks:
        shards.distribute(model, ranks)
    else:
        LazyInitContext.materialize(model)
    dispatcher.read_model()
    return CompiledModule(dispatcher)


def plan(
    model: nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    memory: float | str | None = None,
    forward: Callable[..., Any] | None = None,
    optimizer: MakeOptimizer | None = torch.optim.AdamW,
) -> Plan:
    """Run the search of `compile` for one device, without building a weight or running a kernel.

    `memory` may be more than this machine has. Kernels' workspace is estimated, where `compile` measures it.
    """
    options.check_model(model)
    model, call = original(model), options.example_call(args, kwargs)
    chosen = options.resolve(model, call, Alone(), memory, forward, optimizer, None, None).on_paper()
    forward = forward or _plain_forward
    request = Request(model, forward, ModelState(model, forward), call.form, call.shapes)
    return _Pipeline(chosen, Alone()).build(request, rows=0).plan


def trace(model: nn.Module, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> fx.GraphModule:
    """Return the model's forward pass, for calls like the example, as a graph that shares the model's parameters.

    No values are read, so the model and the inputs may be on `meta`. Each node's `meta` has its "module", its "source"
    line and its "checkpoint" region, and the generated code runs each region through checkpointing.
    """
    options.check_module(model)
    model = original(model)
    signature = inspect.signature(model.forward)
    options.example_call(args, kwargs)
    with torch.enable_grad():
        call = Call.of(*canonical(signature, args, kwargs or {}))
    request = Request(
        model, _plain_forward, ModelState(model, _plain_forward), options.off_meta(call.form, model), call.shapes
    )
    recording = record_forward(request, exact_decompositions())
    graph = forward_graph(recording)
    graph.set_codegen(
        RegionCodeGen(Boundary(signature, call.form, call.shapes, recording.structure), recording.selective)
    )
    return fx.GraphModule(model, graph)


def _plain_forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


@dataclass
class _Pipeline:
    """Makes a program for each new kind of call. All ranks go through it together."""

    options: options.Options
    ranks: Ranks | Alone
    trained: set[str] = field(default_factory=set)  # a weight that is frozen later keeps its optimizer state

    def build(self, request: Request, rows: int) -> Program:
        given, ranks, parameters = self.options, self.ranks, request.state.parameters
        fusing, on_mesh = given.backend == "inductor", request.batch_dims is not None
        device = options.device_of(parameters.values(), request.form)
        self.trained |= {name for name, parameter in parameters.items() if parameter.requires_grad}

        with ranks.failing_together():
            captured = capture(request, decompositions(on_mesh=on_mesh, eager_draws=not fusing))
            step = captured.step
            if request.batch_dims is not None:
                step = sharded(step, request.batch_dims, ranks.size, rows, dims_given=bool(given.batch_dims))
            costs = Costs(given.figures, step.sizes, ranks.size)
            resident = resident_memory(step, costs, request.form, self.trained, given.optimizer)
        ranks.require_same("what their models compute", captured.step.outline(), "All need one model, mode and flags")
        resident = max(ranks.gather(resident), key=lambda each: each.always)

        add_embedding_gradients_in_place(step)
        variants = [variant for variant in (step, chunked(step)) if variant]
        for variant in variants:
            enforce_layouts(variant.graph, variant.sizes)
            if fusing:
                tune_products(variant.graph, variant.sizes)
        frontier = find_frontier([Scheduler(variant.graph, costs, fusing) for variant in variants], resident)

        workspaces = Workspaces(device, parameters.values(), given.usable)
        accounts = (workspaces.quick, workspaces.exact) if given.measuring else ()
        choices = Judge(resident, accounts, ranks.largest).choose(given.budget, frontier)
        if choices.accumulating.needs > given.budget:
            raise summary.refusal(choices.accumulating, given.budget, given.asked, given.forward is not None)

        source = generate(choices.schedules(), step.sizes, device, on_mesh)
        placements = {name: ranks.placements(parameter.shape) for name, parameter in parameters.items()}
        plan = summary.plan_of(choices, source, captured.step.sizes, placements, given.budget, given.backend)
        return Program(plan, captured, device, rows, *load(source, choices, device), frontier.accumulating[0].peak)
