"""Capture from end to end: stand-ins with symbolic sizes, recording, functionalization, assembly."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from snugfit import _torch
from snugfit.capture.assemble import assemble
from snugfit.capture.call import CallForm, InputForm, Shapes
from snugfit.capture.decompositions import Table
from snugfit.capture.functionalize import functionalized
from snugfit.capture.origins import foreign_kernel, user_line
from snugfit.capture.recording import Recording, Subject, record
from snugfit.capture.side_effects import refuse_kept_results, watch_results
from snugfit.capture.stand_in_kernels import as_on_a_gpu
from snugfit.capture.state import ModelState, Reads
from snugfit.capture.structure import Structure
from snugfit.capture.subclasses import refuse_subclass
from snugfit.capture.unused_outputs import Outputs, gradients_reached
from snugfit.errors import CaptureError
from snugfit.graph.nodes import Slot
from snugfit.graph.sizes import Sizes, symbol
from snugfit.graph.spec import Spec, dense_strides
from snugfit.graph.step import GLOBAL_BATCH, StepGraph

_NEEDS_VALUES = (_torch.DataDependentOutputException, _torch.DynamicOutputShapeException)


@dataclass(frozen=True)
class Request:
    """A call to capture. On a mesh, `shapes` are those of the global batch, and `batch_dims` has each input's."""

    model: nn.Module
    forward: Callable[..., Any]
    state: ModelState
    form: CallForm
    shapes: Shapes
    batch_dims: tuple[int | None, ...] | None = None
    for_absent_gpu: bool = False  # the tensors are on the CPU, and the graph only says what a GPU would need


@dataclass(frozen=True)
class Capture:
    step: StepGraph
    slots: tuple[Slot, ...]
    constants: list[torch.Tensor]
    structure: Structure  # of what the model returns
    reads: Reads  # the attributes of modules that the graph depends on
    dims: tuple[tuple[int | str, ...], ...]  # for each input, a fixed size or a symbol's name for each dim
    condition: Callable[[Sequence[int]], bool]
    reached_by: Mapping[int, frozenset[Slot]]  # for each differentiable output, the gradients that depend on it
    gates: tuple[Outputs, ...]  # the outputs that open each, as `unused_outputs` explains

    def bind(self, shapes: Shapes) -> Sizes | None:
        """The symbols' values for inputs of these shapes, or None if the graph does not hold for them."""
        values: dict[str, int] = {}
        for dims, shape in zip(self.dims, shapes, strict=True):
            for dim, size in zip(dims, shape, strict=True):
                if size != (dim if isinstance(dim, int) else values.setdefault(dim, size)):
                    return None
        within_bounds = all(size <= self.step.sizes[name] for name, size in values.items())
        return values if within_bounds and self.condition(list(values.values())) else None


def capture(request: Request, decompositions: Table) -> Capture:
    """Forward and backward as one graph, which holds for smaller inputs too wherever the model allows."""
    with _failures_explained():
        try:
            return _capture(request, decompositions, symbolic=True)
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            if isinstance(error, _NEEDS_VALUES):
                raise
        # Some ops, and some models' Python, work only with plain ints.
        return _capture(request, decompositions, symbolic=False)


def record_forward(request: Request, decompositions: Table) -> Recording:
    """Forward alone, at the sizes of the request, with its in-place ops as they are."""
    with _failures_explained(), _on_stand_ins(request, _torch.SymbolicSizes(), request.shapes, False) as subject:
        return record(subject, decompositions)


def _capture(request: Request, decompositions: Table, symbolic: bool) -> Capture:
    dims, sizes = _name_dims(request)
    world = _torch.SymbolicSizes()
    symbols = {name: world.new(size) if symbolic else size for name, size in sizes.items()}
    names = {_torch.expression(size): symbol(name) for name, size in symbols.items() if isinstance(size, torch.SymInt)}
    shapes = [[symbols[dim] if isinstance(dim, str) else dim for dim in input_dims] for input_dims in dims]
    with _on_stand_ins(request, world, shapes, True) as subject:
        recording = record(subject, decompositions)
        watched = watch_results(recording.graph)
        recording = functionalized(recording, decompositions)
    condition = world.condition() if symbolic else lambda values: list(values) == list(sizes.values())
    step = assemble(recording, names, world.equalities(), sizes)
    refuse_kept_results(watched)
    return Capture(
        step,
        tuple(step.placeholders),
        recording.constants,
        recording.structure,
        recording.reads,
        dims,
        condition,
        gradients_reached(step, bool(recording.gates)),
        recording.gates,
    )


@contextlib.contextmanager
def _on_stand_ins(
    request: Request, world: _torch.SymbolicSizes, shapes: Sequence[Sequence[Any]], with_backward: bool
) -> Iterator[Subject]:
    with torch.inference_mode(False), torch.set_grad_enabled(request.form.grad_enabled), world.mode:
        fakes = _fake_state(request)
        for index, (form, shape) in enumerate(zip(request.form.inputs, shapes, strict=True)):
            name = form.argument if isinstance(form.argument, str) else f"input_{form.argument}"
            dims = request.batch_dims
            if form.same_as == index or (dims and dims[index] != dims[form.same_as]):
                fakes[Slot("input", index, name)] = _fake_input(form, shape)
        with _torch.enable_python_dispatcher(), as_on_a_gpu() if request.for_absent_gpu else contextlib.nullcontext():
            yield Subject(request.model, request.forward, request.state, request.form, fakes, with_backward)


@contextlib.contextmanager
def _failures_explained() -> Iterator[None]:
    try:
        yield
    except _NEEDS_VALUES as error:
        raise CaptureError(
            f"{user_line(error)}: this line needs the values in a tensor ({error.func.name()}), to choose a branch "
            "or a size. A compiled step is planned before any values exist: use torch.where or a mask, or compute "
            "this outside it"
        ) from None
    except (RuntimeError, ValueError) as error:
        if isinstance(error, ValueError) and "Cannot view" not in str(error):  # a RuntimeError on real tensors
            raise
        if "Cannot access data pointer" in str(error):
            raise CaptureError(
                f"{user_line(error)}: {foreign_kernel(error)} reads a tensor's memory directly, where capture cannot "
                "follow. Wrap it in torch.library.custom_op or triton_op, and it runs as one node"
            ) from None
        raise CaptureError(f"{user_line(error)}: the model failed on tensors without values: {error}") from error


def _name_dims(request: Request) -> tuple[tuple[tuple[int | str, ...], ...], dict[str, int]]:
    """Give a symbol to each dim that is likely to vary. Inputs that agree in a dim's size share it."""
    names: dict[tuple[int, int], str] = {}
    sizes: dict[str, int] = {}

    def name(dim: int, size: int) -> str:
        if (dim, size) not in names:
            stem = ("batch" if request.batch_dims is None else "size", "length", "size")[min(dim, 2)]
            names[dim, size] = f"{stem}_{len(names)}" if stem in names.values() else stem
        sizes[names[dim, size]] = size
        return names[dim, size]

    all_dims = []
    for index, (form, shape) in enumerate(zip(request.form.inputs, request.shapes, strict=True)):
        # The sides of an image seldom change, and as symbols they make every convolution slow to trace.
        varying = 1 if len(shape) > 3 and form.dtype.is_floating_point else len(shape)
        batch_dim = request.batch_dims[index] if request.batch_dims else None
        dims: list[int | str] = []
        for dim, size in enumerate(shape):
            if dim == batch_dim:
                sizes[GLOBAL_BATCH.name] = size
            dims.append(GLOBAL_BATCH.name if dim == batch_dim else name(dim, size) if dim < varying else size)
        all_dims.append(tuple(dims))
    return tuple(all_dims), sizes


def _fake_state(request: Request) -> dict[Slot, torch.Tensor]:
    for name, tensor in (request.state.parameters | request.state.buffers).items():
        refuse_subclass(name, tensor)
    fakes = {}
    for index, (name, parameter) in enumerate(request.state.parameters.items()):
        spec = Spec.of(parameter)
        spec = spec if request.batch_dims is None else spec.dense(spec.shape)  # shards are runs of rows
        fakes[Slot("parameter", index, name)] = spec.empty({}).requires_grad_(parameter.requires_grad)
    for index, (name, buffer) in enumerate(request.state.buffers.items()):
        fakes[Slot("buffer", index, name)] = Spec.of(buffer).empty({})
    return fakes


def _fake_input(form: InputForm, shape: Sequence[Any]) -> torch.Tensor:
    fake = torch.empty_strided(shape, dense_strides(shape, form.order), dtype=form.dtype, device=form.device)
    return fake.requires_grad_(form.requires_grad)
