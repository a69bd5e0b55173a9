"""Makes a tape's calls again, on fake tensors with symbolic sizes and with autograd."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit import _torch
from snugfit.capture import numbers
from snugfit.capture.origins import Origins
from snugfit.capture.reshapes import RESHAPES, symbolic_sizes
from snugfit.capture.sites import Sites
from snugfit.capture.tape.origins import played_line
from snugfit.capture.tape.settings import Settings
from snugfit.capture.tape.signatures import Signature, aliasing, is_draw, tensors_in
from snugfit.capture.tape.tape import Mark


@dataclass(frozen=True)
class Layout:
    shape: Sequence[Any]
    stride: Sequence[Any]
    offset: Any

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.shape, tensor.stride(), tensor.storage_offset())


class Played(NamedTuple):
    """A step's tensors, with their symbolic sizes."""

    operands: list[Layout]
    results: list[Layout]
    written: dict[int, Layout]  # the operands that it changed, as they were afterwards
    aliases: list[tuple[int | None, bool]]  # of each result, as its signature has them
    draws: list[Any]  # the `args` and `kwargs` of each, with layouts for tensors


@dataclass(frozen=True)
class Reading:
    """One way to read a tape's numbers. Playing it fills in those of reshapes, and `played`."""

    sites: Sites
    world: _torch.SymbolicSizes
    values: list[Any]  # for each site, a number or a symbolic one
    is_symbolic: bool
    played: dict[int, Played] = field(default_factory=dict)  # by the step's index
    guesses: frozenset[Any] = frozenset()  # torch's symbols for the doubtful sites that have never varied
    is_trial: bool = False  # doubtful sites have symbols of their own, so no mask can be seen to be causal


class Player:
    def __init__(
        self, reading: Reading, sources: Sequence[Tensor], inputs: Mapping[int, Tensor], origins: Origins
    ) -> None:
        """`inputs` has the tensors for the numbers that are inputs, by site."""
        self._reading, self._tape, self._inputs, self._origins = reading, reading.sites.tape, inputs, origins
        self.values: dict[int, Tensor] = {~index: tensor for index, tensor in enumerate(sources)}
        calls = [step.signature.call for step in self._tape.steps]
        self._rules = {call.tokens[0]: index for index, call in enumerate(calls) if call.function is Mark.BEGIN}
        self._settings: Settings | None = None

    def play_forward(self) -> None:
        try:
            for index in range(min(self._rules.values(), default=len(self._tape.steps))):
                self._origins.origin = self._tape.origins[index]
                self._play(index)
        finally:
            torch.clear_autocast_cache()

    def play_rule(self, rule: str, gradients: Sequence[Tensor]) -> list[Tensor | None]:
        index, steps = self._rules[rule], self._tape.steps
        self.values.update(zip(steps[index].results, gradients, strict=True))
        while steps[index := index + 1].signature.call.function is not Mark.END:
            self._play(index, with_graph=torch.is_grad_enabled())
        (returned,), _ = steps[index].signature.call.bound(self.values[ref] for ref in steps[index].operands)
        return returned  # type: ignore[no-any-return]

    def _play(self, index: int, with_graph: bool = False) -> None:
        """`with_graph` is for a rule that runs under `create_graph`."""
        signature, operands, results = self._tape.steps[index]
        played_line.set(self._tape.origins[index].source)
        settings = signature.call.settings._replace(grad_enabled=True) if with_graph else signature.call.settings
        if self._reading.is_trial:
            settings = settings.allowing_masks()
        if settings[:2] != (self._settings or settings)[:2]:  # a cast that was made without a graph must not be reused
            torch.clear_autocast_cache()
        self._settings = settings
        given = [self.values[ref] for ref in operands]
        before, storages = list(map(Layout.of, given)), list(map(_torch.storage_id, given))
        draws: list[Any] = []
        with settings.applied(), _DrawWatcher(draws) if signature.draws else contextlib.nullcontext():
            answer = self._call(index, signature, given)
            if signature.needs_autograd and results:  # Python was promised a tensor, where autograd may find none
                args, _ = signature.call.bound(self.values[ref] for ref in operands)
                pairs = zip(answer, args[1], strict=True) if isinstance(answer, tuple) else [(answer, args[0])]
                answer = [torch.zeros_like(tensor) if gradient is None else gradient for gradient, tensor in pairs]
        made = tensors_in(answer)
        self.values.update(zip(results, made, strict=True))
        if not any(isinstance(leaf, torch.SymInt | torch.SymFloat) for leaf in _torch.pytree.tree_leaves(answer)):
            written = {at: Layout.of(given[at]) for at, _ in signature.writes}
            aliases = [aliasing(each, given, storages) for each in made]
            self._reading.played[index] = Played(before, list(map(Layout.of, made)), written, aliases, draws)

    def _call(self, index: int, signature: Signature, tensors: list[Tensor]) -> Any:
        call, reading, sites = signature.call, self._reading, self._tape.sites_of_step(index)
        if call.function is Mark.FUNCTION:
            (rule, outputs, roles, inputs, saved), _ = call.bound(tensors)
            return _Function.apply(self, rule, (outputs, roles, saved), *inputs)
        if call.function is Mark.HOOK:
            rule = str(call.tokens[0])
            tensors[0].register_hook(lambda gradient: None if gradient is None else self.play_rule(rule, [gradient])[0])
            return tensors[0]
        if call.name in RESHAPES and sites and reading.is_symbolic:
            self._read_reshape(call.name, tensors[0].shape, sites)
        given = [self._inputs.get(site, reading.values[site]) for site in sites]
        if any(site in self._inputs for site in sites):
            return numbers.play(signature, tensors, given)
        try:
            return call.on(tensors, given)
        except (RuntimeError, TypeError, ValueError, AssertionError):
            if not any(isinstance(number, torch.SymInt) for number in given):
                raise
        # Some functions take only plain ints. `int` makes their values a condition of the graph.
        return call.on(tensors, [int(number) if isinstance(number, torch.SymInt) else number for number in given])

    def _read_reshape(self, name: str, shape: Sequence[Any], sites: range) -> None:
        reading, plain = self._reading, self._tape.numbers
        if name == "unflatten":
            shape, sites = [shape[int(plain[sites[0]])]], sites[1:]
        varies = list(map(reading.sites.varies, sites))
        sizes = [int(plain[site]) for site in sites]
        reading.values[sites.start : sites.stop] = symbolic_sizes(shape, sizes, varies, reading.world, reading.guesses)


class _DrawWatcher(_torch.TorchDispatchMode):
    def __init__(self, draws: list[Any]) -> None:
        super().__init__()
        self._draws = draws

    def __torch_dispatch__(self, op: _torch.OpOverload, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_draw(op, args, kwargs):
            self._draws.append(_torch.pytree.tree_map_only(Tensor, Layout.of, (args, kwargs)))
        return op(*args, **kwargs)


class _Function(torch.autograd.Function):
    """A custom function whose forward has been played already."""

    @staticmethod
    def forward(ctx: Any, player: Player, rule: str, results: Any, *_inputs: Tensor) -> tuple[Tensor, ...]:
        (outputs, roles, saved), ctx.player, ctx.rule = results, player, rule
        outputs = [each if role == "changed" else each.detach() for each, role in zip(outputs, roles, strict=True)]
        ctx.mark_dirty(*(each for each, role in zip(outputs, roles, strict=True) if role == "changed"))
        ctx.mark_non_differentiable(*(each for each, role in zip(outputs, roles, strict=True) if role == "constant"))
        ctx.save_for_backward(*saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # which raises, as in eager, if one has been changed in place
        return None, None, None, *ctx.player.play_rule(ctx.rule, gradients)
