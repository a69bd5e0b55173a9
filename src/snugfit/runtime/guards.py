"""The programs made so far, and which of them hold for a take of the model's Python."""

import zlib
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from snugfit import _torch
from snugfit._torch.flags import kernel_flags
from snugfit.capture.tape.take import Take
from snugfit.capture.tape.tape import Tape
from snugfit.graph.nodes import Slot
from snugfit.runtime.program import Binding, Program

MOST_PROGRAMS = 62  # so that ranks can compare those that hold as the bits of one number
_MOST_STEPS_REMEMBERED = 200_000


@dataclass(frozen=True, eq=False)
class Guarded:
    """A program, with the tape, the kinds of weights and torch's flags that it is for."""

    program: Program
    tape: Tape
    weights: Hashable
    flags: Hashable

    @classmethod
    def of(cls, program: Program, tape: Tape, sources: Sequence[Tensor]) -> "Guarded":
        return cls(program, tape, _weight_kinds(tape, sources), kernel_flags())


class Match(NamedTuple):
    """How a program serves a take."""

    program: Program
    bit: int
    binding: Binding
    places: dict[Slot, int]  # in the take's log
    constants: dict[Slot, Tensor]  # the rest of what the program reads
    is_permuted: bool  # some weights fill the slots of others, as under LayerDrop
    digest: int  # of what ranks must agree on

    def tensors(self, take: Take) -> dict[Slot, Tensor]:
        sources = take.log.tensors
        return {slot: sources[place] for slot, place in self.places.items()} | self.constants


class Programs:
    def __init__(self) -> None:
        self.guarded = deque[Guarded](maxlen=MOST_PROGRAMS)
        self._matches: dict[Hashable, list[Match]] = {}
        self._steps_remembered = 0

    def add(self, guarded: Guarded) -> None:
        self.guarded.append(guarded)
        self._matches.clear()

    def like(self, tape: Tape) -> list[Guarded]:
        """Those whose tapes differ from this one in numbers at most."""
        return [each for each in self.guarded if each.tape.outline == tape.outline]

    def matches(self, take: Take, rows: tuple[int, ...]) -> list[Match]:
        """`rows` has each rank's."""
        tensors, flags = take.log.tensors, kernel_flags()
        layouts = tuple(map(_torch.shard_layout, tensors)) if rows else ()
        key = take.key(), rows, flags, tuple(map(type, tensors)), layouts
        found = self._matches.get(key)
        if found is None:
            self._steps_remembered += len(take.log.steps)
            if self._steps_remembered > _MOST_STEPS_REMEMBERED:
                self._matches, self._steps_remembered = {}, 0
            found = self._matches[key] = self._match(take, rows, flags)
        return found

    def _match(self, take: Take, rows: tuple[int, ...], flags: Hashable) -> list[Match]:
        tape, places = take.tape()
        weights, found = _weight_kinds(tape, [take.log.tensors[place] for place in places]), []
        for guarded in self.like(tape):
            program, capture = guarded.program, guarded.program.capture
            binding = (guarded.weights, guarded.flags) == (weights, flags) and program.bind(tape.numbers, rows)
            if binding:
                pairs = zip(capture.sources, tape.sources, strict=True)
                moved = sorted((slot, own.slot) for slot, own in pairs if slot.kind in _WEIGHTS and slot != own.slot)
                numbers = {each.slot: each.tensor(tape.numbers) for each in capture.formulas.inputs}
                floats = [value for value in binding.sizes.values() if isinstance(value, float)]
                found.append(
                    Match(
                        program,
                        1 << self.guarded.index(guarded),
                        binding,
                        dict(zip(capture.sources, places, strict=True)),
                        {**capture.constants, **numbers},
                        bool(moved),
                        zlib.crc32(repr((capture.formulas.values(tape.numbers), floats, moved)).encode()),
                    )
                )
        return found


_WEIGHTS = ("parameter", "buffer")


def _weight_kinds(tape: Tape, sources: Sequence[Tensor]) -> Hashable:
    pairs = zip(tape.sources, sources, strict=True)
    return tuple([(type(each), _torch.shard_layout(each)) for source, each in pairs if source.slot.kind in _WEIGHTS])
