"""The Trainer with its model compiled and sharded. Backward, clipping and the update are still the base class's."""

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from transformers.optimization import Adafactor
from transformers.trainer import SCHEDULER_NAME

from snugfit import api
from snugfit.capture.snapshot import Snapshot
from snugfit.distributed import checkpoints, whole_weights
from snugfit.distributed.padding import pad_to_longest
from snugfit.distributed.ranks import Ranks
from snugfit.errors import CaptureError, RankMismatchError
from snugfit.hf.forward import Routed, forward
from snugfit.runtime.module import CompiledModule, Planned

P = TypeVar("P", bound=Planned)

_SHARED_OPTIONS = ("memory", "offload", "backend", "batch")  # by training and evaluation


class CompilingTrainer(transformers.Trainer):
    compiled: Planned | None = None
    model: Any
    optimizer: Any
    lr_scheduler: Any
    _mesh: DeviceMesh | None
    _only_the_loss = _drops_outputs = False
    _plans_the_criterion = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._options = {name: kwargs.pop(name) for name in (*_SHARED_OPTIONS, "pin", "plan") if name in kwargs}
        super().__init__(*args, **kwargs)
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or self.args.torch_compile or self.model_init is not None:
            raise ValueError(
                "snugfit's Trainer plans one model itself: drop deepspeed, fsdp, torch_compile, model_init"
            )
        if self.args.n_gpu > 1:
            raise ValueError("this process sees several GPUs: launch with torchrun, or set CUDA_VISIBLE_DEVICES")
        processes = self.args.world_size
        self._mesh = init_device_mesh(self.args.device.type, (processes,)) if processes > 1 else None
        self.args.average_tokens_across_devices = True  # the model sees the global batch
        self._evaluating: CompiledModule | None = None
        self._optimizer_folder: str | None = None

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        has_criterion = self._has_criterion
        is_planned = not has_criterion or (self._plans_the_criterion and isinstance(model, Routed))
        self._only_the_loss = is_planned and (not return_outputs or self._drops_outputs)
        try:
            if has_criterion and is_planned:
                loss, outputs = model(**inputs, criterion_options={"num_items_in_batch": num_items_in_batch})
            else:
                loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        except Exception as error:
            if not (has_criterion and is_planned and is_refusal(error)):
                raise
            with self._criterion_outside(str(error)):
                return CompilingTrainer.compute_loss(self, model, inputs, return_outputs, num_items_in_batch)
        finally:
            self._only_the_loss = False
        if is_planned and not has_criterion:
            loss = self._of_all_ranks(loss, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        # A subclass's own loss may read the outputs even so.
        self._drops_outputs = prediction_loss_only and not self._overrides("compute_loss")
        try:
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        finally:
            self._drops_outputs = False

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self._mesh is None:
            return super().save_model(output_dir, _internal_call)
        output_dir = output_dir or self.args.output_dir
        assert output_dir
        os.makedirs(output_dir, exist_ok=True)
        ranks = Ranks(self._mesh)
        weights = whole_weights.full_state_dict(self.model, ranks, output_dir)
        with ranks.failing_together():
            if weights:
                self._save(output_dir, weights)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
        return None

    def _wrap_model(self, *_args: Any, **_kwargs: Any) -> nn.Module:
        """Accelerate leaves a model alone that is wrapped already, where it would otherwise add DDP."""
        return Routed(self.model, self._call)

    @property
    def _has_criterion(self) -> bool:
        return self.label_smoother is not None or self.compute_loss_func is not None

    @property
    def _pad_token(self) -> int:
        return getattr(getattr(self.model, "config", None), "pad_token_id", None) or 0

    def _overrides(self, name: str) -> bool:
        """Whether the user has replaced that method, on this object or in a class on either side of ours."""
        others = [each for each in type(self).__mro__ if not each.__module__.startswith("snugfit.")]
        return any(name in vars(each) for each in (self, *others) if each is not transformers.Trainer)

    def _of_all_ranks(self, loss: Any, num_items_in_batch: Any) -> Any:
        """The base class takes the loss for one rank's share, and scales it up."""
        is_scaled = (self.model_accepts_loss_kwargs or self.compute_loss_func) and num_items_in_batch is not None
        return loss / self.args.world_size if is_scaled else loss

    def _criterion(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any) -> tuple[Any, Any]:
        """The base class's loss and outputs, inside a plan."""
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        return self._of_all_ranks(loss, num_items_in_batch), outputs

    @contextlib.contextmanager
    def _criterion_outside(self, reason: str) -> Iterator[None]:
        """Take the loss out of the plan. If the call then succeeds the loss was to blame, and it stays out."""
        self._plans_the_criterion, self.compiled, self._evaluating = False, None, None
        try:
            yield
        except BaseException:
            self._plans_the_criterion = True
            raise
        warnings.warn(f"the loss is computed outside the plan, and beside the budget, since {reason}", stacklevel=4)

    def _call(self, args: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        inputs = {**inputs, "only_the_loss": self._only_the_loss}
        if "criterion_options" not in inputs:
            with self.accelerator.autocast():
                return self._step(args, inputs)(*args, **inputs)
        step = self._step(args, inputs)
        with self._undone_if_refused():
            return step(*args, **inputs)

    @contextlib.contextmanager
    def _undone_if_refused(self) -> Iterator[None]:
        # A function may first be refused late, as when it logs every tenth step. It then runs again on the same batch,
        # and must not count that twice. The model and the data are too large to be looked through on each call.
        large = self.model, self.optimizer, self.lr_scheduler, self.accelerator, self.train_dataset, self.eval_dataset
        before = Snapshot(self.compute_loss_func, ignored=large)
        try:
            yield
        except Exception as error:
            if is_refusal(error):
                before.restore()
            raise

    def _step(self, args: tuple[Any, ...], inputs: dict[str, Any]) -> Callable[..., Any]:
        if not torch.is_grad_enabled():
            self._evaluating = self._evaluating or self._compile(api.compile, args, inputs)
            return self._evaluating
        if not isinstance(self.compiled, CompiledModule):
            self.compiled = self._compile(api.compile, args, inputs)
        return self.compiled

    @property
    def _own_optimizer(self) -> Any:
        return getattr(self.optimizer, "optimizer", self.optimizer)  # from inside accelerate's wrapper

    def _compile(self, entry: Callable[..., P], args: tuple[Any, ...], inputs: dict[str, Any]) -> P:
        """`entry` is `compile` or `train_step`."""
        optimizer, is_training = self._own_optimizer, torch.is_grad_enabled()
        if self._mesh and isinstance(optimizer, Adafactor):
            raise ValueError(
                "transformers' Adafactor cannot step on sharded weights. Use torch's, with "
                "optimizer_cls_and_kwargs=(torch.optim.Adafactor, {'lr': ...})"
            )
        options = {name: value for name, value in self._options.items() if is_training or name in _SHARED_OPTIONS}
        options["forward"] = functools.partial(forward, self._criterion, self.compute_loss_func, self.accelerator)
        # Before the first update, room for the optimizer's state would be on top of that for `compile`'s gradients.
        options["optimizer"] = optimizer if is_training or self.compiled or getattr(optimizer, "state", None) else None
        step = entry(self.model, args=args, kwargs=inputs, mesh=self._mesh, **options)
        if is_training:
            self._evaluating = None  # the weights may be laid out anew
        if is_training and self._optimizer_folder:
            checkpoints.load_optimizer(self._optimizer_folder, self.model, optimizer)
            self._optimizer_folder = None
        return step

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Pads to the longest of all ranks, unless there is no mask, when that would change what the model computes."""
        inputs = super()._prepare_inputs(inputs)
        fill = {"input_ids": self._pad_token}
        return pad_to_longest(inputs, self._mesh, fill) if "attention_mask" in inputs else inputs

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._mesh is None:
            return super()._save_optimizer_and_scheduler(output_dir)
        checkpoints.save_optimizer(os.path.join(output_dir, "optimizer"), self.model, self.optimizer.optimizer)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), os.path.join(output_dir, SCHEDULER_NAME))
        return None

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        folder = os.path.join(checkpoint or "", "optimizer")
        if checkpoint is None or not os.path.isdir(folder):
            return super()._load_optimizer_and_scheduler(checkpoint)
        self.lr_scheduler.load_state_dict(torch.load(os.path.join(checkpoint, SCHEDULER_NAME), weights_only=True))
        # Its state is loaded once the weights are sharded, so that it never exists whole.
        self._optimizer_folder, self.compiled = folder, None
        return None


def is_refusal(error: Exception) -> bool:
    """Whether a plan cannot follow the Python. All ranks get the same answer, though their errors may differ."""
    if not isinstance(error, RankMismatchError):
        return isinstance(error, CaptureError)
    # A function that logs on one rank alone is refused only there, or else makes the ranks' tapes differ.
    failure = re.match(r"rank \d+ failed where this rank did not, with (\w+):", str(error))
    return failure is None or failure[1] == CaptureError.__name__
