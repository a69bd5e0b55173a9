"""Gets the runtime a program for each new kind of call: from the disk cache or else the compiler, and then loaded.

The compiler is imported only when it is needed, so that a warm start does not wait for it.
"""

import contextlib
import functools
import gc
from collections.abc import Iterator
from dataclasses import dataclass, replace

from snugfit import lazy, progress
from snugfit._torch import inductor
from snugfit.cache.store import PlanStore
from snugfit.capture.step_graph import Request
from snugfit.cost.optimizer.instances import optimizers_in
from snugfit.distributed.ranks import Alone, Ranks
from snugfit.distributed.transport import Axes
from snugfit.executable import Executable, OutputSplits
from snugfit.job import Job, WeightLayout
from snugfit.options import Options
from snugfit.report.plan import Plan
from snugfit.runtime import blas
from snugfit.runtime.program import Program, load
from snugfit.runtime.residence import Residence
from snugfit.spaces.moving import Spaces
from snugfit.units import format_bytes

_SURELY_FUSED = 1 << 16  # elements in a tensor


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """Graphs are millions of objects that stay alive, which Python's collector would walk again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(500_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@dataclass
class Driver:
    options: Options
    ranks: Ranks | Alone
    trained: frozenset[str] = frozenset()
    is_first: bool = True
    residence: Residence | None = None

    def plan(self, request: Request, rows: int) -> Plan:
        job = self._job(request, rows)
        return _with_plan_for(job, _compile(job, self.ranks)).plan

    @collecting_seldom()
    def program(self, request: Request, rows: int) -> Program:
        """Also builds a lazy model, and lays the weights out as the plan wants them."""
        job, ranks, axes = self._job(request, rows), self.ranks, None
        blas.make_room(job.device)
        residence, parameters = self._residence(job), request.state.parameters
        if isinstance(ranks, Alone):
            executable = self._executable(replace(job, homes=residence.homes(parameters)))
            residence.reserve(executable.footprint, parameters)
            residence.settle(executable.footprint.homes, parameters)
            if self.is_first:
                lazy.LazyInitContext.materialize(request.model)
        else:
            from snugfit.distributed import shards  # importing DTensor takes a second

            with ranks.failing_together():
                held = shards.held(request.model, ranks)
                layout, homes = held and WeightLayout(tuple(held.mesh.shape), held.dims), residence.homes(parameters)
                executable = self._executable(replace(job, held=layout, homes=ranks.gather(homes)[0]))
            with ranks.failing_together():
                residence.reserve(executable.footprint, parameters)
            homes = executable.footprint.homes
            shape, dims = executable.plan.mesh_shape, executable.plan.record.layouts
            is_alike = held and tuple(held.mesh.shape) == shape != ranks.shape
            mesh = held.mesh if held and (is_alike or not self.is_first) else ranks.arranged(shape)
            if self.is_first or not held or held.dims != dims:
                shards.distribute(request.model, ranks, mesh, dims, functools.partial(residence.send, homes))
            with ranks.failing_together():
                residence.settle(homes, dict(request.model.named_parameters()))
            axes = Axes(mesh)
        self.is_first = False
        return load(executable, job.device, axes, self.options.allowance, residence)

    def output_splits(self, request: Request) -> OutputSplits:
        from snugfit import compiler

        return compiler.batch_splits(self._job(request, 1), self.ranks)

    def _residence(self, job: Job) -> Residence:
        if self.residence is None:
            optimizers = optimizers_in(self.options.optimizer)
            self.residence = Residence(Spaces(job.device, self.options.spaces.folder), optimizers)
        self.residence.elementwise = job.update.elementwise if job.update else self.residence.elementwise
        return self.residence

    def _job(self, request: Request, rows: int) -> Job:
        self.trained |= {name for name, parameter in request.state.parameters.items() if parameter.requires_grad}
        is_world = isinstance(self.ranks, Alone) or self.ranks.is_world
        return Job(request, self.options, rows, self.trained, is_first=self.is_first, is_world=is_world)

    def _executable(self, job: Job) -> Executable:
        store = PlanStore(job)
        executable = store.load(self.ranks)
        if executable is None:
            store.save(executable := _compile(job, self.ranks))
        return _with_plan_for(job, executable)


def _compile(job: Job, ranks: Ranks | Alone) -> Executable:
    from snugfit import compiler

    with progress.shown(ranks.rank) as say, _preparing_kernels(job):
        return compiler.compile_step(job, ranks, say)


def _preparing_kernels(job: Job) -> contextlib.AbstractContextManager[None]:
    """A small step may have no segment to compile, and must not wait for that."""
    sizes = (each.metadata.shape.numel() for step in job.request.tape.steps for each in step.signature.results)
    will_compile = job.options.fusing and job.options.measuring and max(sizes, default=0) >= _SURELY_FUSED
    return inductor.preparing_cpp() if will_compile and job.device.type == "cpu" else contextlib.nullcontext()


@collecting_seldom()
def _whole_front(job: Job, executable: Executable) -> list[tuple[int, float]]:
    from snugfit import compiler

    return compiler.whole_front(job, executable)


def _with_plan_for(job: Job, executable: Executable) -> Executable:
    """A cached plan may have been made when a little more or less memory was free."""
    budget, plan = job.options.budget, executable.plan
    lost = budget - job.options.room
    details = plan.details | ({"allowance": f"{format_bytes(lost)} of the budget, for fragmentation"} if lost else {})
    whole_front = functools.partial(_whole_front, replace(job), executable)  # a new job has no trace of the optimizer
    return replace(executable, plan=replace(plan, budget=budget, details=details, whole_front=whole_front))
