"""Keeps torch's random numbers eager's, though the plan draws them after Python has run.

Mostly nothing needs doing. But Python may ask for a draw's value, as LayerDrop does, or set the generator. Then the
draws before that one are made on scrap tensors, only to move the generator on, and each is told where to start.

To notice that Python has set a generator, each draw leaves a mark in the generator's seed until Python is done. The
mark also says which draw a restored state belongs after, as at the end of `fork_rng`.
"""

import contextlib
import itertools
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit._torch import pytree
from snugfit._torch.tape import untraced
from snugfit.capture.tape.signatures import Draw
from snugfit.capture.tape.stand_in import Metadata
from snugfit.generators import borrowed_generator, default_generator, set_state, state_of

_SEED_BYTES = 8  # with which a generator's state begins
_MARKS = itertools.count(secrets.randbits(62))


@dataclass(eq=False)
class _Pending:
    draw: Draw
    step: int
    start: "bytes | _Pending"  # a state, or the draw that it follows
    end: bytes | None = None


class Draws:
    def __init__(self, moves_on: bool) -> None:
        """Without `moves_on`, draws that are left to the plan take nothing from the generator, as on a mesh."""
        self._moves_on = moves_on
        self._by_step: dict[int, list[_Pending]] = {}
        self._marked: dict[int, _Pending] = {}
        self._last: dict[torch.device, _Pending] = {}
        self._seeds: dict[torch.device, bytes] = {}
        self._disturbed: set[torch.device] = set()
        self.were_reseeded = False

    def put_off(self, step: int, draws: Iterable[Draw]) -> None:
        for draw in draws:
            if draw.device.type == "meta":
                self._by_step.setdefault(step, [])
                continue
            generator = default_generator(draw.device)
            state, start = state_of(generator), self._position(draw.device)
            if start is None:
                self._seeds[draw.device] = state[:_SEED_BYTES]
            mark, entry = next(_MARKS), _Pending(draw, step, start or state)
            self._marked[mark] = self._last[draw.device] = entry
            self._by_step.setdefault(step, []).append(entry)
            set_state(generator, mark.to_bytes(_SEED_BYTES, "little") + state[_SEED_BYTES:])

    @contextlib.contextmanager
    def making(self, step: int) -> Iterator[None]:
        """A context in which the step draws what it would have in eager."""
        first, *_, last = self._by_step[step] * 2
        self._disturbed.add(first.draw.device)
        with borrowed_generator(first.draw.device) as generator:
            set_state(generator, self._state_after(first.start))
            yield
            last.end = state_of(generator)

    def forget(self, step: int) -> None:
        """The plan will not make this step's draws."""
        del self._by_step[step]

    @property
    def steps(self) -> set[int]:
        return set(self._by_step)

    def finish(self) -> list[bytes | None]:
        """Remove the marks. For each of the plan's draws, the state to start from if it is not the generator's own."""
        if not self._last:
            return []
        with untraced():
            return self._finish()

    def _finish(self) -> list[bytes | None]:
        for device in self._last:
            generator, position = default_generator(device), self._position(device)
            if device in self._disturbed and position:
                set_state(generator, self._state_after(position))
            elif position:
                set_state(generator, self._seeds[device] + state_of(generator)[_SEED_BYTES:])
        self._last.clear()
        if not (self._disturbed and self._moves_on):
            return []
        entries = itertools.chain.from_iterable(self._by_step.values())
        return [self._state_after(each.start) if each.draw.device in self._disturbed else None for each in entries]

    def _position(self, device: torch.device) -> _Pending | None:
        """The draw that eager's generator would stand after, or None if Python has given it a state of its own."""
        position = self._marked.get(default_generator(device).initial_seed())
        if position is not self._last.get(device):
            self._disturbed.add(device)
            self.were_reseeded = True
        return position

    def _state_after(self, position: bytes | _Pending) -> bytes:
        pending = []
        while isinstance(position, _Pending):
            pending += [] if position.end else [position]
            position = position.end or position.start
        for entry in reversed(pending):
            position = entry.end = _after(entry.draw, position) if self._moves_on else position
        return position


def _after(draw: Draw, state: bytes) -> bytes:
    with borrowed_generator(draw.device) as generator:
        set_state(generator, state)
        if draw.op is torch.ops.aten.native_dropout.default and draw.device.type == "cpu":  # a ninth of the memory
            torch.empty(draw.args[0].shape, dtype=torch.bool).bernoulli_(1 - draw.args[1])
        else:
            args, kwargs = pytree.tree_map_only(Metadata, _scrap, (draw.args, draw.kwargs))
            draw.op(*args, **kwargs)
        return state_of(generator)


def _scrap(like: Metadata) -> Tensor:
    """Ones are valid as probabilities, as weights and as deviations."""
    return torch.empty_like(like.empty()).fill_(1)
