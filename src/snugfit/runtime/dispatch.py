"""One call: run the model's Python, find the program that holds for its tape or have one made, and start that.

On a mesh, all ranks reach the same answer together.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from snugfit import _torch
from snugfit.capture.call import BatchDims, Call, Shapes
from snugfit.capture.calling import Caller, OneDevice
from snugfit.capture.pipeline import Request
from snugfit.capture.tape.assertions import Verdicts
from snugfit.capture.tape.log import World
from snugfit.capture.tape.stand_in import is_tracing
from snugfit.capture.tape.take import Take
from snugfit.capture.tape.tape import Tape
from snugfit.errors import BudgetError, PlanError, RankMismatchError
from snugfit.graph.nodes import Slot
from snugfit.graph.spec import dense
from snugfit.report.plan import Plan
from snugfit.runtime import joining, replicas
from snugfit.runtime.batch import LocalBatch
from snugfit.runtime.bridge import Run
from snugfit.runtime.collectives import Collectives
from snugfit.runtime.draws import ReplayedDraws, SeededDraws
from snugfit.runtime.growth import roomier
from snugfit.runtime.guards import Guarded, Match, Programs
from snugfit.runtime.kept import KeptWeights
from snugfit.runtime.program import Program
from snugfit.runtime.ranks import Occasion, Ranks
from snugfit.runtime.waiting import Held, WaitingRuns

Build: TypeAlias = Callable[[Request, int], Program]  # the int is the most rows on any rank

_MANY_PLANS = 16
_ONE_DEVICE = OneDevice()


class Situation(NamedTuple):
    """What all ranks know of a call before its Python runs."""

    shapes: Shapes  # of the global batch
    dims: tuple[int | None, ...] | None  # on a mesh, each input's batch dim
    rows: tuple[int, ...]  # on a mesh, each rank's
    world: World
    has_gradients: int
    held: Held  # by earlier calls that wait for their backward


class Dispatcher:
    def __init__(
        self, model: nn.Module, forward: Callable[..., Any], ranks: Ranks | None, batch_dims: BatchDims, build: Build
    ) -> None:
        self.model, self.ranks, self.plans = model, ranks, list[Plan]()
        self._caller, self._batch_dims, self._build = Caller(model, forward), batch_dims, build
        self._programs, self.kept, self.calls = Programs(), KeptWeights(), 0
        self._waiting, self._is_gathered = WaitingRuns(ranks), False
        self._verdicts: Verdicts | None = None  # of the last call, whose backward may never come to check them

    def prepare(self, call: Call) -> None:
        situation = self._survey(call, least_rows=1)
        with self._telling_failures():
            take, tape = self._caller.rehearse(call, situation.shapes, situation.dims, situation.world)
        try:
            self._add(call, situation, take, tape)
        finally:
            take.abandon()

    def run(self, call: Call) -> Any:
        self.calls += 1
        if is_tracing():  # it is a part of another compiled step
            return self._caller.forward(self.model, *call.args, **call.kwargs)
        if self._is_gathered:
            raise PlanError("inside gathered() the weights are not where the plan has them. Call the model itself")
        if self._verdicts:
            self._verdicts.check()
        if self.ranks is None:
            return self._run(call)
        with self.ranks.contact.in_step():
            return self._run(call)

    def _run(self, call: Call) -> Any:
        situation = self._survey(call)
        with self._telling_failures():
            take, result = self._caller.take(call, situation.shapes, situation.dims, situation.world)
        try:
            if 0 in situation.rows:
                run, outputs = self._start_on_the_whole_batch(call, situation, take)
            else:
                run, outputs = self._start(call, situation, take)
        except BaseException:
            take.abandon()
            raise
        run.deliver = take.settle(outputs)
        if take.assertions:
            self._check_assertions(take, run)
        return result

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if self.ranks and not self._is_gathered:
                from snugfit.runtime import whole_weights  # importing DTensor takes a second

                self.kept.tensors.clear()
                self._caller.refresh()
                programs = [each.program for each in self._programs.guarded]
                resident = max((each.resident for each in programs), key=lambda each: each.always)
                held = resident.always + resident.gradients * self._has_gradients() + self._waiting.held().bytes
                budget, allowance = self.plans[0].budget, programs[0].allowance
                held = self.ranks.largest(held) + budget - allowance.room_in(budget)
                stack.enter_context(whole_weights.gathered(self.model, self.ranks, budget, held))
                stack.callback(setattr, self, "_is_gathered", False)
                self._is_gathered = True
            yield

    def _telling_failures(self) -> contextlib.AbstractContextManager[None]:
        return self.ranks.telling_failures() if self.ranks else _NOTHING

    def _has_gradients(self) -> int:
        return int(any([parameter.grad is not None for parameter in self._caller.state.parameters.values()]))  # noqa: C419

    def _survey(self, call: Call, least_rows: int = 0) -> Situation:
        self._caller.refresh()
        if not self.ranks:
            return Situation(call.shapes, None, (), _ONE_DEVICE, self._has_gradients(), self._waiting.held())
        batch = LocalBatch.of(call, self._batch_dims)
        kept, wants_kept = self.kept.count_current(self._caller.state.parameters), int(self.kept.is_wanted)
        own = [batch.rows, batch.digest, kept, wants_kept, self._has_gradients(), *self._waiting.held()]
        rows, digests, kepts, *rest = map(list, zip(*self.ranks.exchange(own, Occasion.FORWARD), strict=True))
        batch.check(self.ranks, rows, digests)
        wants_kept, has_gradients, *held = map(max, rest)
        self.kept.is_wanted = bool(wants_kept or has_gradients)
        if len(set(kepts)) > 1:
            self.kept.tensors.clear()
        world, counts = joining.OnMesh(self.ranks, rows), tuple(max(count, least_rows) for count in rows)
        return Situation(batch.with_rows(sum(counts)), batch.dims, counts, world, has_gradients, Held(*held))

    def _find(self, call: Call, situation: Situation, take: Take) -> Match:
        match = self._agreed_match(take, situation.rows)
        if match is None:
            self._add(call, situation, take, take.tape()[0])
            match = self._agreed_match(take, situation.rows)
            assert match
        return match

    def _agreed_match(self, take: Take, rows: tuple[int, ...]) -> Match | None:
        matches = self._programs.matches(take, rows)
        if not self.ranks:
            return matches[0] if matches else None
        shared = replicas.read_by(matches[0], take) if matches else {}
        own = [matches[0].bit, matches[0].digest, replicas.digest(shared.values())] if matches else [0, 0, 0]
        bits, digests, values = map(set, zip(*self.ranks.exchange(own, Occasion.CHOOSING_A_PLAN), strict=True))
        # If any rank sees something new, all capture again, and find out whether their graphs still agree.
        if len(bits) > 1 or not matches:
            return None
        if len(digests) > 1:
            raise RankMismatchError(
                "the ranks' Python takes different paths, to other layers, sizes or rates. Give it the same settings "
                "on all ranks, and the same seeds for `random` and NumPy"
            )
        if len(values) > 1:
            replicas.reconcile(shared, self.ranks)
        return matches[0]

    def _add(self, call: Call, situation: Situation, take: Take, tape: Tape) -> None:
        self.kept.tensors.clear()
        like, rows = self._programs.like(tape), max(situation.rows, default=1)
        earlier = [each.tape.numbers for each in like]
        request = Request(self.model, self._caller.state, call.form, situation.shapes, tape, situation.dims, earlier)
        most_rows, room, program = max([rows, *(each.program.rows for each in like)]), roomier(tape, like), None
        if self.ranks.largest(bool(room)) if self.ranks else room:
            with contextlib.suppress(BudgetError):
                program = self._build(replace(request, room=room), most_rows)
        if not (program and program.bind(tape.numbers, situation.rows)):
            program = self._build(request, rows)
        # The weights may have been built or sharded.
        parameters, log = dict(self.model.named_parameters()), take.log
        for place, source in enumerate(log.sources):
            if source.slot.kind == "parameter":
                log.tensors[place] = parameters.get(source.slot.name, log.tensors[place])
        by_slot = {source.slot: tensor for source, tensor in zip(log.sources, log.tensors, strict=True)}
        self._programs.add(Guarded.of(program, tape, [by_slot[source.slot] for source in tape.sources]))
        self._caller.memory.knowledge.templates.appendleft(program.capture.templates)
        self.plans.append(program.plan)
        if len(self.plans) == _MANY_PLANS:
            warnings.warn(
                f"snugfit has made {_MANY_PLANS} plans for this model. Compile it for the largest batch, and see "
                "whether its Python takes a new path on each call",
                stacklevel=9,
            )

    def _start_on_the_whole_batch(self, call: Call, situation: Situation, take: Take) -> tuple[Run, Sequence[Tensor]]:
        assert self.ranks and isinstance(situation.world, joining.OnMesh)
        if any(take.log.sources[~ref].slot.kind == "input" for ref in take.log.written if ref < 0):
            raise PlanError("forward changes an input in place, and so every rank needs at least one row")
        cuts = joining.cuts(take, take.tape()[0], self._programs.guarded, sum(situation.rows))
        joining.share_the_batch(take, situation.world)
        shared = situation._replace(dims=(None,) * len(call.tensors), rows=(1,) * self.ranks.size)
        run, outputs = self._start(call, shared, take)
        return run, joining.own_rows(outputs, cuts, situation.rows, self.ranks.rank)

    def _start(self, call: Call, situation: Situation, take: Take) -> tuple[Run, Sequence[Tensor]]:
        """Run forward, and return its outputs too."""
        match = self._find(call, situation, take)
        program, binding = match.program, match.binding
        is_beside_others = self._waiting.make_room(program, situation.held).bytes > 0
        routine = program.accumulating if situation.has_gradients or is_beside_others else program.fresh
        given = match.tensors(take)
        if routine.changed:
            _check_changed(given, routine.changed)
        tensors = given | {slot: dense(given[slot], order) for slot, order in program.input_orders}
        draws, collectives = ReplayedDraws(take.draw_starts), None
        if self.ranks and program.axes:
            # Beside a call that still waits, memory is counted without kept weights.
            keys = frozenset() if is_beside_others or match.is_permuted else program.kept
            self.kept.prepare(program, keys, self._caller.state.parameters)
            draws = SeededDraws(program.axes.coordinate, self.ranks.from_rank_0)  # type: ignore[assignment]
            collectives = Collectives(program.axes, binding.counts, self.kept)
        number = next(self._waiting.numbers)
        run = Run(routine, program.capture, tensors, binding.sizes, draws, collectives, self.ranks, number)
        self._waiting.add(run)
        outputs = run.forward(program.device)
        for slot in routine.changed:
            if tensors[slot] is not given[slot]:
                given[slot].detach().copy_(tensors[slot].detach())
        return run, outputs

    def _check_assertions(self, take: Take, run: Run) -> None:
        """On a GPU that waits for the end of backward, when the device has all its work and so does not stand idle."""
        late = [each for each in take.assertions if type(each.holds) is not Tensor]
        verdicts = self._verdicts = Verdicts([each for each in take.assertions if type(each.holds) is Tensor])
        if verdicts.are_in or not run.is_waiting:
            verdicts.check()

        def finish() -> None:
            verdicts.check()
            Verdicts([each for each in late if type(each.holds) is Tensor]).check()

        run.on_finish = finish


_NOTHING = contextlib.nullcontext()


def _check_changed(tensors: Mapping[Slot, Tensor], changed: Sequence[Slot]) -> None:
    others = [tensor for slot, tensor in tensors.items() if slot.kind in ("input", "constant")]
    for slot in changed:
        tensor = tensors[slot]
        if any(other is not tensor and _torch.storage_id(other) == _torch.storage_id(tensor) for other in others):
            raise PlanError(
                f"forward changes {slot.name if slot.kind == 'input' else 'a tensor'} in place, and another input "
                "shares its memory, which a plan cannot follow. Pass a clone"
            )
