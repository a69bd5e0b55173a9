"""Finds the program that holds for a call, or has one made. On a mesh, all ranks reach the same answer together."""

import contextlib
import functools
import operator
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from snugfit import _torch
from snugfit.capture.call import BatchDims, Call, Shapes
from snugfit.capture.pipeline import Request
from snugfit.capture.state import ModelState
from snugfit.errors import BudgetError, CaptureError, PlanError
from snugfit.report.plan import Plan
from snugfit.runtime import joining, replicas
from snugfit.runtime.batch import LocalBatch
from snugfit.runtime.bridge import Run
from snugfit.runtime.collectives import Collectives
from snugfit.runtime.draws import ReplayedDraws, SeededDraws
from snugfit.runtime.growth import roomier
from snugfit.runtime.guards import Guarded, weight_kinds
from snugfit.runtime.kept import KeptWeights
from snugfit.runtime.program import Binding, Program
from snugfit.runtime.ranks import Occasion, Ranks
from snugfit.runtime.waiting import Held, WaitingRuns

Build: TypeAlias = Callable[[Request, int], Program]  # the int is the most rows on any rank

_KEPT = 62  # programs, so that ranks can compare those that suit as the bits of one number
_MANY_PLANS = 16


class Situation(NamedTuple):
    """What all ranks know of a call."""

    shapes: Shapes  # of the global batch, with one row for a rank that has none
    dims: tuple[int | None, ...] | None  # on a mesh, each input's batch dim
    rows: list[int]
    suitable: list[Guarded]
    has_gradients: int
    held: Held  # by earlier calls that wait for their backward
    agreed: Sequence[Guarded] = ()  # those whose replicated tensors are known to be equal on all ranks


class Dispatcher:
    def __init__(
        self, model: nn.Module, forward: Callable[..., Any], ranks: Ranks | None, batch_dims: BatchDims, build: Build
    ) -> None:
        self.model, self.ranks, self.plans = model, ranks, list[Plan]()
        self._forward, self._batch_dims, self._build = forward, batch_dims, build
        self._guarded = deque[Guarded](maxlen=_KEPT)
        self.kept, self.calls = KeptWeights(), 0
        self._others: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._waiting, self._is_gathered = WaitingRuns(ranks), False
        self._read_model()

    def prepare(self, call: Call) -> None:
        self._find(call, self._survey(call, self._batch_dims))

    def run(self, call: Call) -> Any:
        self.calls += 1
        if self._is_gathered:
            raise PlanError("inside gathered() the weights are not where the plan has them. Call the model itself")
        with self.ranks.contact.in_step() if self.ranks else contextlib.nullcontext():
            return self._run(call)

    def _run(self, call: Call) -> Any:
        situation = self._survey(call, self._batch_dims)
        program, binding = self._find(call, situation)
        if self.ranks and situation.dims and 0 in situation.rows:
            whole = joining.joined(call, situation.dims, situation.rows, self.ranks)
            shared = self._survey(whole, {key: None for key, _, _ in call.form.arguments})
            other, its_binding = self._find(whole, shared)
            if other.accumulating.changed_inputs:
                raise PlanError("forward changes an input in place, and so every rank needs at least one row")
            outputs = self._start(whole, shared, other, its_binding)
            own = joining.own_rows(outputs, program.output_splits, binding.sizes, situation.rows, self.ranks.rank)
            return other.capture.structure.filled(own)
        return program.capture.structure.filled(self._start(call, situation, program, binding))

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if self.ranks and not self._is_gathered:
                from snugfit.runtime import whole_weights  # importing DTensor takes a second

                self.kept.tensors.clear()
                resident = max((each.program.resident for each in self._guarded), key=lambda each: each.always)
                held = resident.always + resident.gradients * self._has_gradients() + self._waiting.held().bytes
                budget, allowance = self.plans[0].budget, self._guarded[0].program.allowance
                held = self.ranks.largest(held) + budget - allowance.room_in(budget)
                stack.enter_context(whole_weights.gathered(self.model, self.ranks, budget, held))
                stack.callback(setattr, self, "_is_gathered", False)
                self._is_gathered = True
            yield

    def _read_model(self) -> None:
        self._state = ModelState(self.model, self._forward, self._others)

    def _has_gradients(self) -> int:
        return int(any(parameter.grad is not None for parameter in self._state.parameters.values()))

    def _survey(self, call: Call, batch_dims: BatchDims) -> Situation:
        if not self._state.is_current():
            self._read_model()
        batch = LocalBatch.of(call, batch_dims) if self.ranks else None
        form, weights = (call.form, batch.dims if batch else None), weight_kinds(self._state)
        suitable = [each for each in self._guarded if each.suits(form, weights, self._state)]
        if not (batch and self.ranks):
            return Situation(call.shapes, None, [0], suitable, self._has_gradients(), self._waiting.held())

        bits = sum(1 << bit for bit, each in enumerate(self._guarded) if each in suitable)
        kept, wants_kept = self.kept.count_current(self._state.parameters), int(self.kept.is_wanted)
        shared = (replicas.read_by(each.program, self._state, call, batch.dims) for each in suitable)
        values = replicas.digest({id(tensor): tensor for each in shared for tensor in each.values()}.values())
        own = [batch.rows, batch.digest, values, bits, kept, wants_kept, self._has_gradients(), *self._waiting.held()]
        heard = self.ranks.exchange(own, Occasion.FORWARD)
        rows, digests, all_values, all_bits, kepts, *rest = map(list, zip(*heard, strict=True))
        batch.check(self.ranks, rows, digests)
        # If any rank sees something new, all capture again, and find out whether their graphs still agree.
        bits = functools.reduce(operator.and_, all_bits)
        suitable = [each for bit, each in enumerate(self._guarded) if bits >> bit & 1]
        wants_kept, has_gradients, *held = map(max, rest)
        self.kept.is_wanted = bool(wants_kept or has_gradients)
        if len(set(kepts)) > 1:
            self.kept.tensors.clear()
        shapes = batch.with_rows(sum(rows) + rows.count(0))
        agreed = suitable if len(set(all_values)) == 1 else []
        return Situation(shapes, batch.dims, rows, suitable, has_gradients, Held(*held), agreed)

    def _find(self, call: Call, situation: Situation) -> tuple[Program, Binding]:
        shapes, rows = situation.shapes, tuple(max(count, 1) for count in situation.rows)
        for guarded in situation.suitable:
            if binding := guarded.bind(shapes, rows):
                return guarded.program, binding
        earlier = [each.program for each in situation.suitable]
        wider = roomier(shapes, earlier)
        if wider != shapes and not any(program.capture.bind(wider) for program in earlier):
            with contextlib.suppress(BudgetError, CaptureError):
                guarded = self._add(call, situation, wider, max(*rows, *(program.rows for program in earlier)))
                if binding := guarded.bind(shapes, rows):
                    return guarded.program, binding
        guarded = self._add(call, situation, shapes, max(rows))
        binding = guarded.bind(shapes, rows)
        assert binding
        return guarded.program, binding

    def _add(self, call: Call, situation: Situation, shapes: Shapes, rows: int) -> Guarded:
        self.kept.tensors.clear()
        program = self._build(Request(self.model, self._forward, self._state, call.form, shapes, situation.dims), rows)
        self._others |= program.capture.reads.keys() - self._state.paths.keys()
        self._read_model()  # whose weights may have been built or sharded
        self._guarded.append(Guarded(program, (call.form, situation.dims), weight_kinds(self._state), self._state))
        self.plans.append(program.plan)
        if len(self.plans) == _MANY_PLANS:
            warnings.warn(
                f"snugfit has made {_MANY_PLANS} plans for this model. Compile it for the largest batch, and pass any "
                "number that changes from step to step as a tensor",
                stacklevel=7,
            )
        return self._guarded[-1]

    def _start(self, call: Call, situation: Situation, program: Program, binding: Binding) -> Sequence[Any]:
        """Run forward, and return its outputs."""
        if self.ranks and situation.dims is not None and not any(each.program is program for each in situation.agreed):
            replicas.reconcile(replicas.read_by(program, self._state, call, situation.dims), call.form, self.ranks)
        is_beside_others = self._waiting.make_room(program, situation.held).bytes > 0
        # Beside a call that still waits, memory is counted without kept weights.
        self.kept.prepare(program, frozenset() if is_beside_others else program.kept, self._state.parameters)
        routine = program.accumulating if situation.has_gradients or is_beside_others else program.fresh
        _check_changed_inputs(call, routine.changed_inputs)
        inputs = call.dense_tensors(call.form)
        draws, collectives = ReplayedDraws(), None
        if self.ranks and program.axes:
            draws = SeededDraws(program.axes.coordinate, self.ranks.from_rank_0)  # type: ignore[assignment]
            collectives = Collectives(program.axes, binding.counts, self.kept)
        tensors = program.tensors(self._state, inputs)
        number = next(self._waiting.numbers)
        run = Run(routine, program.capture, tensors, binding.sizes, draws, collectives, self.ranks, number)
        self._waiting.add(run)
        outputs = run.forward(program.device)
        for index in routine.changed_inputs:
            if inputs[index] is not call.tensors[index]:
                call.tensors[index].detach().copy_(inputs[index].detach())
        return outputs


def _check_changed_inputs(call: Call, changed: tuple[int, ...]) -> None:
    for index in changed:
        tensor = call.tensors[index]
        if any(other is not tensor and _torch.storage_id(other) == _torch.storage_id(tensor) for other in call.tensors):
            raise PlanError(
                f"forward changes input {call.form.inputs[index].argument!r} in place, and another input shares its "
                "memory, which a plan cannot follow. Pass a clone"
            )
