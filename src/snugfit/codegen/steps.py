"""Python for the steps of one function."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import fx

from snugfit.codegen.kernel import Kernel, op_name
from snugfit.codegen.layout import block
from snugfit.codegen.statements import Names, Printer, short, unpacked
from snugfit.ir.attributes import attrs
from snugfit.ir.nodes import (
    COLLECTIVES,
    UPDATES,
    Primitive,
    first,
    gather_key,
    is_backward,
    is_random,
    result_specs,
    slot_of,
    spec,
    storage,
)
from snugfit.ir.offload import Transfer, gradient_number
from snugfit.ir.schedule import Phase, Schedule, Step
from snugfit.ir.step import CHUNK, START

RngKeys = dict[fx.Node, tuple[str, int]]  # a random op's layer, and its number within that


@dataclass
class Module:
    """What the functions of one generated module share."""

    device: torch.device
    context: tuple[str, ...]  # the generators' parameters, of which a layer's function takes those that it uses
    names: Names
    segments: dict[Kernel, str] = field(default_factory=dict)
    functions: dict[tuple[str, ...], tuple[str, str]] = field(default_factory=dict)  # name and text, by anonymous lines


def rng_keys(schedule: Schedule, on_mesh: bool) -> RngKeys:
    """For the random ops whose generator must be set: all of them on a mesh, and otherwise those recomputed."""
    keys: RngKeys = {}
    counts = Counter[str]()
    for step in schedule.steps:
        op, layer = step.ops[0], step.place.layer
        if is_random(op) and op not in keys and (on_mesh or op in schedule.recomputed):
            keys[op] = (layer, counts[layer])
            counts[layer] += 1
    return keys


class Scope(Printer):
    """Prints one function. In a layer's function, paths are relative to the one in its variable `layer`."""

    def __init__(self, module: Module, rng_keys: RngKeys, layer: str = "", anonymous: bool = False) -> None:
        """With `anonymous` variables, two functions that do the same have the same text."""
        super().__init__(self._name, module.device)
        self.module, self.rng_keys, self.names = module, rng_keys, module.names.inner()
        self._layer, self._anonymous = layer, anonymous

    def lines(self, steps: Iterable[Step]) -> Iterator[str]:
        for step in steps:
            yield from self._work(step)
            yield from self.deletion(step.frees)
            if step.target is Primitive.GRAD_READY:
                yield "yield"

    def _work(self, step: Step) -> Iterator[str]:
        op = step.ops[0]
        note = _recomputation_note(step.ops, step.backward)
        if step.transfer:
            yield self._transfer_call(step, step.transfer)
        elif step.target is Primitive.PAUSE:
            yield from ("", f"yield {self.expression(op.args)}  # the outputs. What follows is backward")
            if step.writes:
                yield from (f"{self.targets(op)} = drain(tangents)", "")
        elif step.target is Primitive.GRAD_READY:
            yield f"finished += {self.expression([first(ready) for ready in step.ops])}"
        elif step.phase is Phase.ON_HOST:
            yield from (line for each in step.ops for line in self._update_on_host(each))
        elif step.target in (*UPDATES, Primitive.GRAD_BUFFER, Primitive.TOTAL_NORM):
            yield self._gradient_call(step)
        elif step.body:
            yield from self._loop(step, step.body)
        elif step.fused:
            yield self._segment_call(step) + note
        elif step.phase is Phase.WAIT:
            yield f"ranks.wait({self.variable(op)})"
        elif step.target in COLLECTIVES:
            lines = [self._collective(each) + _recomputation_note([each], step.backward) for each in step.ops]
            header = "with ranks.together(wait=False)" if step.phase is Phase.START else "with ranks.together()"
            yield from block(header, lines) if len(lines) > 1 or step.phase is Phase.START else lines
        else:
            lines = [line + note for line in self.statements(op, step.in_place)]
            yield from block(f"with {self._rng_context(op)}", lines) if is_random(op) else lines

    def _transfer_call(self, step: Step, transfer: Transfer) -> str:
        key = self._path(transfer.key) if isinstance(transfer.key, str) else str(transfer.key)
        if transfer.kind == "state":
            return f"spaces.{'wait_for' if step.phase is Phase.WAIT else step.target.value}_state({key})"
        if step.target is Primitive.LOAD:
            key += f", {spec(transfer.value).dtype}" * (transfer.kind == "cast")
            is_start = step.phase is Phase.START
            return f"spaces.load({key})" if is_start else f"{self.variable(transfer.value)} = spaces.arrived({key})"
        tensor = self.variable(transfer.value)
        if step.phase is Phase.WAIT:
            return f"spaces.wait({tensor})"
        if transfer.kind == "weight":
            return f"spaces.store({key}, {tensor})"
        return f"spaces.spill({key}, {tensor}, {transfer.space.value!r})"

    def _update_on_host(self, op: fx.Node) -> Iterator[str]:
        yield f"{self.variable(storage(first(op)))} = spaces.on_host({gradient_number(op)})"
        yield f"grads.update_on_host(({self._path(slot_of(op).name)}, {self.expression(first(op))}))"

    def _gradient_call(self, step: Step) -> str:
        op = step.ops[0]
        if step.target is Primitive.TOTAL_NORM:
            return "grads.total_norm()"
        if step.target is Primitive.GRAD_BUFFER:
            return f"{self.variable(op)} = grads.buffer({self._path(slot_of(op).name)})"
        pairs = (f"({self._path(slot_of(each).name)}, {self.expression(first(each))})" for each in step.ops)
        if step.phase is Phase.MEASURE:
            return f"grads.measure({', '.join(pairs)})"
        return f"grads.{step.target.value}({', '.join([*pairs, *map(self.expression, op.args[2:])])})"

    def _collective(self, op: fx.Node) -> str:
        line, key = self.assignment(op), gather_key(op)
        return f"{line.removesuffix(')')}, key=({self._path(key[0])}, {key[1]}))" if key else line

    def _rng_context(self, op: fx.Node) -> str:
        device = self.expression(next(filter(None, result_specs(op))).device)
        if op not in self.rng_keys:
            return f"draws.once({device})"
        layer, number = self.rng_keys[op]
        split_on = f", split_on={attrs(op).split_on}" if attrs(op).split_on else ""
        return f"draws.at(({self._path(layer)}, {number}), {device}{split_on})"

    def _segment_call(self, step: Step) -> str:
        kernel, segments = Kernel.of(step, self.module.device), self.module.segments
        if kernel not in segments:
            stem = Counter(map(self._stem, step.ops)).most_common(1)[0][0] or op_name(step.writes[-1])
            segments[kernel] = self.module.names.new(f"fused_{stem}{'_backward' * step.backward}")
        given = ", ".join([*map(self.variable, step.reads), *kernel.symbols])
        return f"{unpacked(map(self.variable, step.writes))} = {segments[kernel]}({given})"

    def _loop(self, step: Step, body: Schedule) -> Iterator[str]:
        op, loop = step.ops[0], step.target
        for value, made, is_sum in zip(step.writes, filter(None, result_specs(op)), loop.sums, strict=True):
            layout = self.listed([made.shape, made.stride, made.dtype, made.device])
            yield f"{self.variable(value)} = empty({layout}){'.zero_()' * is_sum}"
        placeholders = loop.body.find_nodes(op="placeholder")
        self.variables |= zip(placeholders, map(self.expression, [*op.args, *step.writes]), strict=True)
        header = f"for {START}, {CHUNK} in chunks({self.expression(loop.extent)}, {step.chunk})"
        yield from block(header, self.lines(body.steps))

    def _name(self, value: fx.Node) -> str:
        if value.op == "placeholder":
            kind, index, name = slot_of(value)
            return f"weights[{self._path(name)}]" if kind in ("parameter", "buffer") else f"{kind}s[{index}]"
        if self._anonymous:
            return self.names.new("x")
        if value.args and getattr(value.args[0], "target", None) is Primitive.PAUSE:
            return self.names.new("tangent")
        return self.names.new(f"{self._stem(value)}_{'grad_' * is_backward(value)}{op_name(value)}")

    def _stem(self, node: fx.Node) -> str:
        path = attrs(node).module
        if self._is_in_layer(path):
            return path.removeprefix(self._layer)
        # Inside a layer's function, which other layer a value came from depends on the call.
        return re.sub(r".*\.\d+(?=\.|$)", "given", path) if self._layer else short(path)

    def _path(self, path: str) -> str:
        """An expression for a module's or a weight's name, which stays a string whatever is in it."""
        if not self._is_in_layer(path):
            return repr(path)
        return "layer" if path == self._layer else f"layer + {path.removeprefix(self._layer)!r}"

    def _is_in_layer(self, path: str) -> bool:
        return bool(self._layer) and f"{path}.".startswith(f"{self._layer}.")


def _recomputation_note(ops: Iterable[fx.Node], in_backward: bool) -> str:
    recomputed = [in_backward and not is_backward(op) for op in ops]
    return "  # recomputed" if all(recomputed) else "  # partly recomputed" if any(recomputed) else ""
