"""What an optimizer keeps and what it borrows, found by stepping a copy of it on fake tensors.

One trace, at the weights' whole sizes, gives the cost of every sharding. Fakes have no values and hide what a custom
kernel allocates. So where either matters, the optimizer first trains a miniature of the model, on real tensors, and the
run on fakes follows the path that it took. That is how L-BFGS comes to fill its history.
"""

import functools
import itertools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from torch import nn
from torch.optim import Optimizer

from snugfit.capture.snapshot import Snapshot
from snugfit.cost.device import Device
from snugfit.cost.optimizer import instances
from snugfit.cost.optimizer.divisibility import Divisibility, divisibility
from snugfit.cost.optimizer.sandbox import Block, Trace
from snugfit.cost.optimizer.trial import EndlessStateError, NoOptimizerError, Trial, shrunk
from snugfit.errors import PlanError
from snugfit.ir.attributes import UpdateCost
from snugfit.ir.spec import Spec

MakeOptimizer: TypeAlias = Callable[[list[nn.Parameter]], Any]
GivenOptimizer: TypeAlias = MakeOptimizer | Optimizer | Sequence[Any] | Mapping[str, Any]

_GATHERED = 5  # copies of a weight: itself, its gradient, its state, and the buffers of a gather
_UNTRIED = 3  # more of its largest tensor, which a line search may hold on a path that the trial did not take
# The elements of a miniature's weight: enough to choose a path, and enough for an 8-bit optimizer to quantise it.
_TINY, _QUANTISED = 64, 1 << 14


@dataclass(frozen=True)
class OptimizerCost:
    state: int = 0  # all that it holds while forward and backward run
    temporaries: int = 0
    seconds: float = 0.0


def is_optimizer(given: object) -> bool:
    """Whether `optimizer=` can be given this."""
    return callable(given) or (not isinstance(given, Iterator) and bool(instances.optimizers_in(given)))


@dataclass
class OptimizerProfile:
    given: GivenOptimizer | None
    model: nn.Module
    parameters: Mapping[str, nn.Parameter]
    wholes: Mapping[str, Spec]  # of all the parameters
    trained: Collection[str]
    as_on_gpu: bool
    is_in_graph: bool = False  # each weight's update is an op of the step

    @classmethod
    def of(cls, given: GivenOptimizer | None, model: nn.Module) -> "OptimizerProfile":
        parameters = dict(model.named_parameters())
        wholes = {name: Spec.of(each).dense(tuple(each.shape)) for name, each in parameters.items()}
        trained = {name for name, each in parameters.items() if each.requires_grad}
        return cls(given, model, parameters, wholes, trained, as_on_gpu=False)

    def divisibility(self) -> Divisibility:
        if self.given is None:
            return Divisibility(True, frozenset(self.trained))
        before = Snapshot(self.model)
        try:
            return divisibility(self._trials(self.wholes))
        finally:
            before.restore()

    @functools.cached_property
    def whole(self) -> Trace:
        return self._trace(self.wholes) if self.given is not None and self.trained else Trace()

    def cost(self, shards: Mapping[str, Spec], device: Device) -> OptimizerCost:
        """On a rank that holds these parts of the weights."""
        sizes, fractions = {name: self.wholes[name].nbytes({}) for name in shards}, self._fractions(shards)
        whole = _cost(self.whole, {}, device)
        if all(shard.shape == self.wholes[name].shape for name, shard in shards.items()):
            return whole
        if self.whole.has_subclasses:  # quantised state is made from each rank's own piece, and depends on its size
            return _cost(self._trace(shards), {}, device)
        own = _cost(self.whole, fractions, device)
        if not self.whole.gathers:
            return own
        largest = max(size for name, size in sizes.items() if name in self.trained)
        return replace(whole, state=own.state, temporaries=whole.temporaries + _GATHERED * largest)

    def update_costs(self, shards: Mapping[str, Spec], device: Device) -> dict[str, UpdateCost]:
        """The same for each weight, if it is updated by itself."""
        trace, fractions = self.whole, self._fractions(shards)
        is_sharded = any(fraction < 1 for fraction in fractions.values())
        gathers = is_sharded and trace.gathers and not trace.has_subclasses
        if is_sharded and trace.has_subclasses:
            trace, fractions = self._trace(shards), {}
        live = _live_bytes(trace, {} if gathers else fractions, device)
        temporaries, state = Counter[str](), Counter[str]()
        for name, start, stop in trace.updates:
            temporaries[name] = max(temporaries[name], max(live[start : stop + 1]) - max(live[start], live[stop]))
            state[name] += live[stop] - live[start]
        traffic = {name: trace.traffic[name] * (1 if gathers else fractions.get(name, 1)) for name in shards}
        calls = trace.calls / max(len(temporaries), 1) * device.call_seconds
        return {
            name: UpdateCost(
                shard.nbytes({}),
                max(state[name], 0),
                temporaries[name] + gathers * _GATHERED * self.wholes[name].nbytes({}),
                calls + traffic[name] / device.bandwidth,
                int(traffic[name]),
            )
            for name, shard in shards.items()
        }

    def own_state(self, shards: Mapping[str, Spec]) -> dict[str, tuple[int, ...]]:
        """For each weight, the bytes of each tensor of its state that can be offloaded."""
        trace, fractions = self.whole, self._fractions(shards)
        if trace.has_subclasses and any(fraction < 1 for fraction in fractions.values()):
            trace, fractions = self._trace(shards), {}
        return {
            name: tuple(math.ceil(nbytes * fractions.get(owner or "", 1)) for nbytes, owner in blocks)
            for name, blocks in trace.own_state.items()
        }

    def _fractions(self, shards: Mapping[str, Spec]) -> dict[str, float]:
        return {name: shard.nbytes({}) / max(self.wholes[name].nbytes({}), 1) for name, shard in shards.items()}

    def _trials(self, specs: Mapping[str, Spec]) -> list[Trial]:
        given = self.given, self.parameters, specs, self.trained, self.as_on_gpu
        copies = instances.copied, instances.without_state, instances.rebuilt
        return [Trial(*given, copy, self.is_in_graph) for copy in copies]

    def _trace(self, specs: Mapping[str, Spec]) -> Trace:
        failures: list[Exception] = []
        before = Snapshot(self.model)
        for attempt in self._attempts(specs):
            try:
                trace = attempt()
                break
            except (NoOptimizerError, EndlessStateError):
                raise
            except Exception as error:
                failures.append(error)
            finally:  # a model that makes its own optimizer may also have stored it
                before.restore()
        else:
            raise PlanError(
                f"the optimizer cannot be sized, as a trial step raised {type(failures[0]).__name__}: {failures[0]}. "
                "If it does work, pass optimizer=None, and take what it needs off the budget"
            ) from failures[0]
        if not trace.has_updated:
            warnings.warn(
                "the optimizer's step changed no weight in a trial, so its memory may not be counted. If it works "
                "through other optimizers, as in gradient hooks, pass those as optimizer=",
                stacklevel=2,
            )
        return trace

    def _attempts(self, specs: Mapping[str, Spec]) -> Iterator[Callable[[], Trace]]:
        """From the most faithful to the least."""
        trials = self._trials(specs)
        yield from (functools.partial(_guided, trial) for trial in trials)
        yield trials[0].on_fakes
        yield from (functools.partial(_scaled_up, trial) for trial in trials)


def _guided(trial: Trial) -> Trace:
    trace = trial.on_fakes()
    # A kernel's workspace on the CPU says nothing of a GPU that is not there.
    is_present = not trial.as_on_gpu or any(spec.device.type == "cuda" for spec in trial.specs.values())
    if trace.custom_ops and is_present:
        return trial.on_fakes(guide=trial.in_miniature(_QUANTISED))
    return trial.on_fakes(guide=trial.in_miniature(_TINY)) if trace.has_guessed else trace


def _scaled_up(trial: Trial) -> Trace:
    """For one that cannot run on fakes at all, as when it calls NumPy or launches a kernel itself."""
    trace, trained = trial.in_miniature(_QUANTISED), {name: trial.specs[name] for name in trial.trained}
    ratios: dict[str | None, float] = {
        name: spec.numel({}) / max(shrunk(spec, _QUANTISED).numel({}), 1) for name, spec in trained.items()
    }
    most = max(ratios.values())
    changes = [Block(int(nbytes * ratios.get(owner, most)), owner) for nbytes, owner in trace.changes]
    traffic = type(trace.traffic)({owner: int(n * ratios.get(owner, most)) for owner, n in trace.traffic.items()})
    own_state = {
        name: [Block(int(nbytes * ratios.get(owner, most)), owner) for nbytes, owner in blocks]
        for name, blocks in trace.own_state.items()
    }
    return replace(trace, changes=changes, own_state=own_state, traffic=traffic, has_subclasses=False)


def _live_bytes(trace: Trace, fractions: Mapping[Any, float], device: Device) -> list[int]:
    """Before the trace's first change, and after each."""

    @functools.cache
    def allocated(block: Block) -> int:
        size = device.allocated(math.ceil(abs(block.nbytes) * fractions.get(block.owner, 1)))
        return size if block.nbytes > 0 else -size

    return list(itertools.accumulate(map(allocated, trace.changes), initial=0))


def _cost(trace: Trace, fractions: Mapping[Any, float], device: Device) -> OptimizerCost:
    live = _live_bytes(trace, fractions, device)
    state = max([0, *(live[moment] for moment in trace.passes)])
    moved = sum(nbytes * fractions.get(owner, 1) for owner, nbytes in trace.traffic.items())
    untried = _UNTRIED * max(after - before for before, after in itertools.pairwise(live)) if trace.searches else 0
    return OptimizerCost(
        state + untried, max(live) - state, trace.calls * device.call_seconds + moved / device.bandwidth
    )
