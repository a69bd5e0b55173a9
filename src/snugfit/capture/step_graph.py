"""From a tape to a step graph: symbols for its sizes, recording, functionalization, assembly."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from torch import nn

from snugfit import _torch
from snugfit._torch.tape import untraced
from snugfit.capture.assemble import Freezer, assemble
from snugfit.capture.call import CallForm, Shapes
from snugfit.capture.decompositions import Table
from snugfit.capture.float_arguments import Probe, probes
from snugfit.capture.formulas import Formulas
from snugfit.capture.functionalize import functionalized
from snugfit.capture.playback import Reading
from snugfit.capture.recording import Recording, record
from snugfit.capture.sites import Sites
from snugfit.capture.solver import Solver
from snugfit.capture.stand_in_kernels import as_on_a_gpu
from snugfit.capture.state import ModelState
from snugfit.capture.subclasses import refuse_subclass
from snugfit.capture.tape.arguments import Number
from snugfit.capture.tape.origins import played_line, user_line
from snugfit.capture.tape.tape import Tape
from snugfit.capture.tape.templates import Templates
from snugfit.capture.templating import templates_of
from snugfit.capture.unused_outputs import Outputs, gradients_reached
from snugfit.errors import CaptureError
from snugfit.ir.attributes import Slot
from snugfit.ir.nodes import result_specs
from snugfit.ir.sizes import Size, Sizes, evaluate, names_in, symbol
from snugfit.ir.spec import Spec, dense_strides
from snugfit.ir.step import StepGraph
from snugfit.ir.update import UpdateSpec

_NEEDS_VALUES = (_torch.DataDependentOutputException, _torch.DynamicOutputShapeException)


@dataclass(frozen=True)
class Request:
    """A call to capture. On a mesh, `shapes` are those of the global batch, and `batch_dims` has each input's."""

    model: nn.Module
    state: ModelState
    form: CallForm
    shapes: Shapes
    tape: Tape
    batch_dims: tuple[int | None, ...] | None = None
    earlier: Sequence[Sequence[Number]] = ()  # the numbers of the like tapes that have plans
    larger_sizes: Mapping[int, int] = field(default_factory=dict)  # by site, to plan for
    for_absent_gpu: bool = False  # the tensors are on the CPU, and the graph only says what a GPU would need
    update: UpdateSpec | None = None  # of a whole training step


@dataclass(frozen=True)
class Interface:
    """How a graph is joined to the tapes that it serves."""

    bounds: Sizes  # of the symbols
    formulas: Formulas
    sources: tuple[Slot, ...]  # where each of the tape's goes
    constants: Mapping[Slot, torch.Tensor]
    late_outputs: Mapping[Slot, int]  # the slots whose gradients are those, with their places on the tape
    reached_by: Mapping[int, frozenset[Slot]]  # for each differentiable output, the gradients that depend on it
    gates: tuple[Outputs, ...]  # the outputs that open each, as `unused_outputs` explains
    templates: Templates
    read: tuple[Slot, ...]  # the placeholders that the graph uses


@dataclass(frozen=True)
class Capture:
    step: StepGraph
    interface: Interface


@dataclass(frozen=True)
class _Symbols:
    """A symbol's name to its site, and a site to its formula in those names."""

    sites: dict[str, int]
    formulas: dict[int, Size]


def capture(request: Request, decompositions: Table) -> Capture:
    """Forward and backward as one graph, which holds for smaller inputs too wherever the model allows."""
    sites = Sites(request.tape, request.earlier, request.batch_dims is not None)
    with _failures_explained():
        try:
            found = _capture(request, sites, _symbols(request, sites, decompositions), decompositions, True)
            if found.interface.formulas.bind(request.tape.numbers) is not None:
                return found
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            if isinstance(error, _NEEDS_VALUES):
                raise
        return _capture(request, sites, _named(sites), decompositions, False)  # some ops work only with plain ints


def record_forward(request: Request, decompositions: Table) -> Recording:
    """Forward alone, at the sizes of the request, with its in-place ops as they are."""
    sites = Sites(request.tape, (), False)
    sites.inputs.clear()
    reading = Reading(sites, _torch.SymbolicSizes(), list(request.tape.numbers), is_symbolic=False)
    with _failures_explained(), _on_fakes(request, reading):
        return record(reading, source_specs(request), decompositions, is_whole=True, with_backward=False)


def _named(sites: Sites) -> _Symbols:
    firsts = {name: site for site, name in reversed(sites.named.items())}
    ordered = {name: firsts[name] for name in sites.named.values()}
    return _Symbols(ordered, {site: symbol(name) for site, name in sites.named.items()})


def _symbols(request: Request, sites: Sites, decompositions: Table) -> _Symbols:
    """Those of the inputs' dims, and what a trial run shows of the doubtful sites."""
    named = _named(sites)
    if not sites.doubtful:
        return named
    names: dict[Hashable, str] = {}
    trial = _Symbols(dict(named.sites), dict(named.formulas))
    for site, key in sites.doubtful.items():
        name = names.setdefault(key, f"doubtful_{len(names)}")
        trial.sites.setdefault(name, site)
        trial.formulas[site] = symbol(name)
    reading, by_torch, _ = _reading(sites, trial, True)
    steady = {symbol(name) for name in names.values() if not sites.varies(trial.sites[name])}
    guesses = frozenset(theirs for theirs, ours in by_torch.items() if ours in steady)
    reading = replace(reading, guesses=guesses, is_trial=True)
    with _on_fakes(request, reading):
        has_rules = request.tape.steps[-1].signature.call.name == "end"
        record(reading, source_specs(request), decompositions, is_whole=False, with_backward=has_rules)
    guards = (guard.xreplace(by_torch) for guard in reading.world.guards())
    solution, free = Solver(sites, {symbol(name): site for name, site in trial.sites.items()}).solve(guards)
    renamed = {old: symbol(f"extent_{number}") for number, old in enumerate(free)}
    formulas = {site: each.xreplace(solution).xreplace(renamed) for site, each in trial.formulas.items()}  # type: ignore[union-attr]
    return _Symbols(named.sites | {new.name: trial.sites[old.name] for old, new in renamed.items()}, formulas)


def _reading(
    sites: Sites, symbols: _Symbols, is_symbolic: bool
) -> tuple[Reading, dict[sympy.Symbol, sympy.Symbol], dict[str, int]]:
    """Also our name for each of torch's symbols, and each symbol's value."""
    world, values = _torch.SymbolicSizes(), list[Any](sites.tape.numbers)
    sizes = {name: abs(values[site]) for name, site in symbols.sites.items()}
    made = {name: world.new(size) if is_symbolic else size for name, size in sizes.items()}
    names = {_torch.expression(size): symbol(name) for name, size in made.items() if isinstance(size, torch.SymInt)}
    magnitudes = {formula: evaluate(formula, made) for formula in set(symbols.formulas.values())}
    for site, formula in symbols.formulas.items():
        values[site] = -magnitudes[formula] if values[site] < 0 else magnitudes[formula]
    return Reading(sites, world, values, is_symbolic), names, sizes


def _capture(request: Request, sites: Sites, symbols: _Symbols, decompositions: Table, is_symbolic: bool) -> Capture:
    """With symbols for the floats that change, unless one of them reaches the graph in a way that those miss."""
    attempt = functools.partial(_capture_at, request, sites, symbols, decompositions, is_symbolic)
    probed = list(map(attempt, probes(sites, decompositions)))
    return probed[0] if probed and _are_equal(*(each.step for each in probed)) else attempt(Probe())


def _are_equal(*steps: StepGraph) -> bool:
    first, second = ((step.outline(), list(map(result_specs, step.graph.nodes))) for step in steps)
    return first == second


def _capture_at(
    request: Request, sites: Sites, symbols: _Symbols, decompositions: Table, is_symbolic: bool, probe: Probe
) -> Capture:
    reading, names, sizes = _reading(sites, symbols, is_symbolic)
    for site, value in probe.values.items():
        reading.values[site] = value
    with _on_fakes(request, reading):
        specs, ends_in_loss = source_specs(request), request.update is not None
        recording = record(
            reading, specs, decompositions, is_whole=False, with_backward=True, ends_in_loss=ends_in_loss
        )
        recording = functionalized(recording, decompositions)
    world = reading.world
    condition = world.condition() if is_symbolic else _torch.Condition.equal_to(sizes.values())
    # Of two symbols that turned out equal torch keeps either, and the name of an input's dim must be the one to stay.
    names |= {world.replaced(old): name for old, name in reversed(names.items()) if world.replaced(old) in names}
    freezer = Freezer(names, world.equalities(), probe.symbols)
    step = assemble(recording, freezer, sizes)
    constants, by_formula = {}, defaultdict(list)
    for site, value in enumerate(map(freezer.number, reading.values)):
        if site in probe.values:
            continue
        if isinstance(value, sympy.Expr):
            by_formula[value].append(site)
        elif site not in sites.inputs:
            constants[site] = value
    limited = _sizes_to_limit(step, set(sites.named.values()))
    wishes = {name: request.larger_sizes[site] for name, site in symbols.sites.items() if site in request.larger_sizes}
    floats = probe.arguments.bind(request.tape.numbers) or {}
    step = replace(step, sizes={**_enlarged(sizes, wishes, limited, condition), **floats})
    limits = {size: evaluate(size, step.sizes) for size in limited}
    interface = Interface(
        step.sizes,
        Formulas(
            constants, dict(by_formula), recording.number_inputs, symbols.sites, condition, limits, probe.arguments
        ),
        recording.sources,
        recording.constants,
        recording.late_outputs,
        gradients_reached(step, bool(recording.gates)),
        recording.gates,
        templates_of(reading, freezer.number, symbols.sites, sizes, condition),
        tuple(slot for slot, node in step.placeholders.items() if node.users),
    )
    return Capture(step, interface)


def _sizes_to_limit(step: StepGraph, dims: set[str]) -> set[Size]:
    """Any other symbol than an input's dim may be an offset, or be subtracted, so it is limited by what it sizes."""
    others = step.sizes.keys() - dims
    nodes = step.graph.nodes if others else ()
    sizes = {size for node in nodes for spec in result_specs(node) if spec for size in spec.shape}
    return {size for size in sizes if names_in(size) & others} | set(map(symbol, dims))


def _enlarged(
    sizes: dict[str, int], wishes: Mapping[str, int], limited: set[Size], condition: _torch.Condition
) -> dict[str, int]:
    """With as many of the wishes as the graph holds for, and none that would make some tensor smaller."""
    offsets = names_in(
        *(
            size
            for size in limited
            if any(term.could_extract_minus_sign() and term.free_symbols for term in sympy.Add.make_args(size))
        )
    )  # type: ignore[arg-type]
    wishes = {name: size for name, size in wishes.items() if name not in offsets or symbol(name) in limited}
    for change in (wishes, *({name: size} for name, size in wishes.items())):
        if condition(list((sizes | dict(change)).values())):
            sizes = sizes | dict(change)
    return sizes


@contextlib.contextmanager
def _on_fakes(request: Request, reading: Reading) -> Iterator[None]:
    gpu_paths = as_on_a_gpu() if request.for_absent_gpu else contextlib.nullcontext()
    with untraced(), torch.inference_mode(False), reading.world.mode, _torch.enable_python_dispatcher(), gpu_paths:
        yield


@contextlib.contextmanager
def _failures_explained() -> Iterator[None]:
    earlier = played_line.set(None)
    try:
        yield
    except _NEEDS_VALUES as error:
        raise CaptureError(
            f"{user_line(error)}: this line, or its backward, needs the values in a tensor ({error.func.name()}) to "
            "choose a size. A compiled step is planned before those exist: use torch.where or a mask"
        ) from None
    except RuntimeError as error:
        raise CaptureError(f"{user_line(error)}: the model failed on tensors without values: {error}") from error
    finally:
        played_line.reset(earlier)


def source_specs(request: Request) -> dict[Slot, Spec]:
    state, specs = request.state, {}
    for name, tensor in (state.parameters | state.buffers).items():
        refuse_subclass(name, tensor)
    for index, (name, parameter) in enumerate(state.parameters.items()):
        spec = Spec(tuple(parameter.shape), parameter.stride(), parameter.dtype, parameter.device)
        # Shards are runs of rows.
        specs[Slot("parameter", index, name)] = spec if request.batch_dims is None else spec.dense(spec.shape)
    specs |= {Slot("buffer", at, name): Spec.of(buffer) for at, (name, buffer) in enumerate(state.buffers.items())}
    used = {source.slot for source in request.tape.sources}
    for index, (form, shape) in enumerate(zip(request.form.inputs, request.shapes, strict=True)):
        if form.same_as == index or form.slot(index) in used:
            specs[form.slot(index)] = Spec(shape, dense_strides(shape, form.order), form.dtype, form.device)
    return specs
