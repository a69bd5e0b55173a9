"""Finds the program that holds for a call, or has one made. On a mesh, all ranks reach the same answer together."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from torch import nn

from snugfit.capture.call import BatchDims, Call, CallForm, Shapes
from snugfit.capture.pipeline import Request
from snugfit.capture.state import ModelState
from snugfit.graph.sizes import Sizes
from snugfit.graph.step import BATCH, FIRST_ROW
from snugfit.runtime.batch import LocalBatch
from snugfit.runtime.bridge import Run
from snugfit.runtime.collectives import Collectives
from snugfit.runtime.draws import ReplayedDraws, SeededDraws
from snugfit.runtime.program import Program
from snugfit.runtime.ranks import Ranks

Build: TypeAlias = Callable[[Request, int], Program]  # the int is the most rows on any rank


@dataclass
class _Kind:
    """Calls that can share a program if their sizes allow: the same form, Python state and kinds of weights."""

    key: tuple[CallForm, list[Any], dict[str, Hashable]]
    programs: list[Program] = field(default_factory=list)
    matches: dict[tuple[Shapes, int], tuple[Program, Sizes]] = field(default_factory=dict)


@dataclass(frozen=True)
class Match:
    program: Program
    sizes: Sizes
    rows: list[int]  # each rank's
    accumulating: bool


class Dispatcher:
    def __init__(
        self, model: nn.Module, forward: Callable[..., Any], ranks: Ranks | None, batch_dims: BatchDims, build: Build
    ) -> None:
        self.model, self.programs = model, list[Program]()
        self._forward, self._ranks, self._batch_dims, self._build = forward, ranks, batch_dims, build
        self._kinds: list[_Kind] = []
        self._runs: weakref.WeakSet[Run] = weakref.WeakSet()
        self.read_model()

    def read_model(self) -> None:
        self._state = ModelState(self.model)
        self._description = self._state.describe()

    def match(self, call: Call) -> Match:
        key = self._key(call)
        index = next((index for index, kind in reversed(list(enumerate(self._kinds))) if kind.key == key), -1)
        has_gradients = any(parameter.grad is not None for parameter in self._state.parameters.values())
        waiting = [run.routine for run in self._runs if run.is_waiting]
        held = sum(routine.waiting for routine in waiting)
        worst_backward = max((routine.accumulating_peak - routine.waiting for routine in waiting), default=0)
        shapes, dims, rows = call.shapes, None, [0]

        if self._ranks:
            batch = LocalBatch.of(call, self._batch_dims)
            table = self._ranks.exchange([batch.rows, batch.digest, index, has_gradients, held, worst_backward])
            rows, digests, indices, *figures = map(list, zip(*table, strict=True))
            batch.check(self._ranks, rows, digests)
            # If any rank sees something new, all capture again, and find out whether their graphs still agree.
            index = index if len(set(indices)) == 1 else -1
            has_gradients, held, worst_backward = map(max, figures)  # type: ignore[assignment]
            shapes, dims = batch.with_rows(sum(rows)), batch.dims

        kind = self._kinds[index] if index >= 0 else _Kind(key)
        if (shapes, max(rows)) not in kind.matches:
            request = Request(self.model, self._forward, self._state, call.form, shapes, dims)
            kind.matches[shapes, max(rows)] = self._serving(kind, request, max(rows))
        if index < 0:
            self._kinds.append(kind)
        program, sizes = kind.matches[shapes, max(rows)]
        if held:
            program.check_room_beside(held, worst_backward)
        return Match(program, sizes, rows, accumulating=bool(has_gradients or held))

    def run(self, call: Call) -> Any:
        match, ranks = self.match(call), self._ranks
        program = match.program
        routine = program.accumulating if match.accumulating else program.fresh
        tensors = program.tensors(self._state, call.dense_tensors(call.form))
        if ranks:
            sizes = {**match.sizes, BATCH.name: match.rows[ranks.rank], FIRST_ROW.name: sum(match.rows[: ranks.rank])}
            run = Run(
                routine, tensors, sizes, SeededDraws(ranks.rank, ranks.from_rank_0), Collectives(ranks, match.rows)
            )
        else:
            run = Run(routine, tensors, match.sizes, ReplayedDraws(), None)
        self._runs.add(run)
        return program.capture.structure.filled(run.forward(program.device))

    def _key(self, call: Call) -> tuple[CallForm, list[Any], dict[str, Hashable]]:
        if not self._state.is_current():
            self.read_model()
        state = self._state
        # On a mesh every parameter ends up contiguous, whatever it was when compiled.
        weights = [
            (p.requires_grad, p.dtype, p.device, p.shape, self._ranks or p.stride()) for p in state.parameters.values()
        ]
        buffers = [(b.dtype, b.device, b.shape, b.stride()) for b in state.buffers.values()]
        return call.form, [*weights, *buffers], self._description

    def _serving(self, kind: _Kind, request: Request, rows: int) -> tuple[Program, Sizes]:
        for program in kind.programs:
            sizes = program.capture.bind(request.shapes)
            if sizes is not None and rows <= program.rows:
                return program, sizes
        program = self._build(request, rows)
        kind.programs.append(program)
        self.programs.append(program)
        return program, program.capture.step.sizes
