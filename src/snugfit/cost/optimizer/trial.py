"""Steps a copy of an optimizer in a sandbox, until its state has stopped growing."""

import contextlib
import functools
import inspect
import math
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from snugfit import _torch, lazy
from snugfit._torch import optim
from snugfit.capture.rehearsal import undone
from snugfit.cost.optimizer.instances import Convert, optimizers_in
from snugfit.cost.optimizer.sandbox import Sandbox, Trace
from snugfit.errors import PlanError
from snugfit.generators import borrowed_generator
from snugfit.ir.spec import Spec
from snugfit.optim.offloaded import runs_on_any_device, state_tensors
from snugfit.optim.partial import Optimizer, PartialStep, is_from_torch, weights_in
from snugfit.spaces.home import is_offloaded

T = TypeVar("T")

# State may appear late, as Lookahead's does. So a trial goes on for this many steps, or ops, after it last grew.
_QUIET_STEPS, _QUIET_OPS = 12, 10_000
_MOST_STEPS = 512
_SURPRISES = 0.25  # of the made-up loss's evaluations, once the state has stopped growing
_GROWTH = 1 / 256  # of the trained weights' bytes. Less than that in a step is bookkeeping


class NoOptimizerError(TypeError):
    """No other kind of trial would fare better."""


class EndlessStateError(PlanError):
    """Nor here."""


@dataclass(frozen=True)
class Trial:
    given: Any  # the optimizers, or what makes them from parameters
    parameters: Mapping[str, nn.Parameter]
    specs: Mapping[str, Spec]
    trained: Collection[str]
    as_on_gpu: bool
    copy: Callable[[list[Optimizer], Convert], list[Optimizer]]
    is_in_parts: bool = False  # each weight is updated by a call of its own

    def on_fakes(self, guide: Trace | None = None) -> Trace:
        return self.run(Sandbox(guide=guide), functools.partial(self._trace, None))

    def in_miniature(self, elements: int) -> Trace:
        """It trains the weights on a made-up loss."""
        return self.run_in_miniature(elements, functools.partial(self._trace, _Bowl()))

    def run_in_miniature(self, elements: int, work: Callable[[Sandbox, list[Optimizer]], T]) -> T:
        """On real weights of at most that size."""
        with contextlib.ExitStack() as stack:
            for device in {torch.device("cpu"), *(spec.device for spec in self.specs.values())}:
                stack.enter_context(borrowed_generator(device)).manual_seed(0)
            return self.run(Sandbox(shrink=lambda spec: shrunk(spec, elements)), work)

    def run(self, sandbox: Sandbox, work: Callable[[Sandbox, list[Optimizer]], T]) -> T:
        """The work is given copies of the optimizers, whose weights have gradients."""
        absent = {type(each) for each in self.parameters.values() if lazy.is_lazy(each) or is_offloaded(each)}
        with (
            undone(self.given, *self.parameters.values()),  # even a copy may lead to the user's own objects
            warnings.catch_warnings(),
            torch.inference_mode(False),
            torch.enable_grad(),
            _torch.autocast_off(),
            torch.compiler.set_stance("force_eager"),
            optim.stand_ins_accepted(absent, self.as_on_gpu),
        ):
            warnings.filterwarnings("ignore", r"Seems like `optimizer.step\(\)`")  # a copy has no scheduler's wrapper
            for name, parameter in self.parameters.items():
                sandbox.add_weight(name, parameter, self.specs[name], name in self.trained)
            for weight in self._trained(sandbox):
                weight.grad = sandbox.new(Spec.of(weight), sandbox.owner(weight))
            sandbox.trace.changes.clear()  # what follows is the optimizer's
            with sandbox.running():
                return work(sandbox, self._optimizers(sandbox))

    def _trained(self, sandbox: Sandbox) -> list[Tensor]:
        return [sandbox.stand_in(each) for name, each in self.parameters.items() if name in self.trained]

    def _trace(self, bowl: "_Bowl | None", sandbox: Sandbox, optimizers: list[Optimizer]) -> Trace:
        trained = self._trained(sandbox)
        weights = list({id(each): each for each in [*trained, *map(sandbox.stand_in, weights_in(optimizers))]}.values())
        least_growth = _GROWTH * sum(weight.nbytes for weight in trained)
        _step_until_steady(sandbox, optimizers, weights, bowl, least_growth, self.is_in_parts)
        sandbox.trace.runs_on_any_device = all(map(runs_on_any_device, optimizers))
        for name in self.trained:
            weight = self.parameters[name]
            keys = weight, sandbox.stand_in(weight)  # a copy of an optimizer has the stand-in of a sharded weight
            sandbox.note_own_state(name, keys[1], [each for key in keys for each in state_tensors(optimizers, key)])
        return replace(sandbox.trace, changes=list(sandbox.trace.changes))

    def _optimizers(self, sandbox: Sandbox) -> list[Optimizer]:
        trained = [parameter for name, parameter in self.parameters.items() if name in self.trained]
        made = self.given if optimizers_in(self.given) else self.given(trained)
        if not (found := optimizers_in(made)):
            raise NoOptimizerError(
                f"optimizer= returned {type(made).__name__}, which has no optimizer in it. It must return one, or "
                "lists, tuples or dicts of them. To count no optimizer, pass optimizer=None"
            )
        # A sharded weight does not stay, since its class may lead the optimizer to look inside it.
        plain = {id(each) for each in self.parameters.values() if _torch.local_shard(each) is each}

        def convert(tensor: Tensor, weight: Tensor | None) -> Tensor:
            with optim.unobserved():
                return tensor if id(tensor) in plain else sandbox.stand_in(tensor, weight)

        copies = self.copy(found, convert)
        sandbox.release(kept=lambda tensor: isinstance(tensor, nn.Parameter))
        for optimizer in copies:
            getattr(optimizer, "train", lambda: None)()  # a schedule-free one has modes, as a module has
        return copies


def shrunk(spec: Spec, elements: int) -> Spec:
    """To powers of two, which whole blocks of quantised state fill."""
    shape = spec.geometry({})[0]
    while math.prod(shape) > elements:
        shape[shape.index(max(shape))] = 1 << ((max(shape) - 1).bit_length() - 1)
    return spec.dense(shape)


def _step_until_steady(
    sandbox: Sandbox,
    optimizers: list[Optimizer],
    weights: list[Tensor],
    bowl: "_Bowl | None",
    least_growth: float,
    is_in_parts: bool,
) -> None:
    trace, trained = sandbox.trace, [weight for weight in weights if weight.requires_grad]

    def closure() -> Tensor:
        with optim.unobserved():
            for weight in trained:
                if weight.grad is None:
                    weight.grad = sandbox.new(Spec.of(weight), sandbox.owner(weight))
            trace.passes.append(len(trace.changes))
            loss = sandbox.new(Spec((), (), torch.float32, weights[0].device), None)
            return loss.copy_(bowl.evaluate(trained)) if bowl else loss

    closures = [closure_parameter(optimizer) for optimizer in optimizers]
    # Torch's own make all their state in the first step, but for the one that needs a closure.
    is_prompt = all(map(is_from_torch, optimizers))
    is_prompt &= all(each is None or each.default is None for each in closures)
    most, quiet_steps, quiet_ops = -math.inf, 0, 0
    closure()
    for _ in range(_MOST_STEPS):
        last, passes = (trace.calls, trace.traffic), len(trace.passes)
        trace.calls, trace.traffic = 0, Counter()
        try:
            for optimizer, parameter in zip(optimizers, closures, strict=True):
                if is_in_parts:
                    _step_in_parts(sandbox, optimizer)
                else:
                    optimizer.step(**{parameter.name: closure} if parameter else {})
        except Exception:
            # Its own schedule may have run out. But if it was making more state, another kind of trial must go on.
            if not quiet_steps or sandbox.live > most + least_growth:
                raise
            trace.calls, trace.traffic = last
            return
        trace.searches |= len(trace.passes) - passes > len(optimizers)
        if bowl:
            bowl.move(surprises=0 if sandbox.live > most + least_growth else _SURPRISES)
        closure()
        if sandbox.live > most + least_growth:
            most, quiet_steps, quiet_ops = sandbox.live, 0, 0
            continue
        quiet_steps, quiet_ops = quiet_steps + 1, quiet_ops + trace.calls
        if is_prompt or quiet_steps >= _QUIET_STEPS or (quiet_steps > 1 and quiet_ops >= _QUIET_OPS):
            return
    raise EndlessStateError(f"the optimizer's state still grows after {_MOST_STEPS} steps, so no budget holds it")


def _step_in_parts(sandbox: Sandbox, optimizer: Optimizer) -> None:
    step, changes = PartialStep(optimizer), sandbox.trace.changes
    gradients = [(weight, weight.grad) for weight in weights_in([optimizer]) if weight.grad is not None]
    for weight, _ in gradients:
        weight.grad = None
    for weight, gradient in gradients:
        start = len(changes)
        step.update([(weight, gradient)])
        sandbox.trace.updates.append((sandbox.name_of(weight) or "", start, len(changes)))
    step.finish()
    for weight, gradient in gradients:
        weight.grad = gradient


def closure_parameter(optimizer: Optimizer) -> inspect.Parameter | None:
    parameters = inspect.signature(optimizer.step).parameters.values()
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return next((each for each in named if each.name == "closure" or each.default is each.empty), None)


class _Bowl:
    """A loss that keeps an optimizer at work: an ill-conditioned quadratic, whose lowest point moves at each step."""

    def __init__(self) -> None:
        self._centres: dict[int, Tensor] = {}
        self._offsets: dict[int, Tensor] = {}
        self._surprises = 0.0

    def move(self, surprises: float) -> None:
        self._surprises = surprises
        self._centres.clear()

    @torch.no_grad()
    def evaluate(self, weights: list[Tensor]) -> Tensor:
        """Sets the gradients. At times they are stale or the loss is too high, so that rare paths are taken too."""
        is_stale, is_too_high = torch.rand(2, device="cpu") < self._surprises
        loss = 1e3 * is_too_high + torch.rand((), device="cpu") / 1e3
        for weight in weights:
            if id(weight) not in self._centres:
                self._centres[id(weight)] = torch.randn(weight.shape, device=weight.device)
            if not is_stale or id(weight) not in self._offsets:
                self._offsets[id(weight)] = weight - self._centres[id(weight)]
            offset = self._offsets[id(weight)]
            gradient = offset * torch.logspace(0, -3, weight.numel(), device=weight.device).view(weight.shape)
            weight.grad.copy_(gradient)  # type: ignore[union-attr]
            loss = loss + (gradient * offset).real.sum() / 2
        return loss
