"""Joins one run of generated code to autograd.

A single `autograd.Function` would return all gradients at its end, and so hold a second copy of them during
accumulation. Instead there is a chain of functions, linked by empty tensors. The last one gives the outputs. Each of
the others resumes the code until it has a few more gradients and returns them, and autograd accumulates those, hooks
and all, before it moves on to the next.

Autograd holds the outputs' gradients until their function returns. Where those are scalars, as for a loss, that costs
nothing, and so the same function also returns the first few gradients.
"""

import copy
import itertools
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from snugfit import _torch
from snugfit._torch.bindings import resume
from snugfit._torch.distributed import wants_gradient
from snugfit.distributed.ranks import Occasion, Ranks
from snugfit.errors import BudgetError, PlanError, RankMismatchError
from snugfit.executable import Owned, Routine
from snugfit.ir.attributes import Slot
from snugfit.ir.sizes import Sizes
from snugfit.ir.spec import Spec
from snugfit.runtime import blas
from snugfit.runtime.gradient_buffers import GradientBuffers
from snugfit.runtime.hooks import skip_hooks_without_gradient
from snugfit.runtime.program import Program
from snugfit.runtime.saved import SavedTensors
from snugfit.runtime.transfers import Transfers

_ONE_TRIP_BYTES = 32 << 20  # of gradients


class Run:
    """One call, from its forward to the end of its backward."""

    def __init__(
        self,
        program: Program,
        routine: Routine,
        tensors: Mapping[Slot, Tensor],
        sizes: Sizes,
        draws: Any,
        collectives: Any,
        ranks: Ranks | None,
        number: int,
        grads: object = None,
    ) -> None:
        """`grads` serves the generated code, which by default needs only a `buffer`."""
        self.routine, self.interface, self.number, self._ranks = routine, program.executable.interface, number, ranks
        self.is_waiting = False
        self.eviction: BudgetError | None = None
        self.earlier: list[weakref.ref[Run]] = []  # the calls that waited when this one began
        self.node: Callable[[], Any] = lambda: None  # the outputs' autograd node, while it lives
        self.deliver: Callable[[int, Tensor], None] | None = None  # takes each late output, with its number
        self.on_finish: Callable[[], None] | None = None
        self._tensors = tensors
        self._tangents: list[Tensor | None] = []
        self._finished: list[Tensor] = []
        self._reached: set[Slot] = set()
        self._output_specs: list[Spec | None] = []
        self._saved: SavedTensors | None = None
        # As in eager, backward reads the memory that forward did, even if `.data` is given other memory in between.
        self._memory: dict[Owned, Tensor] = {}
        weights, inputs, constants = {}, {}, {}
        for slot, tensor in tensors.items():
            memory = self._memory[slot] = _torch.local_shard(tensor).detach()
            if slot.kind == "input":
                inputs[slot.index] = memory
            elif slot.kind == "constant":
                constants[slot.index] = memory
            else:
                weights[slot.name] = memory
        self._buffers = GradientBuffers(tensors, self._reached)
        footprint = program.executable.footprint
        self._transfers = Transfers(program.residence, footprint, weights, self._parameters()) if footprint else None
        self._code: Iterator[Any] = program.generators[routine.name](
            self._transfers.weights if self._transfers else weights,
            inputs,
            constants,
            self._tangents,
            self._finished,
            draws,
            collectives,
            grads or self._buffers,
            self._transfers,
            **sizes,
        )

    def _parameters(self) -> dict[str, Tensor]:
        """By the names that the plan knows them by."""
        return {slot.name: each for slot, each in self._tensors.items() if slot.kind == "parameter"}

    def forward(self, device: torch.device, finds_gradients: bool) -> Sequence[Any]:
        """The outputs, attached to autograd. `finds_gradients` says that the weights have some, or may by backward."""
        blas.make_room(device)
        with torch.no_grad():
            outputs = [out.detach() if isinstance(out, Tensor) else out for out in resume(self._code)]
        if not (self.routine.stages or self.routine.updates):
            self._end_transfers()
            return outputs
        self._output_specs = [Spec.of(out) if isinstance(out, Tensor) else None for out in outputs]
        if self.routine.updates:
            return outputs
        self.is_waiting = True
        for index in self.routine.watched_outputs:
            self._memory[index] = outputs[index].detach()
        self._saved = SavedTensors(self.routine, self._memory)
        return self._attach(outputs, device, finds_gradients)

    def _attach(self, outputs: list[Any], device: torch.device, finds_gradients: bool) -> Sequence[Any]:
        stages = self.routine.stages
        # With nothing to add them to, gradients stay anyway, and a small step saves the trips through autograd.
        is_one_trip = not finds_gradients and self.routine.gradient_bytes <= _ONE_TRIP_BYTES
        trips = [range(len(stages))] if is_one_trip else [range(at, at + 1) for at in range(len(stages))]
        leaves = {trip: [self._tensors.get(slot) for stage in trip for slot in stages[stage]] for trip in trips}
        are_scalars = all(outputs[at].ndim == 0 and outputs[at].device == device for at in self.interface.reached_by)
        first, first_leaves = (trips[0], leaves.pop(trips[0])) if are_scalars else (range(0), [])
        link = torch.empty(0, device=device)
        for trip in reversed(leaves):
            link = _Stage.apply(self, trip, link, *leaves[trip])
        return _Outputs.apply(self, (outputs, first), link, *first_leaves)  # type: ignore[no-any-return]

    def evict(self, error: BudgetError) -> None:
        """Free what was saved for backward, which will then raise the error."""
        self.eviction = error
        self.release()

    def release(self) -> None:
        self._code = iter(())  # `close` would not free the generator's tensors on Python 3.12.3
        self._tangents.clear()
        self._finished.clear()
        self._buffers.release()
        self._end_transfers()
        self.is_waiting, self._saved, self._tensors, self._memory = False, None, {}, {}

    def _end_transfers(self) -> None:
        if self._transfers:
            self._transfers.close()

    def receive(self, tangents: Sequence[Tensor | None]) -> None:
        self._check_can_run()
        assert self._saved
        self._saved.check(self._tensors.values())
        self.is_waiting = False
        _torch.after_backward(self.release)  # which may come before the last stage, if it is for only some weights
        reached_by = self.interface.reached_by
        flags = [int(tangents[index] is not None) for index in reached_by]
        used = set(itertools.compress(reached_by, self._used_by_any(self._ranks, flags) if self._ranks else flags))
        self._reached.update(*map(reached_by.__getitem__, used))
        for index, (tangent, output) in enumerate(zip(tangents, self._output_specs, strict=True)):
            if tangent is None and output and index in reached_by:
                tangent = torch.zeros(output.shape, dtype=output.dtype, device=output.device)
            self._tangents.append(None if tangent is None else tangent.contiguous())
        if self.interface.gates and (settings := self._output_specs[-1]):
            are_open = torch.tensor([not used.isdisjoint(gate) for gate in self.interface.gates], dtype=settings.dtype)
            self._tangents[-1] = are_open.to(settings.device, non_blocking=True)

    def _check_can_run(self) -> None:
        if torch.is_grad_enabled():
            raise PlanError("a compiled step has no second derivative, so create_graph=True cannot pass through it")
        # Autograd runs the latest call first. It must not start if an earlier one of the same backward cannot follow.
        for run in (self, *(each() for each in self.earlier)):
            if run and run.eviction and (run is self or run._will_resume()):
                raise copy.copy(run.eviction)
        if not self.is_waiting:
            raise PlanError(
                "backward has already run through this call, and freed its tensors as planned: retain_graph is not "
                "supported. Add the losses and call backward once"
            )

    def _will_resume(self) -> bool:
        """Whether the running backward passes through this call, and does not just end at its outputs."""
        node = self.node()
        return node is not None and _torch.will_run(node) and any(self._wanted())

    def _used_by_any(self, ranks: Ranks, used: list[int]) -> list[int]:
        """A gradient is the sum over ranks, whichever of them used the output."""
        own = [self.number, zlib.crc32(bytes(self._wanted())), zlib.crc32(bytes(used))]
        numbers, wanted, digests = zip(*ranks.exchange(own, Occasion.BACKWARD), strict=True)
        if len(set(numbers)) > 1:
            raise RankMismatchError(f"the ranks run backward through different calls: by rank, numbers {list(numbers)}")
        if len(set(wanted)) > 1:
            raise RankMismatchError("the ranks run backward for different weights. Give all of them the same `inputs`")
        return used if len(set(digests)) == 1 else list(map(max, zip(*ranks.gather(used), strict=True)))

    def _wanted(self) -> Iterator[bool]:
        """For each gradient, whether the running backward asks for it."""
        stage = self.node()
        while stage is not None:
            stage, *leaves = (node for node, _ in stage.next_functions)
            yield from map(wants_gradient, leaves)

    def gradients(self, stages: range) -> list[Tensor | None]:
        return [gradient for stage in stages for gradient in self._resume(stage)]

    def _resume(self, stage: int) -> list[Tensor | None]:
        """Resume backward until the stage's gradients exist. As in eager, one that no used output reaches is None."""
        slots = self.routine.stages[stage]
        if stage and self._saved:
            self._saved.check_stage(stage)
        resume(self._code)
        gradients = [self._gradient(slot, local) for slot, local in zip(slots, self._finished, strict=True)]
        self._finished.clear()
        if stage == len(self.routine.stages) - 1:
            self._run_to_the_end()
        return gradients

    def _run_to_the_end(self) -> None:
        resume(self._code)
        self.release()
        if self.on_finish:
            self.on_finish()

    def _gradient(self, slot: Slot, local: Tensor) -> Tensor | None:
        if self.deliver and slot in self.interface.late_outputs:
            self.deliver(self.interface.late_outputs[slot], local)
            return None
        if self._buffers.was_added(slot):
            return None
        if slot not in self._reached:
            skip_hooks_without_gradient(self._tensors[slot])
            return None
        return _torch.sharded_like(self._tensors[slot], local)


class _Outputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, given: tuple[list[Any], range], link: Tensor, *_leaves: Tensor) -> tuple[Any, ...]:
        run.node = weakref.ref(ctx)
        (outputs, ctx.stages), ctx.run, ctx.link = given, run, link.detach()
        ctx.set_materialize_grads(False)
        reached_by = run.interface.reached_by
        ctx.mark_non_differentiable(
            *(out for i, out in enumerate(outputs) if isinstance(out, Tensor) and i not in reached_by)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Any, ...]:
        ctx.run.receive(tangents)
        blas.make_room(ctx.link.device)
        gradients = ctx.run.gradients(ctx.stages)
        # The link is on the step's device, so that the whole chain runs on that device's thread.
        return None, None, ctx.link, *gradients


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, stages: range, link: Tensor, *_leaves: Tensor) -> Tensor:
        ctx.run, ctx.stages = run, stages
        return link.new_empty(0)

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Any, ...]:
        return None, None, link, *ctx.run.gradients(ctx.stages)
