"""Runs a model on fake tensors, forward and then backward, and leaves it as it was."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn

from snugfit import _torch
from snugfit.capture.assignments import DataAssignments
from snugfit.capture.call import CallForm
from snugfit.capture.causal import CausalAttention
from snugfit.capture.decompositions import Table
from snugfit.capture.origins import Origins, user_line
from snugfit.capture.recorder import Recorder
from snugfit.capture.side_effects import generator_states, undone
from snugfit.capture.stand_in_kernels import traceable_paths
from snugfit.capture.state import ModelState, Reads, attributes_read
from snugfit.capture.structure import Structure, flatten
from snugfit.capture.unused_outputs import Gates, Outputs
from snugfit.capture.upsampling import WholeUpsampling
from snugfit.capture.whole_calls import kept_whole
from snugfit.errors import CaptureError
from snugfit.graph.edit import reachable
from snugfit.graph.nodes import Slot


@dataclass(frozen=True)
class Recording:
    graph: fx.Graph
    constants: list[torch.Tensor]
    structure: Structure  # of what the model returns
    outputs: list[Any]  # nodes and symbolic numbers. Output `i`, if differentiable, has the slot of tangent `i`
    gradients: dict[Slot, fx.Node]
    gates: tuple[Outputs, ...]  # if there are any, the last output is the one that sets them
    mutates: bool
    selective: dict[tuple[int, ...], Callable[[], Any]]  # the `context_fn` of each region that has a policy
    reads: Reads


@dataclass(frozen=True)
class Subject:
    """What to run. The fake tensors stand in for the model's own and for the call's."""

    model: nn.Module
    forward: Callable[..., Any]
    state: ModelState
    form: CallForm
    fakes: dict[Slot, torch.Tensor]
    with_backward: bool


def record(subject: Subject, decompositions: Table) -> Recording:
    """Record one step, or refuse a model whose Python side effects the graph would lose."""
    with undone(subject.state), traceable_paths(subject.model):
        recording, changed = _record_once(subject, decompositions)
        if changed:
            # Setting something up on first use is harmless if a second call runs the same ops and changes nothing.
            again, still_changing = _record_once(subject, decompositions)
            moves_generator = any(".".join(place) in changed for place in generator_states())
            if moves_generator or still_changing or _outline(again.graph) != _outline(recording.graph):
                raise CaptureError(
                    f"{_where(subject)}: forward changes the Python value {(still_changing or changed)[0]}, which a "
                    "compiled step cannot repeat. Keep changing state in a buffer, return what the caller needs, and "
                    "take weight_norm and spectral_norm from torch.nn.utils.parametrizations"
                )
            # It is the second run's results that a hook would now be holding.
            reads = {
                each: recording.reads.get(each, set()) | again.reads.get(each, set())
                for each in recording.reads | again.reads
            }
            return replace(again, reads=reads)
    return recording


def _record_once(subject: Subject, decompositions: Table) -> tuple[Recording, list[str]]:
    """The recording, and the paths of the Python values that it changed."""
    state, origins = subject.state, Origins(subject.model)
    recorder = Recorder(origins, decompositions)
    fakes = {slot: fake.detach().requires_grad_(fake.requires_grad) for slot, fake in subject.fakes.items()}
    stand_ins: dict[int, torch.Tensor] = {}
    reals: dict[str, Any] = {"parameter": state.parameters, "buffer": state.buffers}
    for slot, fake in fakes.items():
        if slot.kind == "parameter":
            fake = fakes[slot] = nn.Parameter(fake, fake.requires_grad)
        if slot.kind in reals:
            stand_ins[id(reals[slot.kind][slot.name])] = fake
        recorder.add_placeholder(slot, fake)

    before = state.describe_now(stand_ins) | generator_states()
    with (
        _swapped(subject.model, stand_ins) as rebound_buffers,
        recorder,
        origins.following(),
        attributes_read() as reads,
    ):
        assignments = DataAssignments(recorder, allowed=subject.with_backward)
        by_purpose = WholeUpsampling() if subject.with_backward else kept_whole(recorder)
        inputs = {slot.index: fake for slot, fake in fakes.items() if slot.kind == "input"}
        with CausalAttention(recorder), assignments, by_purpose:
            output = _forward(
                subject, [inputs.get(i, inputs[each.same_as]) for i, each in enumerate(subject.form.inputs)]
            )
        leaves, structure = flatten(output, with_repeats=False)
        outputs = [recorder.node_of(recorder.faked(leaf)) for leaf in leaves]
        _refuse_unregistered_weights(leaves, recorder)
        differentiable = _differentiable(leaves, fakes) if subject.with_backward else {}
        gates = Gates(differentiable)
        if gates.outputs:
            device = next(fake.device for fake in fakes.values() if fake.requires_grad)
            outputs.append(recorder.node_of(torch.zeros(len(gates.outputs), dtype=torch.float32, device=device)))
        origins.in_backward = True
        if gates.outputs:
            gates.install(_tangent(len(leaves), outputs[-1].meta["val"], recorder))
        gradients = _backward(differentiable, fakes, recorder) if differentiable else {}
        origins.in_backward = False
        with torch.no_grad():
            for old, new in [(old, new.clone()) for old, new in (*assignments.write_backs(), *rebound_buffers())]:
                old.copy_(new)
    after = state.describe_now(stand_ins) | generator_states()
    changed = [".".join(place) for place in after | before if after.get(place) != before.get(place)]
    recording = Recording(
        recorder.graph,
        recorder.constants,
        structure,
        outputs,
        gradients,
        gates.outputs,
        recorder.mutates,
        origins.selective,
        reads,
    )
    return recording, sorted(changed, key=lambda name: name.count("._"))


def _forward(subject: Subject, inputs: Sequence[torch.Tensor]) -> Any:
    args, kwargs = subject.form.filled(inputs)
    leaves, structure = flatten((args, kwargs))
    output = subject.forward(subject.model, *args, **kwargs)
    leaves_after, structure_after = flatten((args, kwargs))
    if structure_after != structure or list(map(id, leaves_after)) != list(map(id, leaves)):
        raise CaptureError(
            f"{_where(subject)}: forward changes a list, dict or object that it was given, which a compiled step "
            "cannot repeat. Work on a copy, and return what the caller needs"
        )
    return output


def _differentiable(outputs: Sequence[Any], fakes: dict[Slot, torch.Tensor]) -> dict[int, torch.Tensor]:
    if not (torch.is_grad_enabled() and any(fake.requires_grad for fake in fakes.values())):
        return {}
    return {index: out for index, out in enumerate(outputs) if isinstance(out, torch.Tensor) and out.requires_grad}


def _tangent(index: int, output: torch.Tensor, recorder: Recorder) -> torch.Tensor:
    tangent = torch.empty(output.shape, dtype=output.dtype, device=output.device)
    recorder.add_placeholder(Slot("tangent", index, "tangent"), tangent)
    return tangent


def _backward(
    differentiable: dict[int, torch.Tensor], fakes: dict[Slot, torch.Tensor], recorder: Recorder
) -> dict[Slot, fx.Node]:
    wanted = {slot: fake for slot, fake in fakes.items() if fake.requires_grad}
    tangents = [_tangent(index, output, recorder) for index, output in differentiable.items()]
    with _torch.autocast_off(), torch.autograd.set_multithreading_enabled(False):
        found = torch.autograd.grad(list(differentiable.values()), list(wanted.values()), tangents, allow_unused=True)
    gradients = {slot: gradient for slot, gradient in zip(wanted, found, strict=True) if gradient is not None}
    for slot, gradient in gradients.items():
        if gradient.is_sparse:
            raise CaptureError(f"{slot.name} has a sparse gradient, whose size depends on the data. Use sparse=False")
    return {slot: recorder.node_of(gradient) for slot, gradient in gradients.items()}


def _refuse_unregistered_weights(outputs: Sequence[Any], recorder: Recorder) -> None:
    if not recorder.trainable_constants:
        return
    roots = [out.grad_fn for out in outputs if getattr(out, "grad_fn", None)]
    reached = reachable(roots, lambda node: [child for child, _ in node.next_functions if child])  # type: ignore[attr-defined]
    for constant in recorder.constants:
        if constant.requires_grad and torch.autograd.graph.get_gradient_edge(constant).node in reached:
            raise CaptureError(
                f"{recorder.trainable_constants[id(constant)]}: this line uses a tensor that requires grad but is "
                "not reached as a parameter of the model or as an input, so it would get no gradient. "
                "Register it as an nn.Parameter and read it from its module, or pass it in"
            )


@contextlib.contextmanager
def _swapped(
    model: nn.Module, stand_ins: dict[int, torch.Tensor]
) -> Iterator[Callable[[], list[tuple[torch.Tensor, torch.Tensor]]]]:
    """Put the stand-ins in the model. Yields a function that lists each buffer given a new tensor, with that tensor."""
    places = [
        (registry, name, real, registry is buffers)
        for parameters, buffers, _ in map(_torch.registries, model.modules())
        for registry in (parameters, buffers)
        for name, real in registry.items()
        if real is not None
    ]

    def rebound_buffers() -> list[tuple[torch.Tensor, torch.Tensor]]:
        pairs = []
        for registry, name, real, is_buffer in places:
            old, new = stand_ins[id(real)], registry.get(name)
            if new is old:
                continue
            if not is_buffer or new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
                raise CaptureError(
                    f"{user_line()}: forward replaces {name!r}. Only a buffer can be replaced in a compiled step, "
                    "and only by a tensor of its shape and dtype"
                )
            pairs.append((old, new))
        return pairs

    try:
        for registry, name, real, _ in places:
            registry[name] = stand_ins[id(real)]
        yield rebound_buffers
    finally:
        for registry, name, real, _ in places:
            registry[name] = real


def _outline(graph: fx.Graph) -> list[str]:
    return [f"{node.target}{node.args}{node.kwargs}" for node in graph.nodes]


def _where(subject: Subject) -> str:
    code = getattr(inspect.unwrap(subject.model.forward), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else user_line()
