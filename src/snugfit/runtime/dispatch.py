"""One call: survey the ranks, run the model's Python, find the program that holds for its tape, and start that."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.capture.call import BatchDims, Call
from snugfit.capture.calling import Caller
from snugfit.capture.tape.assertions import Verdicts
from snugfit.capture.tape.stand_in import is_tracing
from snugfit.capture.tape.take import Take
from snugfit.distributed.collectives import Collectives
from snugfit.distributed.gather_cache import GatherCache
from snugfit.distributed.ranks import Ranks
from snugfit.errors import PlanError
from snugfit.ir.spec import dense
from snugfit.ir.update import UpdateSpec
from snugfit.report.plan import Plan
from snugfit.runtime import joining, survey
from snugfit.runtime.aliasing import refuse_overlapping_writes, shares_a_trained_weight
from snugfit.runtime.autograd import Run
from snugfit.runtime.lookup import Compiler, ProgramLookup
from snugfit.runtime.rng import ReplayedRng, SeededRng
from snugfit.runtime.survey import Situation
from snugfit.runtime.update import Update
from snugfit.runtime.updating_run import UpdatingRun
from snugfit.runtime.waiting import WaitingRuns

_NOTHING = contextlib.nullcontext()


class Dispatcher:
    def __init__(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        ranks: Ranks | None,
        batch_dims: BatchDims,
        compiler: Compiler,
    ) -> None:
        self.model, self.ranks, self.kept, self.calls = model, ranks, GatherCache(), 0
        self._caller, self._batch_dims = Caller(model, forward), batch_dims
        self.plans: list[Plan] = []
        self._lookups = defaultdict[UpdateSpec | None, ProgramLookup](
            functools.partial(ProgramLookup, self._caller, ranks, compiler, self.kept, self.plans)
        )
        self._waiting, self._is_gathered = WaitingRuns(ranks), False
        self._verdicts: Verdicts | None = None  # of the last call, whose backward may never come to check them

    def parameters(self) -> dict[str, nn.Parameter]:
        self._caller.refresh()
        return self._caller.state.parameters

    def prepare(self, call: Call, spec: UpdateSpec | None = None) -> None:
        situation = self._survey(call, spec).without_empty_ranks()
        with self.telling_failures():
            take, tape = self._caller.rehearse(situation.call, situation.shapes, situation.dims, situation.world)
        try:
            situation = _minding_aliases(situation, take)
            self._lookups[situation.spec].add(situation, take, tape)
        finally:
            take.abandon()

    def run(self, call: Call, spec: UpdateSpec | None = None, update: Update | None = None) -> Any:
        """For a whole training step there is a `spec`. If the plan has the update in it, that is run as well."""
        self.calls += 1
        if is_tracing():  # it is a part of another compiled step
            return self._caller.forward(self.model, *call.args, **call.kwargs)
        if self._is_gathered:
            raise PlanError("inside gathered() the weights are not where the plan has them. Call the model itself")
        if self._verdicts:
            self._verdicts.check()
        if self.ranks is None:
            return self._run(call, spec, update)
        with self.ranks.detector.in_step():
            return self._run(call, spec, update)

    def _run(self, call: Call, spec: UpdateSpec | None, update: Update | None) -> Any:
        situation = self._survey(call, spec)
        with self.telling_failures():
            take, result = self._caller.take(situation.call, situation.shapes, situation.dims, situation.world)
        try:
            situation = _minding_aliases(situation, take)
            start = self._start_on_the_whole_batch if 0 in situation.rows else self._start
            run, outputs = start(situation, take, update)
            if self.ranks and (0 in situation.rows or take.late_outputs):
                self._settle_own_rows(situation, take, run, outputs)
            else:
                run.deliver = take.settle(outputs)
        except BaseException:
            take.abandon()
            raise
        if take.assertions:
            self._check_assertions(take, run)
        if isinstance(run, UpdatingRun):
            run.backward()
        return result

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)  # it would hold a cast of each weight, wherever that lives
            if self.ranks and not self._is_gathered:
                from snugfit.distributed import whole_weights  # importing DTensor takes a second

                self.kept.tensors.clear()
                self._caller.refresh()
                programs = [each.program for lookup in self._lookups.values() for each in lookup.programs.guarded]
                resident = max((each.executable.on_device for each in programs), key=lambda each: each.always)
                has_gradients = survey.any_has_gradient(self._caller.state.parameters)
                held = resident.always + resident.gradients * has_gradients + self._waiting.held().bytes
                budget, allowance = self.plans[0].budget, programs[0].allowance
                held = self.ranks.largest(held) + budget - allowance.room_in(budget)
                stack.enter_context(whole_weights.gathered(self.model, self.ranks, budget, held))
                stack.callback(setattr, self, "_is_gathered", False)
                self._is_gathered = True
            yield

    def telling_failures(self) -> contextlib.AbstractContextManager[None]:
        return self.ranks.telling_failures() if self.ranks else _NOTHING

    def _survey(self, call: Call, spec: UpdateSpec | None) -> Situation:
        parameters, held = self.parameters(), self._waiting.held()
        if self.ranks is None:
            return survey.alone(call, parameters, held, spec)
        return survey.on_mesh(call, parameters, held, spec, self.ranks, self._batch_dims, self.kept)

    def _start_on_the_whole_batch(
        self, situation: Situation, take: Take, update: Update | None
    ) -> tuple[Run, Sequence[Tensor]]:
        assert self.ranks and isinstance(situation.world, joining.OnMesh)
        with self.telling_failures():
            if any(take.log.sources[~ref].slot.kind == "input" for ref in take.log.written if ref < 0):
                raise PlanError("forward changes an input in place, and so every rank needs at least one row")
        shared = situation._replace(dims=(None,) * len(situation.shapes), rows=(1,) * self.ranks.size)
        with joining.sharing_the_batch(take.log, situation.world):
            return self._start(shared, take, update)

    def _settle_own_rows(self, situation: Situation, take: Take, run: Run, outputs: Sequence[Tensor]) -> None:
        """Late outputs come with the rows of all ranks, and so do the others if some rank has none."""
        assert self.ranks
        with self.telling_failures():
            cuts = self._lookups[situation.spec].cuts(situation, take)
        own = functools.partial(joining.own_rows, rows=situation.rows, rank=self.ranks.rank)
        cuts, late_cuts = cuts[: len(take.outputs)], cuts[len(take.outputs) :]
        if deliver := take.settle(list(map(own, outputs, cuts)) if 0 in situation.rows else outputs):
            run.deliver = lambda index, value: deliver(index, own(value, late_cuts[index]))

    def _start(self, situation: Situation, take: Take, update: Update | None) -> tuple[Run, Sequence[Tensor]]:
        """Run forward, and return its outputs too."""
        match = self._lookups[situation.spec].find(situation, take)
        program, binding = match.program, match.binding
        is_beside_others = self._waiting.make_room(program, situation.held).bytes > 0
        routine = (
            program.executable.accumulating if situation.has_gradients or is_beside_others else program.executable.fresh
        )
        footprint = program.executable.footprint
        with self.telling_failures():
            program.residence.settle(footprint.homes, self._caller.state.parameters)
        given = match.tensors(take)
        refuse_overlapping_writes(take.log)
        tensors = given | {slot: dense(given[slot], order) for slot, order in program.executable.input_orders}
        draws, collectives = ReplayedRng(take.draw_starts), None
        if self.ranks and program.axes:
            # Beside a call that still waits, memory is counted without kept weights.
            keys = frozenset() if is_beside_others or match.is_permuted else program.executable.cached_gathers
            self.kept.prepare(program, keys, self._caller.state.parameters)
            draws = SeededRng(program.axes.coordinate, self.ranks.from_rank_0)  # type: ignore[assignment]
            collectives = Collectives(program.axes, binding.counts, self.kept)
        number = next(self._waiting.numbers)
        kind = functools.partial(UpdatingRun, update) if routine.updates and update else Run
        run = kind(program, routine, tensors, binding.sizes, draws, collectives, self.ranks, number)
        self._waiting.add(run)
        outputs = run.forward(program.device, bool(situation.has_gradients or is_beside_others))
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


def _minding_aliases(situation: Situation, take: Take) -> Situation:
    spec = situation.spec
    if spec and not spec.holds_gradients and torch.is_grad_enabled() and shares_a_trained_weight(take.log):
        return situation._replace(spec=spec.holding("a weight shares its memory with another tensor", by_weight=False))
    return situation
