"""One update, from the gradients' norm to the last step hook. Generated code knows it as `grads`."""

import contextlib
import functools
import math
import types
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from snugfit import _torch
from snugfit._torch.optim import norms_of, scale_all
from snugfit.distributed.ranks import Ranks
from snugfit.optim.offloaded import has_offloaded, step_weight_by_weight
from snugfit.optim.partial import Optimizer, PartialStep, weights_in
from snugfit.optim.step_hooks import Arguments, run_after_step, run_before_step
from snugfit.runtime.interruption import Uninterrupted
from snugfit.runtime.transfers import Transfers

Named = tuple[str, Tensor]  # a weight's name, and this rank's shard of its gradient

_NOTHING = contextlib.nullcontext()
_EPSILON = 1e-6  # as in `clip_grad_norm_`


def waits_for_norm(max_norm: float | None, scaler: torch.amp.GradScaler | None) -> bool:
    """Whether no weight may change before all gradients have been measured."""
    return scaler is not None or (max_norm is not None and max_norm < math.inf)


class Update:
    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        max_norm: float | None,
        scaler: torch.amp.GradScaler | None,
        ranks: Ranks | None,
        changing: Uninterrupted,
    ) -> None:
        self._optimizers, self._max_norm, self._scaler = optimizers, max_norm, scaler
        self._ranks, self._changing = ranks, changing
        self.weights: Mapping[str, Tensor] = {}  # by the names that the plan knows them by
        self.transfers: Transfers | None = None  # of a plan that offloads
        self.norm: Tensor | None = None
        self._squares: Tensor | None = None  # summed so far
        self._dtypes: set[torch.dtype] = set()
        self._factor: Tensor | None = None  # that unscales and clips
        self._is_skipped = False
        self._only_measures = max_norm is not None and not waits_for_norm(max_norm, scaler)
        self._arguments: list[Arguments] = []
        self._steps: list[PartialStep] = []
        self.is_finished = False

    def scaled(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss) if self._scaler else loss

    def measure(self, *gradients: Named) -> None:
        by_copies = defaultdict(list)
        for name, gradient in gradients:
            weight = self.weights[name]
            by_copies[_torch.replicas_of(weight), gradient.device, weight.device].append(gradient)
            self._dtypes.add(gradient.dtype.to_real())
        for (copies, _, device), alike in by_copies.items():
            norms = torch.stack(norms_of(alike))
            norms = norms.to(device, torch.promote_types(norms.dtype, torch.float32))
            squares = norms.dot(norms) / copies if copies > 1 else norms.dot(norms)
            self._squares = squares if self._squares is None else self._squares + squares

    def total_norm(self) -> None:
        if self._squares is None:
            return
        squares = self._ranks.stacked(self._squares.view(1, 1)).sum() if self._ranks else self._squares
        norm = squares.sqrt()
        if self._scaler:
            self._factor = self._scaler.scale(torch.ones_like(norm)).reciprocal()
            self._is_skipped = not _unscale(norm, self._scaler)
        if self._max_norm is not None:
            self.norm = norm.to(functools.reduce(torch.promote_types, self._dtypes))
        if self.norm is not None and self._max_norm is not None and self._max_norm < math.inf:
            clipping = (self._max_norm / (self.norm + _EPSILON)).clamp(max=1.0)
            self._factor = clipping if self._factor is None else clipping * self._factor

    def update(self, *gradients: Named) -> None:
        if self._only_measures:
            self.measure(*gradients)
        if not self._is_skipped:
            self._rescale([gradient for _, gradient in gradients])
            pairs = [(weight := self.weights[name], _as_gradient_of(weight, local)) for name, local in gradients]
            steps = self._begun()
            with self.transfers.lending(name for name, _ in gradients) if self.transfers else _NOTHING:
                for step in steps:
                    step.update(pairs)

    def update_rows(self, gradient: Named, start: int) -> None:
        if self._only_measures:
            self.measure(gradient)
        if not self._is_skipped:
            name, rows = gradient
            self._rescale([rows])
            for step in self._begun():
                step.update_rows(self.weights[name], rows.contiguous(), start)

    def update_on_host(self, gradient: Named) -> None:
        """Of a weight that is there with its state, as the gradient is."""
        assert self.transfers
        if self._only_measures:
            self.measure(gradient)
        if not self._is_skipped:
            name, values = gradient
            if self._factor is not None:
                values.mul_(self._factor.item())
            for step in self._begun():
                step.update_rows(self.weights[name], values.contiguous(), 0, self.transfers.host_access)

    def finish(self) -> None:
        """After generated code has given it every gradient."""
        self.is_finished = True
        if self._is_skipped:
            return
        for step in self._begun():
            step.finish()
        self._changing.complete()
        if self._only_measures:
            self.total_norm()
        for optimizer, arguments in zip(self._optimizers, self._arguments, strict=True):
            run_after_step(optimizer, self.weights.values(), arguments)

    def clip_held_gradients(self) -> None:
        """Those in `.grad`."""
        self.weights = {str(id(each)): each for each in weights_in(self._optimizers) if each.grad is not None}
        gradients = {name: _torch.local_shard(weight.grad) for name, weight in self.weights.items()}  # type: ignore[arg-type]
        if self._max_norm is not None or self._scaler:
            self._squares = None
            with torch.no_grad():
                self.measure(*gradients.items())
                self.total_norm()
                self._rescale(list(gradients.values()))

    def step_on_held_gradients(self, closure_for: Callable[[Optimizer], Sequence[Callable[[], Tensor]]]) -> None:
        if not self._is_skipped:
            self._changing.begin()
            for optimizer in self._optimizers:
                if has_offloaded([optimizer]):
                    step_weight_by_weight(optimizer)
                else:
                    optimizer.step(*closure_for(optimizer))
            self._changing.complete()

    def _begun(self) -> list[PartialStep]:
        """The first time, this runs the pre-hooks, and from then on Ctrl-C waits."""
        if not self._steps:
            self._arguments = [run_before_step(each, self.weights.values()) for each in self._optimizers]
            self._changing.begin()
            pairs = zip(self._optimizers, self._arguments, strict=True)
            access = self.transfers.access if self.transfers else None
            self._steps = [PartialStep(optimizer, args[1:], kwargs, access) for optimizer, (args, kwargs) in pairs]
        return self._steps

    def _rescale(self, gradients: list[Tensor]) -> None:
        if self._factor is not None and gradients:
            scale_all(gradients, self._factor)


def _as_gradient_of(weight: Tensor, local: Tensor) -> Tensor:
    """With the weight's very strides, which fused optimizers rely on."""
    shard = _torch.local_shard(weight)
    if local.stride() != shard.stride():
        pairs = zip(shard.shape, shard.stride(), local.stride(), strict=True)
        is_alike = all(size == 1 or ours == theirs for size, ours, theirs in pairs)
        local = local.as_strided(shard.shape, shard.stride()) if is_alike else torch.empty_like(shard).copy_(local)
    return _torch.sharded_like(weight, local)


def _unscale(norm: Tensor, scaler: torch.amp.GradScaler) -> bool:
    """In place. Returns whether to step. A norm is finite only if all gradients are, so the scaler sees just that."""
    holder = torch.zeros_like(norm)
    holder.grad = norm
    like_an_optimizer = types.SimpleNamespace(param_groups=[{"params": [holder]}], step=lambda: True)
    is_finite = bool(scaler.step(like_an_optimizer))  # type: ignore[arg-type]
    scaler.update()
    return is_finite
