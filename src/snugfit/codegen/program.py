"""Writes schedules as Python generators, with a function for each repeated layer.

A generator's locals are the saved tensors, and `del` frees them. A caller's variable would keep a tensor alive
throughout a call, so whatever a function is to free reaches it in a list, which it drains.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from snugfit.codegen.kernel import Kernel
from snugfit.codegen.layout import assigned, definition, module_text
from snugfit.codegen.sections import Section, sections
from snugfit.codegen.statements import Names, short, unpacked
from snugfit.codegen.steps import Module, Scope, rng_keys
from snugfit.ir.nodes import Primitive
from snugfit.ir.schedule import Schedule
from snugfit.ir.sizes import Sizes
from snugfit.ir.step import SYMBOL_NAMES

PARAMETERS = ("weights", "inputs", "constants", "tangents", "finished", "draws", "ranks", "grads", "spaces")
HELPERS = ("take", "put", "chunks", "empty", "drain")


@dataclass(frozen=True)
class Source:
    text: str
    segments: dict[str, Kernel]  # the functions in it that Inductor replaces


def generate(routines: Mapping[str, Schedule], sizes: Sizes, device: torch.device, on_mesh: bool) -> Source:
    """A module with a generator for each schedule, under the name given. Each takes `PARAMETERS` and the sizes."""
    context = (*PARAMETERS, *sizes)
    module = Module(device, context, Names([*context, *HELPERS, *SYMBOL_NAMES, *routines, "layer", "given"]))
    texts = [
        definition(name, context, _generator_body(schedule, Scope(module, rng_keys(schedule, on_mesh))))
        for name, schedule in routines.items()
    ]
    segments = {name: kernel for kernel, name in module.segments.items()}
    texts += [text for _, text in module.functions.values()]
    texts += [kernel.source(name) for name, kernel in segments.items()]
    return Source(module_text(texts), segments)


def _generator_body(schedule: Schedule, scope: Scope) -> Iterator[str]:
    saved: dict[tuple[Section, Section], str] = {}  # the list that goes from a layer's forward to its backward
    for section in sections(schedule):
        if not section.layer:
            yield from scope.lines(section.steps)
            continue
        saved |= {(section, other): scope.names.new(f"{short(section.layer)}_saved") for other in section.saves}
        name, context = _layer_function(section, scope)
        lists = [saved[other, section] for other in section.loads]
        if section.consumed:
            yield f"given = {scope.expression(section.consumed)}"
            yield from scope.deletion(section.consumed)
            lists.append("given")
        arguments = ", ".join([repr(section.layer), *lists, *map(scope.variable, section.borrowed), *context])
        targets = [*map(scope.variable, section.results), *(saved[section, other] for other in section.saves)]
        pauses = any(step.target is Primitive.GRAD_READY for step in section.steps)
        yield assigned(targets, f"{'yield from ' * pauses}{name}({arguments})")


def _layer_function(section: Section, caller: Scope) -> tuple[str, list[str]]:
    """The name of the section's function, written now unless an equal one exists, and the context that it takes."""
    module = caller.module
    parameters, lines = _parameters_and_body(section, Scope(module, caller.rng_keys, section.layer, anonymous=True))
    words = set(re.findall(r"\w+", "\n".join(lines)))
    context = [name for name in module.context if name in words]
    key = (*parameters, *lines)
    if key not in module.functions:
        stem = short(section.layer).rpartition(".")[0] or "layer"
        work = section.steps[0].place.role or ("backward" if section.backward else "forward")
        name = module.names.new(f"{stem}_{work}")
        parameters, lines = _parameters_and_body(section, Scope(module, caller.rng_keys, section.layer))
        module.functions[key] = name, definition(name, [*parameters, *context], lines)
    return module.functions[key][0], context


def _parameters_and_body(section: Section, scope: Scope) -> tuple[list[str], list[str]]:
    lists = {scope.names.new("saved"): values for values in section.loads.values()}
    lists |= {"given": section.consumed} if section.consumed else {}
    parameters = ["layer", *lists, *map(scope.variable, section.borrowed)]
    lines = [f"{unpacked(map(scope.variable, values))} = drain({name})" for name, values in lists.items()]
    lines += scope.lines(section.steps)
    if returned := [*section.results, *section.saves.values()]:
        lines.append(f"return {scope.listed(returned)}")
    return parameters, lines
