"""The Trainer with each update as one `train_step`, so that its gradients need not fit.

The base class's loop still runs. `compute_loss` collects an update's micro-batches and makes the update at the last,
and what the loop then does with gradients is passed over. Whatever needs them is left to `CompilingTrainer`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from snugfit import api
from snugfit.errors import BudgetError
from snugfit.hf import micro_batches
from snugfit.hf.compiling import CompilingTrainer, is_refusal
from snugfit.hf.micro_batches import MicroBatch
from snugfit.runtime.module import CompiledModule
from snugfit.runtime.survey import any_has_gradient
from snugfit.runtime.train_step import TrainStep, check_optimizers

# A whole step takes the place of these methods, or would run inside them.
_OF_THE_STEP = (
    "_inner_training_loop",
    "_run_epoch",
    "training_step",
    "compute_loss",
    "compute_loss_context_manager",
    "autocast_smart_context_manager",
    "_clip_grad_norm",
    "_get_grad_norm",
)


class Trainer(CompilingTrainer):
    """Takes the arguments of `transformers.Trainer`, and some of `compile`'s.

    Those are `memory`, `offload`, `backend`, `batch`, `pin` and `plan`.
    The first update is compiled, and `compiled` is then the result. Under torchrun all ranks form one mesh.
    """

    _is_collecting = False  # inside a `training_step` that is part of a whole step
    _joins: bool | None = None  # whether micro-batches are joined, once this run has found out
    _updated: TrainStep | None = None  # if it has just made the update
    _made_with: tuple[Any, ...] = ()  # the whole step's optimizer, norm and scaler
    _collected: tuple[MicroBatch, ...] = ()

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        self._updated = None
        self._is_collecting = bool(self._collected) or self._may_take_whole_step(num_items_in_batch)
        try:
            return super().training_step(model, inputs, num_items_in_batch)
        finally:
            self._is_collecting = False

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not self._is_collecting:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        batches, self._collected = (*self._collected, MicroBatch(inputs, num_items_in_batch)), ()
        if self.accelerator.sync_gradients:
            return self._finish_update(model, batches)
        self._collected = batches
        return torch.zeros((), device=self.args.device, requires_grad=True)

    def _wrap_model(self, *args: Any, **kwargs: Any) -> nn.Module:
        """As training starts. An earlier run may have stopped in the middle of an update."""
        if kwargs.get("training", True):
            self._collected, self._joins = (), None
        return super()._wrap_model(*args, **kwargs)

    def _step(self, args: tuple[Any, ...], inputs: dict[str, Any]) -> Callable[..., Any]:
        """The whole step also evaluates, as `compile` would keep room for gradients."""
        step = self.compiled
        if isinstance(step, TrainStep) and not torch.is_grad_enabled() and _has_just(self._made_with[0], self.model):
            return step.evaluate
        return super()._step(args, inputs)

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        return None if self._updated else super()._clip_grad_norm(model)  # type: ignore[no-untyped-call]

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        """The loop calls this just before it steps the optimizer."""
        if self._updated is None:
            return super()._get_grad_norm(model, grad_norm)  # type: ignore[no-untyped-call]
        norm: Any = self._updated.grad_norm
        # A fused optimizer skips by itself, which accelerate does not notice, and so the schedule goes on.
        if self.accelerator.scaler and not self.optimizer.defaults.get("fused"):
            self.optimizer._is_overflow = not norm.isfinite()
        self._pass_over_next_step()
        return norm

    def _pass_over_next_step(self) -> None:
        """Accelerate's wrapper is still called, as a scheduler watches for that. Between updates it does nothing."""
        usual = self.optimizer.step

        def passed_over() -> None:
            self.optimizer.step, self.accelerator.sync_gradients = usual, False
            try:
                usual()
            finally:
                self.accelerator.sync_gradients = True

        self.optimizer.step = passed_over

    def _may_take_whole_step(self, num_items: Any) -> bool:
        """Once the model has been compiled in the other way, it stays so."""
        if isinstance(self.compiled, CompiledModule) or not (self.is_in_train and self._plans_the_criterion):
            return False
        if not hasattr(transformers.Trainer, "_get_grad_norm"):  # in older releases the loop itself clips
            return False
        events = ["on_pre_optimizer_step", "on_optimizer_step"]
        if self.args.gradient_accumulation_steps > 1:
            events.append("on_substep_end")
            if not self._adds_up_losses(num_items):
                return False
        if any(_listens(callback, event) for callback in self.callback_handler.callbacks for event in events):
            return False
        if any(map(self._overrides, _OF_THE_STEP)) or self.accelerator.has_lomo_optimizer:
            return False
        return _has_just(self._own_optimizer, self.model) and not any_has_gradient(dict(self.model.named_parameters()))

    def _adds_up_losses(self, num_items: Any) -> bool:
        """Whether an update's loss is the plain sum of its micro-batches', with no function that sees each of them."""
        is_counted = self.model_accepts_loss_kwargs and num_items is not None
        is_divided_again = getattr(self, "loss_is_scaled_for_ga", None) is False
        return is_counted and not is_divided_again and self.compute_loss_func is None

    def _finish_update(self, model: nn.Module, batches: Sequence[MicroBatch]) -> Tensor:
        """Returns the sum of the losses, for the base class to call backward on."""
        whole = batches[0] if self.args.gradient_accumulation_steps == 1 else self._joined(batches)
        try:
            step = self._whole_step(whole)
            if isinstance(step, TrainStep):
                with self._undone_if_refused():
                    loss = self._update(step, whole, batches)
                self._updated = step
                return loss.detach().requires_grad_()
        except Exception as error:
            if not (is_refusal(error) and self._has_criterion):
                raise
            with self._criterion_outside(str(error)):
                return self._with_gradients(model, batches)
        try:
            return self._with_gradients(model, batches)
        except BudgetError as error:
            if step and step.minimum < error.minimum:
                raise step from None
            raise

    def _joined(self, batches: Sequence[MicroBatch]) -> MicroBatch | None:
        whole = micro_batches.joined(batches, self._pad_token)
        if whole and self._joins is None:
            self._joins = (
                self.args.neftune_noise_alpha is None  # its noise depends on the length
                and micro_batches.has_independent_rows(self.model)
                and (self.label_smoother is not None or micro_batches.sums_over_tokens(self.model, whole))
            )
        return whole if self._joins else None

    def _whole_step(self, whole: MicroBatch | None) -> TrainStep | BudgetError | None:
        """None is made for separate micro-batches: their gradients must exist, and `compile` then plans only that."""
        # The loop logs the norm even if it does not clip.
        max_norm = self.args.max_grad_norm if self.args.max_grad_norm > 0 else math.inf
        settings = self._own_optimizer, max_norm, self.accelerator.scaler
        if isinstance(self.compiled, TrainStep) and settings == self._made_with:
            return self.compiled
        if whole is None:
            return None
        entry = functools.partial(api.train_step, max_grad_norm=max_norm, scaler=self.accelerator.scaler)
        try:
            self.compiled, self._made_with = self._compile(entry, (), _arguments(whole)), settings
        except BudgetError as refusal:
            return refusal.with_traceback(None)  # which would keep the whole search alive
        return self.compiled

    def _update(self, step: TrainStep, whole: MicroBatch | None, batches: Sequence[MicroBatch]) -> Tensor:
        if whole and len(batches) > 1:
            try:
                return step(**_arguments(whole))[0]  # type: ignore[no-any-return]
            except BudgetError:  # it comes before any change, and each further one would take a search
                self._joins = False
        losses = [step.accumulate(**_arguments(each))[0] for each in batches[:-1]]
        return sum(losses, step(**_arguments(batches[-1]))[0])  # type: ignore[no-any-return]

    def _with_gradients(self, model: nn.Module, batches: Sequence[MicroBatch]) -> Tensor:
        """Catches up with what the base class would have done by now."""
        earlier = torch.zeros((), device=self.args.device)
        for inputs, num_items in batches[:-1]:
            loss = super().compute_loss(model, inputs, False, num_items)
            self.accelerator.backward(loss)
            earlier += loss.detach()
        return earlier + super().compute_loss(model, batches[-1].inputs, False, batches[-1].num_items)  # type: ignore[no-any-return]


def _arguments(batch: MicroBatch) -> dict[str, Any]:
    return {**batch.inputs, "only_the_loss": True, "criterion_options": {"num_items_in_batch": batch.num_items}}


def _has_just(optimizer: Any, model: nn.Module) -> bool:
    """Whether it has all of the model's trained weights, and none from elsewhere."""
    try:
        check_optimizers([optimizer], dict(model.named_parameters()))
    except ValueError:
        return False
    return True


def _listens(callback: object, event: str) -> bool:
    method = getattr(callback, event, None)
    return getattr(method, "__func__", method) is not getattr(transformers.TrainerCallback, event)
