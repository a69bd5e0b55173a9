"""Finds the program that holds for a take, or has one made. On a mesh, all ranks reach the same answer together.

Each rank has the same programs in the same order. Which of them suit its own take is for it alone to see, so whatever
follows from that is agreed before it decides a message.
"""

import contextlib
import functools
import operator
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Protocol

from torch import Tensor

from snugfit.capture.calling import Caller
from snugfit.capture.step_graph import Request
from snugfit.capture.tape.take import Take
from snugfit.capture.tape.tape import Tape
from snugfit.distributed import replicas
from snugfit.distributed.gather_cache import GatherCache
from snugfit.distributed.ranks import Alone, Occasion, Ranks
from snugfit.errors import BudgetError, RankMismatchError
from snugfit.executable import OutputSplits
from snugfit.ir.attributes import Slot
from snugfit.ir.sizes import evaluate
from snugfit.report.plan import Plan
from snugfit.runtime import joining
from snugfit.runtime.guards import Guarded, Match, Programs
from snugfit.runtime.program import Program
from snugfit.runtime.shape_buckets import relatives, roomier
from snugfit.runtime.survey import Situation

_MANY_PLANS = 16


class Compiler(Protocol):
    def program(self, request: Request, rows: int) -> Program:
        """`rows` is the most on any rank. All ranks must call it."""

    def output_splits(self, request: Request) -> OutputSplits:
        """Where each output carries the batch, which takes no plan and no message."""


class ProgramLookup:
    def __init__(
        self, caller: Caller, ranks: Ranks | None, compiler: Compiler, kept: GatherCache, plans: list[Plan]
    ) -> None:
        """Each new plan is added to `plans`."""
        self._caller, self._ranks, self._compiler, self._kept = caller, ranks, compiler, kept
        self.programs, self.plans = Programs(), plans
        self._output_splits: dict[Hashable, list[OutputSplits]] = {}  # those of no program, by a tape's outline

    def find(self, situation: Situation, take: Take) -> Match:
        match = self._match(take, situation.rows)
        if match is None:
            self.add(situation, take, take.tape()[0])
            match = self._match(take, situation.rows)
            assert match
        return match

    def add(self, situation: Situation, take: Take, tape: Tape) -> None:
        self._kept.tensors.clear()
        program = self._build(situation, tape)
        # The weights may have been built or sharded.
        parameters, log = dict(self._caller.model.named_parameters()), take.log
        for place, source in enumerate(log.sources):
            if source.slot.kind == "parameter":
                log.tensors[place] = parameters.get(source.slot.name, log.tensors[place])
        by_slot = {source.slot: tensor for source, tensor in zip(log.sources, log.tensors, strict=True)}
        self.programs.add(Guarded.of(program, tape, [by_slot[source.slot] for source in tape.sources]))
        self._caller.memory.knowledge.templates.appendleft(program.executable.interface.templates)
        self.plans.append(program.executable.plan)
        if len(self.plans) == _MANY_PLANS:
            warnings.warn(
                f"snugfit has made {_MANY_PLANS} plans for this model. Compile it for the largest batch, and see "
                "whether its Python takes a new path on each call",
                stacklevel=9,
            )

    def cuts(self, situation: Situation, take: Take) -> list[joining.Cut]:
        """Where the outputs would be split if every rank had rows."""
        tape = take.tape()[0]
        if sum(situation.rows) == 1:
            return joining.cuts_of_one_row(tape, self.programs.guarded)
        known = [
            (each.program.executable.interface.formulas, each.program.executable.output_splits)
            for each in self.programs.like(tape)
        ]
        captured = self._output_splits.setdefault(tape.outline, [])
        found = next((each for each in (*known, *captured) if each[0].bind(tape.numbers) is not None), None)
        if found is None:
            captured.append(found := self._compiler.output_splits(self._request(situation, tape)))
        formulas, splits = found
        return [split and (split.dim, evaluate(split.outer, formulas.values(tape.numbers))) for split in splits]

    def _match(self, take: Take, rows: tuple[int, ...]) -> Match | None:
        matches = [each for each in self.programs.matches(take, rows) if not each.hides_gradient_from_hook(take)]
        if self._ranks:
            return _agreed_match(matches, take, self._ranks)
        return matches[0] if matches else None

    def _build(self, situation: Situation, tape: Tape) -> Program:
        """With room for larger sizes, if the budget has it."""
        peers, like, rows = self._ranks or Alone(), self._like_on_all_ranks(tape), max(situation.rows, default=1)
        request = replace(self._request(situation, tape), earlier=[each.tape.numbers for each in like])
        related = relatives(tape, self.programs.guarded)
        larger = roomier(tape, related, like)
        if peers.largest(bool(larger)):
            most_rows = max([rows, *(each.program.executable.rows for each in related)])
            with contextlib.suppress(BudgetError):
                program = self._compiler.program(replace(request, larger_sizes=larger), most_rows)
                if not peers.largest(program.bind(tape.numbers, situation.rows) is None):
                    return program
        return self._compiler.program(request, rows)

    def _like_on_all_ranks(self, tape: Tape) -> list[Guarded]:
        like = self.programs.like(tape)
        if not self._ranks:
            return like
        bits = [1 << self.programs.guarded.index(each) for each in like]
        common = functools.reduce(operator.and_, (row[0] for row in self._ranks.exchange([sum(bits)])))
        return [each for each, bit in zip(like, bits, strict=True) if bit & common]

    def _request(self, situation: Situation, tape: Tape) -> Request:
        caller = self._caller
        form, shapes, dims = situation.call.form, situation.shapes, situation.dims
        return Request(caller.model, caller.state, form, shapes, tape, dims, update=situation.spec)


def _agreed_match(matches: Sequence[Match], take: Take, ranks: Ranks) -> Match | None:
    """The oldest program that holds on all ranks. Without one all capture again, and see whether their graphs agree."""
    shared = _read_by(matches[0], take) if matches else {}
    own = [sum(each.bit for each in matches), matches[0].digest if matches else 0, replicas.digest(shared.values())]
    bits, digests, values = map(set, zip(*ranks.exchange(own, Occasion.CHOOSING_A_PLAN), strict=True))
    if len(bits) > 1:
        common = functools.reduce(operator.and_, bits)
        return _agreed_match([each for each in matches if each.bit & common], take, ranks)
    if len(digests) > 1:
        raise RankMismatchError(
            "the ranks' Python takes different paths, to other layers, sizes or rates. Give it the same settings "
            "on all ranks, and the same seeds for `random` and NumPy"
        )
    if len(values) > 1:
        replicas.reconcile(shared, ranks)
    return matches[0] if matches else None


def _read_by(match: Match, take: Take) -> dict[Slot, Tensor]:
    split = {slot for slot, place in match.places.items() if take.log.sources[place].batch_dim is not None}
    tensors = match.tensors(take)
    read = match.program.executable.interface.read
    return {slot: tensors[slot] for slot in read if slot.kind != "parameter" and slot not in split}
