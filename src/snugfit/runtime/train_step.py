"""The object that `train_step` returns."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from snugfit import _torch
from snugfit._torch.optim import has_foreign_step, step_hooks
from snugfit.capture.call import Call
from snugfit.cost.optimizer import OptimizerProfile
from snugfit.cost.optimizer.trial import closure_parameter
from snugfit.errors import PlanError
from snugfit.escaping import printable
from snugfit.ir.update import ACCUMULATED, UpdateSpec
from snugfit.optim.offloaded import create_state
from snugfit.optim.partial import Optimizer, weights_in
from snugfit.optim.step_hooks import HookNeedsGradientsError, need_gradients
from snugfit.runtime import interruption
from snugfit.runtime.dispatch import Dispatcher
from snugfit.runtime.module import Planned
from snugfit.runtime.update import Update, waits_for_norm


class TrainStep(Planned):
    """Calling it on a batch runs forward, backward, clipping and the update, by plan."""

    grad_norm: Tensor | None = None
    """With `max_grad_norm`, the last step's norm before clipping."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        optimizers: Sequence[Optimizer],
        max_grad_norm: float | None,
        scaler: torch.amp.GradScaler | None,
        example: Call,
    ) -> None:
        self._dispatcher, self._optimizers = dispatcher, optimizers
        self._max_norm, self._scaler = max_grad_norm, scaler if scaler and scaler.is_enabled() else None
        self._needs_norm = waits_for_norm(max_grad_norm, self._scaler)
        self._has_accumulated = self._hooks_need_gradients = False
        # Finding out what the optimizers and their hooks allow takes a while, so it is done when those change.
        self._weights_seen: object = None
        self._hooks_seen: object = None
        with torch.enable_grad():
            dispatcher.prepare(example, self._spec_to_train(example))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Return what `forward` does, detached. Gradients from `accumulate` are part of the update."""
        call, dispatcher = Call.of(args, kwargs), self._dispatcher
        with (
            interruption.Uninterrupted(dispatcher.model, self._optimizers) as changing,
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            update = Update(self._optimizers, self._max_norm, self._scaler, dispatcher.ranks, changing)
            try:
                result, loss = dispatcher.run(call, self._spec_to_train(call), update)
                if not update.is_finished:
                    self._finish_as_in_eager(loss, call, update)
            except HookNeedsGradientsError:
                self._hooks_need_gradients = True
                raise
            self.grad_norm, self._has_accumulated = update.norm, False
        return result

    def accumulate(self, *args: Any, **kwargs: Any) -> Any:
        """Only add this batch's gradients, for the next call to update with. That needs room for all of them."""
        interruption.refuse_if_partly_updated(self._dispatcher.model)
        call = Call.of(args, kwargs)
        with torch.enable_grad():
            result, loss = self._dispatcher.run(call, self._spec_to_train(call).holding(ACCUMULATED))
            self._has_accumulated = True
            (self._scaler.scale(loss) if self._scaler else loss).backward()
        return result

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Run `forward` alone, without gradients, in whichever mode the model is."""
        with torch.no_grad():
            return self._dispatcher.run(Call.of(args, kwargs), self._spec())[0]

    def create_optimizer_state(self) -> None:
        """Before `get_state_dict` on new optimizers, which would otherwise make all gradients at once to create it."""
        for optimizer in self._optimizers:
            create_state(optimizer)

    def accept_partial_update(self) -> None:
        """Let steps and saves go on, after an error has left only some of the weights updated."""
        interruption.unmark(self._dispatcher.model)

    def _finish_as_in_eager(self, loss: Tensor, call: Call, update: Update) -> None:
        losses = [loss]

        def evaluate_again() -> Tensor:
            """For an optimizer that searches along a line. Its first call finds the gradients ready."""
            if losses:
                return losses.pop().detach()
            self._drop_gradients()
            with torch.enable_grad():
                _, loss = self._dispatcher.run(call, self._spec().holding(ACCUMULATED))
                loss.backward()
            update.clip_held_gradients()
            return loss.detach()  # type: ignore[no-any-return]

        def closure_for(optimizer: Optimizer) -> list[Callable[[], Tensor]]:
            closure = closure_parameter(optimizer)
            return [evaluate_again] if closure and closure.default is closure.empty else []

        try:
            update.scaled(loss).backward()  # type: ignore[no-untyped-call]
            update.clip_held_gradients()
            update.step_on_held_gradients(closure_for)
        finally:
            self._has_accumulated = False
            self._drop_gradients()

    def _drop_gradients(self) -> None:
        for weight in self._dispatcher.parameters().values():
            weight.grad = None

    def _spec_to_train(self, call: Call) -> UpdateSpec:
        if not self._has_accumulated:
            with self._dispatcher.telling_failures():
                _refuse_gradients_from_outside(self._dispatcher.parameters())
        if any(tensor.grad_fn for tensor in call.tensors):
            return self._spec().holding("an input has a history, which may lead to the weights")
        return self._spec()

    def _spec(self) -> UpdateSpec:
        """What the optimizers and the hooks allow just now."""
        with self._dispatcher.telling_failures():
            parameters = self._dispatcher.parameters()
            names = {id(each): name for name, each in parameters.items()}
            trained = [name for name, each in parameters.items() if each.requires_grad]
            key = trained, [names.get(id(each)) for each in weights_in(self._optimizers)]
            if key != self._weights_seen:
                check_optimizers(self._optimizers, parameters)
                self._by_optimizers = spec_for(self._optimizers, self._dispatcher.model, self._needs_norm)
                self._weights_seen = key
            if any(map(has_foreign_step, self._optimizers)):
                return self._by_optimizers.holding("the optimizer's step has been replaced", by_weight=False)
            reason = self._reason_to_hold(parameters.values())
            return self._by_optimizers.holding(reason) if reason else self._by_optimizers

    def _reason_to_hold(self, weights: Collection[Tensor]) -> str:
        hooks = list(map(step_hooks, self._optimizers))
        if hooks != self._hooks_seen:
            self._hooks_seen, self._hooks_need_gradients = hooks, any(need_gradients(*each) for each in hooks)
        if self._hooks_need_gradients:
            return "a step hook may read them"
        if any(map(_torch.runs_hooks_in_backward, weights)):
            return "a weight has a gradient hook"
        has_own_dtype = any(each.grad_dtype not in (each.dtype, None) for each in weights)  # type: ignore[attr-defined]
        return "a weight has a grad_dtype of its own" * has_own_dtype


def spec_for(optimizer: Any, model: nn.Module, needs_norm: bool) -> UpdateSpec:
    """`optimizer` is whatever `compile` takes."""
    found = OptimizerProfile.of(optimizer, model).divisibility()
    spec = UpdateSpec(needs_norm, found.by_rows)
    return spec if found.by_weight else spec.holding("the optimizer needs them all at once", by_weight=False)


def check_optimizers(optimizers: Sequence[Optimizer], parameters: dict[str, nn.Parameter]) -> None:
    held = {id(each): each for each in weights_in(optimizers)}
    trained = [name for name, each in parameters.items() if each.requires_grad]
    lacking = [name for name in trained if id(parameters[name]) not in held]
    foreign = [held[key] for key in held.keys() - set(map(id, parameters.values()))]
    if foreign:
        raise ValueError(
            f"the optimizer has {len(foreign)} of {len(held)} parameters that are not the model's, such as one of "
            f"shape {list(foreign[0].shape)}. Make it from this model's parameters, after any are replaced, and "
            "register every trained tensor on the model"
        )
    if lacking:
        raise ValueError(
            f"the optimizer lacks {len(lacking)} of the model's trainable parameters, such as {printable(lacking[0])}. "
            "Add them to it, or freeze them with requires_grad_(False)"
        )
    if not trained:
        raise ValueError("the model has no parameter that requires a gradient, so there is nothing to train")


def _refuse_gradients_from_outside(parameters: dict[str, nn.Parameter]) -> None:
    for name, weight in parameters.items():
        if weight.grad is not None:
            raise PlanError(
                f"{printable(name)} already has a gradient, which this step did not make. Call zero_grad() to drop "
                "it. To add up several batches, use the step's accumulate()"
            )
