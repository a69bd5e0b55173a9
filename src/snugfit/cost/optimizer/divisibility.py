"""Whether an optimizer's step can be taken a weight at a time, and for which weights a few rows at a time.

For torch's own classes that is known. Any other trains a miniature of the model in each way, from the same gradients,
and the results are compared. So a global norm, a shared rate or state that goes by a weight's index all show.
Rows are also only for a weight on which it runs nothing but pointwise ops.
"""

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from snugfit._torch import optim
from snugfit.cost.optimizer.instances import tensors_beside_state
from snugfit.cost.optimizer.sandbox import Sandbox
from snugfit.cost.optimizer.trial import Trial, closure_parameter
from snugfit.ir.spec import Spec
from snugfit.optim.partial import Optimizer, PartialStep, weights_in

Gradients: TypeAlias = list[tuple[Tensor, Tensor]]  # each after its weight
Way: TypeAlias = Callable[[Optimizer, Gradients], None]  # to take one step

_ELEMENTWISE = "SGD Adam AdamW Adamax NAdam RAdam Adagrad Adadelta RMSprop Rprop ASGD"
_KNOWN = {getattr(torch.optim, name): True for name in _ELEMENTWISE.split()}
_KNOWN |= {torch.optim.Adafactor: False, torch.optim.Muon: False}
_ELEMENTS = 1 << 14  # of a weight: enough for an 8-bit optimizer to quantise it
_SCALES = (1.0, 1e-3, 1e3, 0.1, 10.0, 1.0)  # of the gradients in each step, to fall on both sides of any threshold
_LEAST_RATE = 1e-2  # a schedule may start at 0, where every way gives the same


class Divisibility(NamedTuple):
    by_weight: bool
    by_rows: frozenset[str] = frozenset()


class Outcome(NamedTuple):
    values: dict[str | None, list[Tensor]]  # by a weight's name, its values and its state
    holds_weights: bool  # outside its groups too, and so could change one that it is not shown
    elementwise: frozenset[str]


def divisibility(trials: list[Trial]) -> Divisibility:
    """By the first of the trials that can be made."""
    for trial in trials:
        try:
            found = trial.run(Sandbox(), _if_known) or _by_comparing(trial)
        except Exception:
            continue
        # Weights of one shape may fill each other's places in a plan, as under LayerDrop.
        whole = {trial.specs[name].shape for name in trial.trained if name not in found.by_rows}
        return found._replace(by_rows=frozenset(each for each in found.by_rows if trial.specs[each].shape not in whole))
    return Divisibility(False)


def _if_known(sandbox: Sandbox, optimizers: list[Optimizer]) -> Divisibility | None:
    if any((closure := closure_parameter(each)) and closure.default is closure.empty for each in optimizers):
        return Divisibility(False)
    if not all(type(each) in _KNOWN for each in optimizers):
        return None
    names = [_names(sandbox, [each for each in optimizers if _KNOWN[type(each)] is kind]) for kind in (True, False)]
    return Divisibility(True, frozenset(names[0] - names[1]))


def _by_comparing(trial: Trial) -> Divisibility:
    def outcome(way: Way) -> Outcome:
        return trial.run_in_miniature(_ELEMENTS, functools.partial(_train, way))

    expected, found = outcome(_at_once), Divisibility(False)
    with contextlib.suppress(Exception):  # an optimizer that fails in some way cannot be used in that way
        if expected.holds_weights or _agreeing(expected, outcome(_by_weight), exactly=True) != expected.values.keys():
            return found
        found = Divisibility(True)
        if candidates := expected.elementwise and expected.elementwise & trial.run(Sandbox(), _at_full_size):
            found = Divisibility(True, candidates & _agreeing(expected, outcome(_by_rows), exactly=False))
    return found


def _at_full_size(sandbox: Sandbox, optimizers: list[Optimizer]) -> frozenset[str]:
    """How it stores its state may depend on a weight's size."""
    for optimizer in 2 * optimizers:
        optimizer.step()
    return _elementwise(sandbox, optimizers)


def _elementwise(sandbox: Sandbox, optimizers: list[Optimizer]) -> frozenset[str]:
    """By the ops that it has run. State can be cut into rows only if it is plain, and in its usual place."""
    others = [tensor for each in optimizers for tensor in tensors_beside_state(each) if tensor.numel() > 1]
    return frozenset(
        () if others or sandbox.trace.has_subclasses else _names(sandbox, optimizers) - sandbox.trace.mixed
    )


def _at_once(optimizer: Optimizer, gradients: Gradients) -> None:
    for weight, gradient in gradients:
        weight.grad = gradient
    optimizer.step()


def _by_weight(optimizer: Optimizer, gradients: Gradients) -> None:
    step = PartialStep(optimizer)
    for pair in reversed(gradients):
        step.update([pair])
    step.finish()


def _by_rows(optimizer: Optimizer, gradients: Gradients) -> None:
    step = PartialStep(optimizer)
    for weight, gradient in reversed(gradients):
        if weight.ndim < 2 or len(weight) < 2:
            step.update([(weight, gradient)])
            continue
        middle = (len(weight) + 2) // 3
        step.update_rows(weight, gradient[:middle], 0)
        step.update_rows(weight, gradient[middle:], middle)
    step.finish()


def _train(way: Way, sandbox: Sandbox, optimizers: list[Optimizer]) -> Outcome:
    weights, draws = weights_in(optimizers), torch.Generator().manual_seed(0)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for group in groups:
        if isinstance(group.get("lr"), float | int):
            group["lr"] = max(group["lr"], _LEAST_RATE)
    values: dict[str | None, list[Tensor]] = defaultdict(list)

    def step(scale: float, first_scale: float) -> None:
        for optimizer in optimizers:
            trained = [each for each in weights_in([optimizer]) if each.requires_grad]
            scales = itertools.chain([first_scale], itertools.repeat(scale))
            way(optimizer, [(each, _gradient(sandbox, each, next(scales), draws)) for each in trained])

    def note() -> None:
        for optimizer in optimizers:
            for weight in weights_in([optimizer]):
                own, name = sandbox.stand_in(weight), sandbox.name_of(weight)
                with optim.unobserved():
                    values[name] += [
                        each.detach().clone() for each in (own, *_tensors_in(optimizer.state.get(weight, {})))
                    ]
        rates = [value for group in groups for value in group.values() if isinstance(value, float)]
        values[None].append(torch.tensor(rates, dtype=torch.float64))

    with torch.no_grad():
        for weight in weights:  # small, so that a step shows in 16 bits
            weight.sub_(0.5).mul_(_LEAST_RATE).grad = None
        for scale in _SCALES:
            step(scale, scale)
        note()
        step(1.0, math.nan)  # some skip the whole step for one such gradient
        note()
    holds_weights = any(sandbox.name_of(tensor) for each in optimizers for tensor in tensors_beside_state(each))
    return Outcome(values, holds_weights, _elementwise(sandbox, optimizers))


def _gradient(sandbox: Sandbox, weight: Tensor, scale: float, draws: torch.Generator) -> Tensor:
    own = sandbox.stand_in(weight)
    with optim.unobserved():
        gradient = sandbox.new(Spec.of(own), sandbox.name_of(weight))
        return gradient.copy_(scale * torch.randn(own.shape, generator=draws, device="cpu"))


def _tensors_in(state: Mapping[str, object]) -> Iterator[Tensor]:
    for value in state.values():
        if isinstance(value, Tensor):
            yield from optim.inner_tensors(value) or [value]


def _agreeing(expected: Outcome, found: Outcome, exactly: bool) -> set[str | None]:
    """A vectorised kernel may round the last elements of a piece differently."""

    def agree(ours: Tensor, theirs: Tensor) -> bool:
        if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
            return False
        slack = 0 if exactly or not ours.is_floating_point() else 2 * torch.finfo(ours.dtype).eps
        error = slack * float(theirs.nan_to_num().abs().max()) if slack and ours.numel() else 0
        return torch.allclose(ours, theirs, rtol=0, atol=error, equal_nan=True)

    return {
        name
        for name, tensors in expected.values.items()
        if len(found.values[name]) == len(tensors) and all(map(agree, found.values[name], tensors))
    }


def _names(sandbox: Sandbox, optimizers: list[Optimizer]) -> set[str]:
    return set(filter(None, map(sandbox.name_of, weights_in(optimizers))))
