"""Plays a tape on fake tensors, forward and then backward, and records the ATen ops as a graph."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from snugfit import _torch
from snugfit.capture import numbers
from snugfit.capture.assignments import DataAssignments
from snugfit.capture.causal import CausalAttention
from snugfit.capture.decompositions import Table
from snugfit.capture.formulas import NumberInput
from snugfit.capture.origins import Origins
from snugfit.capture.playback import Player, Reading
from snugfit.capture.recorder import Recorder
from snugfit.capture.recurrent import RecurrentDropout
from snugfit.capture.tape.tape import Tape
from snugfit.capture.unused_outputs import Gates, Outputs
from snugfit.capture.upsampling import WholeUpsampling
from snugfit.capture.whole_calls import kept_whole
from snugfit.errors import CaptureError
from snugfit.ir.attributes import Slot
from snugfit.ir.edit import reachable
from snugfit.ir.spec import Spec, dense_strides


@dataclass(frozen=True)
class Recording:
    graph: fx.Graph
    sources: tuple[Slot, ...]  # for each of the tape's
    number_inputs: list[NumberInput]
    constants: dict[Slot, Tensor]  # those that torch's own code brought in
    outputs: list[fx.Node]  # output `i`, if differentiable, has the slot of tangent `i`
    mutates: bool
    selective: dict[tuple[int, ...], Callable[[], Any]]  # the `context_fn` of each region that has a policy
    gradients: dict[Slot, fx.Node] = field(default_factory=dict)
    late_outputs: dict[Slot, int] = field(default_factory=dict)  # each is handed over as a slot's gradient
    gates: tuple[Outputs, ...] = ()  # if there are any, the last output is the one that sets them


def record(
    reading: Reading,
    specs: Mapping[Slot, Spec],
    decompositions: Table,
    is_whole: bool,
    with_backward: bool,
    ends_in_loss: bool = False,
) -> Recording:
    """`specs` has all weights and inputs, even those that the tape does not use. Run it in the reading's fake mode.

    With `is_whole`, calls stay whole where their ops alone would behave differently under the caller's own autograd.
    With `ends_in_loss`, only the last of the differentiable outputs will ever get a gradient.
    """
    tape, origins = reading.sites.tape, Origins()
    recorder = Recorder(origins, decompositions)
    fakes, slots = _add_sources(reading, specs, recorder)
    number_inputs, by_site = _add_number_inputs(reading, recorder)
    player = Player(reading, [fakes[slot] for slot in slots], by_site, origins)
    gradients, late, gates = dict[Slot, fx.Node](), dict[Slot, int](), Gates({})
    with recorder:
        assignments = DataAssignments(recorder)
        whole_calls = kept_whole(recorder) if is_whole else WholeUpsampling()
        with RecurrentDropout(), CausalAttention(recorder), assignments, whole_calls:
            player.play_forward()
        results = [player.values[ref] for ref in tape.outputs]
        outputs = list(map(recorder.node_of, results))
        _refuse_unregistered_weights(tape, results, player.values)
        wanted = {slot: fake for slot, fake in fakes.items() if fake.requires_grad and slot.kind != "constant"}
        differentiable = {index: result for index, result in enumerate(results) if result.requires_grad}
        if ends_in_loss and differentiable:
            differentiable = dict([differentiable.popitem()])
        if with_backward and tape.grad_enabled and wanted and differentiable:
            gates = Gates(differentiable)
            if gates.outputs:
                device = next(iter(wanted.values())).device
                outputs.append(recorder.node_of(torch.zeros(len(gates.outputs), dtype=torch.float32, device=device)))
            origins.in_backward = True
            if gates.outputs:
                gates.install(_tangent(len(results), outputs[-1].meta["val"], recorder))
            gradients = _backward(differentiable, wanted, recorder)
            for index, ref in enumerate(tape.late_outputs):
                if ref in player.values:
                    slot = recorder.add_constant(_like(player.values[ref]))
                    late[slot], gradients[slot] = index, recorder.node_of(player.values[ref])
            origins.in_backward = False
        with torch.no_grad():
            for old, new in [(old, new.clone()) for old, new in assignments.write_backs()]:
                old.copy_(new)
    return Recording(
        recorder.graph,
        slots,
        number_inputs,
        recorder.constants,
        outputs,
        recorder.mutates,
        origins.selective,
        gradients,
        late,
        gates.outputs,
    )


def _add_sources(
    reading: Reading, specs: Mapping[Slot, Spec], recorder: Recorder
) -> tuple[dict[Slot, Tensor], tuple[Slot, ...]]:
    tape, used = reading.sites.tape, []
    for index, source in enumerate(tape.sources):
        like, shape = source.metadata, [reading.values[site] for site in tape.sites_of_source(index)]
        strides: Any = like.stride if source.order is None else dense_strides(shape, source.order)
        fake = torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)
        is_weight = source.slot.kind == "parameter"
        used.append(nn.Parameter(fake, like.requires_grad) if is_weight else fake.requires_grad_(like.requires_grad))
    by_slot = {source.slot: fake for source, fake in zip(tape.sources, used, strict=True)}
    fakes = {slot: by_slot[slot] if slot in by_slot else spec.empty({}) for slot, spec in specs.items()}
    for slot, fake in fakes.items():
        recorder.add_placeholder(slot, fake)
    pairs = zip(tape.sources, used, strict=True)
    slots = tuple(recorder.add_constant(fake) if each.slot.kind == "constant" else each.slot for each, fake in pairs)
    return fakes | dict(zip(slots, used, strict=True)), slots


def _add_number_inputs(reading: Reading, recorder: Recorder) -> tuple[list[NumberInput], dict[int, Tensor]]:
    tape, found, by_site = reading.sites.tape, dict[Hashable, NumberInput](), dict[int, Tensor]()
    for index, (signature, _, _) in enumerate(tape.steps):
        for site in filter(reading.sites.inputs.__contains__, tape.sites_of_step(index)):
            device = (signature.results[0].metadata if signature.results else signature.call.operands[0]).device
            dtype = numbers.dtype_for(signature, tape.numbers[site])
            if (key := (reading.sites.inputs[site], dtype, device)) not in found:
                by_site[site] = torch.empty((), dtype=dtype, device=device)
                found[key] = NumberInput(recorder.add_constant(by_site[site]), [], dtype, device)
            found[key].sites.append(site)
            by_site[site] = by_site[found[key].sites[0]]
    return list(found.values()), by_site


def _like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _tangent(index: int, output: Tensor, recorder: Recorder) -> Tensor:
    tangent = _like(output)
    recorder.add_placeholder(Slot("tangent", index, "tangent"), tangent)
    return tangent


def _backward(differentiable: dict[int, Tensor], wanted: dict[Slot, Tensor], recorder: Recorder) -> dict[Slot, fx.Node]:
    tangents = [_tangent(index, output, recorder) for index, output in differentiable.items()]
    with _torch.autocast_off(), torch.autograd.set_multithreading_enabled(False):
        found = torch.autograd.grad(list(differentiable.values()), list(wanted.values()), tangents, allow_unused=True)
    gradients = {}
    for (slot, fake), returned in zip(wanted.items(), found, strict=True):
        # A custom function that recomputes its forward accumulates gradients by itself.
        if terms := [term for term in (returned, fake.grad) if term is not None]:
            if terms[0].is_sparse:
                raise CaptureError(
                    f"{slot.name} has a sparse gradient, whose size depends on the data. Use sparse=False"
                )
            gradients[slot] = recorder.node_of(sum(terms[1:], terms[0]))
    return gradients


def _refuse_unregistered_weights(tape: Tape, outputs: Sequence[Tensor], values: Mapping[int, Tensor]) -> None:
    constants = [~at for at, source in enumerate(tape.sources) if source.slot.kind == "constant"]
    trainable = [ref for ref in constants if values[ref].requires_grad and values[ref].is_leaf]
    roots = [output.grad_fn for output in outputs if output.grad_fn and trainable]
    reached = reachable(roots, lambda node: [child for child, _ in node.next_functions if child])  # type: ignore[attr-defined, arg-type]
    for ref in trainable:
        if torch.autograd.graph.get_gradient_edge(values[ref]).node in reached:
            line = next(at.source for step, at in zip(tape.steps, tape.origins, strict=True) if ref in step.operands)
            raise CaptureError(
                f"{line}: this line uses a tensor that requires grad but is not a parameter of the model or an input, "
                "so it would get no gradient. Register it as an nn.Parameter, pass it in, or detach it"
            )
