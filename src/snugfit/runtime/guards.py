"""The programs made so far, and which of them hold for a take of the model's Python."""

import zlib
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from snugfit import _torch
from snugfit._torch.flags import kernel_flags
from snugfit.capture.tape.log import Log
from snugfit.capture.tape.take import Take
from snugfit.capture.tape.tape import Tape, numbers_of
from snugfit.ir.attributes import Slot
from snugfit.runtime.program import Binding, Program
from snugfit.spaces.home import is_offloaded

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

    def hides_gradient_from_hook(self, take: Take) -> bool:
        """Whether a weight whose gradient goes straight into `.grad` has been given a hook since."""
        slots = self.program.executable.added_in_place
        return any(_torch.hooks_see_gradient(take.log.tensors[self.places[slot]]) for slot in slots)


class _Candidate(NamedTuple):
    """A program that serves the takes of some outline, if it holds for their numbers."""

    program: Program
    bit: int
    steps: list[int]  # the places of the tape's steps in a take's log
    sources: list[int]  # and of its sources
    moved: list[tuple[Slot, Slot]]  # each slot that another weight fills, with that weight's own

    def match(self, log: Log, rows: tuple[int, ...]) -> Match | None:
        numbers = numbers_of([log.sources[at] for at in self.sources], [log.steps[at] for at in self.steps])
        interface, binding = self.program.executable.interface, self.program.bind(numbers, rows)
        if binding is None:
            return None
        places = dict(zip(interface.sources, self.sources, strict=True))
        constants = {**interface.constants, **{each.slot: each.tensor(numbers) for each in interface.formulas.inputs}}
        floats = [value for value in binding.sizes.values() if isinstance(value, float)]
        digest = zlib.crc32(repr((interface.formulas.values(numbers), floats, self.moved)).encode())
        return Match(self.program, self.bit, binding, places, constants, bool(self.moved), digest)


class Programs:
    """It remembers the matches for each take, and the candidates for takes that differ only in sizes and numbers."""

    def __init__(self) -> None:
        self.guarded = deque[Guarded](maxlen=MOST_PROGRAMS)
        self._matches: dict[Hashable, list[Match]] = {}
        self._candidates: dict[Hashable, list[_Candidate]] = {}
        self._steps_remembered = 0

    def add(self, guarded: Guarded) -> None:
        self.guarded.append(guarded)
        self._forget()

    def like(self, tape: Tape) -> list[Guarded]:
        """Those whose tapes differ from this one in numbers at most."""
        return [each for each in self.guarded if each.tape.outline == tape.outline]

    def matches(self, take: Take, rows: tuple[int, ...]) -> list[Match]:
        """`rows` has each rank's."""
        tensors, flags = take.log.tensors, kernel_flags()
        kinds = tuple(map(type, tensors)), tuple(map(_torch.shard_layout, tensors)) if rows else ()
        key = take.key(), rows, flags, kinds
        found = self._matches.get(key)
        if found is None:
            self._steps_remembered += len(take.log.steps)
            if self._steps_remembered > _MOST_STEPS_REMEMBERED:
                self._forget()
            candidates = self._candidates.get(outline := (take.outline(), flags, kinds))
            if candidates is None:
                candidates = self._candidates[outline] = list(self._candidates_for(take, flags))
            found = self._matches[key] = [match for each in candidates if (match := each.match(take.log, rows))]
        return found

    def _forget(self) -> None:
        self._matches, self._candidates, self._steps_remembered = {}, {}, 0

    def _candidates_for(self, take: Take, flags: Hashable) -> Iterator[_Candidate]:
        (tape, places), steps = take.tape(), take.needed_steps()
        weights = _weight_kinds(tape, [take.log.tensors[place] for place in places])
        for guarded in self.like(tape):
            if (guarded.weights, guarded.flags) == (weights, flags):
                pairs = zip(guarded.program.executable.interface.sources, tape.sources, strict=True)
                moved = sorted((slot, own.slot) for slot, own in pairs if slot.kind in _WEIGHTS and slot != own.slot)
                homes = guarded.program.executable.footprint.homes
                if all(homes.of(slot.name) == homes.of(own.name) for slot, own in moved):
                    yield _Candidate(guarded.program, 1 << self.guarded.index(guarded), steps, places, moved)


_WEIGHTS = ("parameter", "buffer")


def _weight_kinds(tape: Tape, sources: Sequence[Tensor]) -> Hashable:
    pairs = zip(tape.sources, sources, strict=True)
    return tuple([(_kind(each), _torch.shard_layout(each)) for source, each in pairs if source.slot.kind in _WEIGHTS])


def _kind(weight: Tensor) -> type:
    """Each program puts the weights where it needs them, so it holds wherever they are."""
    return nn.Parameter if is_offloaded(weight) else type(weight)
