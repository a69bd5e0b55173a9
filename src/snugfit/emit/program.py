"""Writes schedules as Python generators. A generator's locals are the saved tensors, and `del` frees them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import fx

from snugfit.emit.kernel import Kernel, op_name
from snugfit.emit.statements import Names, Printer, unpacked
from snugfit.graph.nodes import Primitive, Slot, first, is_backward, is_random, result_specs, results, spec
from snugfit.graph.schedule import Schedule, Step
from snugfit.graph.sizes import Sizes
from snugfit.graph.step import CHUNK, START, SYMBOL_NAMES, Loop

_PARAMETERS = ("tensors", "sizes", "tangents", "finished", "draws", "ranks")
_HELPERS = ("take", "put", "chunks", "zeros")


@dataclass(frozen=True)
class Source:
    text: str
    segments: dict[str, Kernel]  # the functions in it that Inductor replaces
    slots: tuple[Slot, ...]  # what each routine expects in `tensors`


def generate(routines: Mapping[str, Schedule], sizes: Sizes, device: torch.device, on_mesh: bool) -> Source:
    """A module with a generator for each schedule, under the name given."""
    used = {value.meta.get("slot") for schedule in routines.values() for step in schedule.steps for value in step.reads}
    slots = tuple(sorted((slot for slot in used if slot), key=lambda slot: (slot.kind, slot.index)))
    segments: dict[Kernel, str] = {}
    functions = [
        "\n".join(_Routine(schedule, segments, sizes, device, on_mesh).lines(name, slots))
        for name, schedule in routines.items()
    ]
    functions += [kernel.source(name) for kernel, name in segments.items()]
    return Source("\n\n\n".join(functions) + "\n", {name: kernel for kernel, name in segments.items()}, slots)


class _Routine:
    def __init__(
        self, schedule: Schedule, segments: dict[Kernel, str], sizes: Sizes, device: torch.device, on_mesh: bool
    ) -> None:
        self._schedule, self._segments, self._sizes, self._device = schedule, segments, sizes, device
        self._names = Names([*_PARAMETERS, *_HELPERS, *SYMBOL_NAMES, *sizes])
        self._variables: dict[fx.Node | Slot, str] = {}
        self._printer = Printer(self._variable, device)
        # On a mesh every draw is seeded for its rank. Elsewhere only one that is repeated needs any care.
        ops = dict.fromkeys(op for step in schedule.steps for op in step.ops if is_random(op))
        self._draws = {op: key for key, op in enumerate(ops) if on_mesh or op in schedule.recomputed}

    def lines(self, name: str, slots: tuple[Slot, ...]) -> Iterator[str]:
        yield f"def {name}({', '.join(_PARAMETERS)}):"
        for index, slot in enumerate(slots):
            self._variables[slot] = self._names.new(_short(slot.name))
            yield f"    {self._variables[slot]} = tensors[{index}]"
        yield from (f"    {symbol} = sizes[{symbol!r}]" for symbol in self._sizes)
        section = None
        for step in self._schedule.steps:
            if section != (section := (step.backward, step.block)):
                yield f"\n    # Block {step.block}, {'backward' if step.backward else 'forward'}"
            yield from (f"    {line}" for line in self._step(step))

    def _variable(self, value: fx.Node) -> str:
        key = value if value in self._variables else value.meta.get("slot", value)
        if key not in self._variables:
            wish = f"{_short(value.meta['module'])}_{'grad_' * is_backward(value)}{op_name(value)}"
            self._variables[key] = self._names.new(wish.replace("segment_", "segment"))
        return self._variables[key]

    def _step(self, step: Step) -> Iterator[str]:
        op, printer = step.ops[0], self._printer
        repeated = sum(step.backward and op in self._schedule.recomputed for op in step.ops)
        note = "" if not repeated else "  # recomputed" if repeated == len(step.ops) else "  # partly recomputed"
        if step.target is Primitive.PAUSE:
            yield f"yield {printer.expression(op.args)}"
            if step.writes:
                yield f"{printer.targets(op)} = tangents"
                yield "tangents.clear()"
        elif step.target is Primitive.HAND_OVER:
            yield f"finished += {printer.expression([first(handed) for handed in step.ops])}"
        elif step.body:
            yield from self._loop(step)
        elif step.fused:
            kernel = Kernel.of(step, self._device)
            name = self._segments.setdefault(kernel, f"segment_{len(self._segments)}")
            given = ", ".join([*map(self._variable, step.reads), *kernel.symbols])
            yield f"{unpacked([self._variable(value) for value in step.writes])} = {name}({given}){note}"
        elif op in self._draws:
            device = printer.expression(next(filter(None, result_specs(op))).device)
            yield f"with draws.at({self._draws[op]}, {device}{', own_rows=True' * op.meta.get('own_rows', False)}):"
            yield f"    {printer.assignment(op)}{note}"
        else:
            yield printer.assignment(op, step.in_place) + note
        if step.frees:
            yield f"del {', '.join(map(self._variable, step.frees))}"
        if step.target is Primitive.HAND_OVER:
            yield "yield"

    def _loop(self, step: Step) -> Iterator[str]:
        op, loop, printer = step.ops[0], step.target, self._printer
        assert isinstance(loop, Loop) and step.body
        for value in step.writes:
            layout = spec(value)
            yield f"{self._variable(value)} = zeros({printer.listed([layout.shape, layout.stride, layout.dtype, layout.device])})"
        placeholders = [node for node in loop.body.nodes if node.op == "placeholder"]
        for placeholder, value in zip(placeholders, [*op.args, *results(op)], strict=True):
            self._variables[placeholder] = printer.expression(value)
        yield f"for {START}, {CHUNK} in chunks({printer.expression(loop.extent)}, {step.chunk}):"
        yield from (f"    {line}" for inner in step.body.steps for line in self._step(inner))


def _short(path: str) -> str:
    """A module path without the wrappers around its first list of layers."""
    return re.sub(r"^(?:[^.\d][^.]*\.)+?(?=[^.]+\.\d)", "", path)
