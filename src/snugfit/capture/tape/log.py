"""A tape as it is being written, with the real tensors behind it. It can work out the values that need no weights."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from snugfit import lazy
from snugfit.capture.tape.draws import Draws
from snugfit.capture.tape.origins import Origin
from snugfit.capture.tape.signatures import tensors_in
from snugfit.capture.tape.tape import Source, Step

_SMALL = 1 << 16  # bytes. Such values are remembered, so that a loop of questions does not start afresh each time
_DETACHING = (Tensor.detach, torch.detach, Tensor.data.__get__, torch.ops.aten.detach.default)  # type: ignore[attr-defined]


class Unknowable(Exception):
    """The value depends on weights or on gradients."""


class World(Protocol):
    """Where values come from."""

    is_alone: bool  # so that reading one costs no message
    has_backward: bool  # if not, custom autograd functions stay whole

    def whole(self, tensor: Tensor, source: Source) -> Tensor:
        """A source as the model sees it."""

    def agreed(self, drawn: Tensor) -> Tensor:
        """The random numbers that all ranks go by."""


class Log:
    def __init__(self, world: World, draws: Draws) -> None:
        self.steps: list[Step] = []
        self.origins: list[Origin] = []
        self.sources: list[Source] = []
        self.tensors: list[Tensor] = []  # behind the sources
        self.bases: dict[int, int] = {}  # for each view, the ref that owns its memory
        self.written: set[int] = set()  # the owners of memory that some step changes
        self.drawn: dict[int, list[Tensor]] = {}  # the results of random steps that have been made, by their index
        self.world, self.draws = world, draws
        self.remembered: dict[int, Tensor] = {}
        self.handles: list[RemovableHandle] = []  # of the hooks that Python has put on real tensors

    def base(self, ref: int) -> int:
        return self.bases.get(ref, ref)

    def last_change(self, ref: int) -> int:
        """The index of the step that made the tensor or last wrote to its memory, and so gave it its `grad_fn`."""
        for index in reversed(range(len(self.steps))):
            if ref in self._made_by(index) or self.base(ref) in self._written_by(index):
                return index
        return -1

    def views_sharing_history(self, ref: int) -> set[int]:
        """The tensor's base and all views of that, as autograd sees them: a detached alias is a base of its own."""
        roots: dict[int, int] = {}
        for signature, operands, results in self.steps:
            for made, result in zip(results, signature.results, strict=True):
                if result.aliases is not None and not result.is_operand and signature.call.function not in _DETACHING:
                    roots[made] = roots.get(operands[result.aliases], operands[result.aliases])
        root = roots.get(ref, ref)
        return {root, *(view for view, own in roots.items() if own == root)}

    def values(self, refs: Sequence[int], with_weights: bool = False) -> list[Tensor]:
        """What the tensors hold at the end of the steps so far. Call it untraced, and do not change them."""
        indices = self._steps_behind(refs, with_weights)
        last_uses = {ref: index for index in indices for ref in self.steps[index].operands} | dict.fromkeys(refs, -1)
        values: dict[int, Tensor] = {}

        def value(ref: int) -> Tensor:
            if ref not in values:
                values[ref] = self.remembered[ref] if self._is_remembered(ref) else self._source(ref)
            return values[ref]

        for index in indices:
            signature, operands, results = self.steps[index]
            likes = enumerate(signature.call.operands)
            given = [value(operands[at]) if at in signature.reads else like.empty() for at, like in likes]
            values.update(zip(results, self._run(index, given), strict=True))
            del given
            self.remembered |= {ref: values[ref] for ref in results if values[ref].untyped_storage().nbytes() <= _SMALL}
            for ref in operands:
                if last_uses[ref] == index:
                    values.pop(ref, None)
        return list(map(value, refs))

    def needs_weights(self, ref: int) -> bool:
        try:
            self._steps_behind([ref], with_weights=False)
        except Unknowable:
            return True
        return False

    def _run(self, index: int, given: list[Tensor]) -> list[Tensor]:
        signature = self.steps[index].signature
        if index in self.drawn:
            pairs = zip(signature.results, self.drawn[index], strict=True)
            return [
                drawn.clone() if each.aliases is None else given[each.aliases].copy_(drawn) for each, drawn in pairs
            ]
        drawing = self.draws.making(index) if signature.draws else contextlib.nullcontext()
        with signature.call.settings._replace(grad_enabled=False).applied(), drawing:
            results = tensors_in(signature.call.on(given))
        if signature.draws:
            self.drawn[index] = [each.copy_(self.world.agreed(each)).clone() for each in results]
        return results

    def _source(self, ref: int) -> Tensor:
        tensor = self.world.whole(self.tensors[~ref], self.sources[~ref]).detach()
        if lazy.is_lazy(tensor):
            return tensor.clone().materialize()  # type: ignore[attr-defined, no-any-return]
        if ref in self.written:  # the plan will change the real one
            return tensor.clone()
        return self.remembered.setdefault(ref, tensor)

    def _is_remembered(self, ref: int) -> bool:
        return ref in self.remembered and self.base(ref) not in self.written

    def _made_by(self, index: int) -> set[int]:
        signature, _, results = self.steps[index]
        return {ref for ref, result in zip(results, signature.results, strict=True) if not result.is_operand}

    def _written_by(self, index: int) -> set[int]:
        signature, operands, _ = self.steps[index]
        return {self.base(operands[at]) for at, _ in signature.writes}

    def _steps_behind(self, refs: Iterable[int], with_weights: bool) -> list[int]:
        """The indices of the steps that must run for these values."""
        missing = set[int]()  # the tensors whose making is yet to be found
        changed = set[int]()  # the owners of memory whose writes matter
        found = []

        def want(ref: int) -> None:
            if ref < 0 and isinstance(self.tensors[~ref], nn.Parameter) and not with_weights:
                raise Unknowable
            if ref >= 0 and not self._is_remembered(ref):
                missing.add(ref)
            if self.base(ref) in self.written:
                changed.add(self.base(ref))

        for ref in refs:
            want(ref)
        for index in reversed(range(len(self.steps))):
            if not (missing or changed):
                break
            signature, operands, _ = self.steps[index]
            made = self._made_by(index)
            if made & missing or (signature.writes and self._written_by(index) & changed):
                if signature.needs_autograd:
                    raise Unknowable
                found.append(index)
                missing -= made
                changed -= made
                for at in signature.reads:
                    want(operands[at])
        return found[::-1]
