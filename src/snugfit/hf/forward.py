"""What the Trainer's plans run, and the module that leads its calls there."""

import contextlib
from collections.abc import Callable
from typing import Any

from accelerate import Accelerator  # type: ignore[import-untyped]
from accelerate.utils import convert_to_fp32  # type: ignore[import-untyped]
from torch import nn

from snugfit import _torch


class Routed(nn.Module):
    """Looks like the module, and sends its calls to `call`."""

    def __init__(self, module: Any, call: Callable[[tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()
        self.module, self._call = module, call
        # By its name, the base class knows to shift a causal model's labels for smoothing.
        _torch.name_after(self, without_adapters(module))

    def forward(self, *args: Any, **inputs: Any) -> Any:
        return self._call(args, inputs)

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        return getattr(super().__getattr__("module"), name)


def without_adapters(model: Any) -> nn.Module:
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[no-any-return]


def forward(
    criterion: Callable[..., Any],
    _loss_function: Callable[..., Any] | None,  # only so that compile reaches its state, and undoes the example's run
    accelerator: Accelerator,
    model: nn.Module,
    /,
    *args: Any,
    only_the_loss: bool,
    criterion_options: dict[str, Any] | None = None,
    **inputs: Any,
) -> Any:
    def as_prepared(args: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        with accelerator.autocast():
            outputs = model(*args, **inputs)
        return convert_to_fp32(outputs) if accelerator.native_amp else outputs

    if criterion_options:
        loss, outputs = criterion(Routed(model, as_prepared), inputs, **criterion_options)
        return loss, {} if only_the_loss else outputs
    outputs = model(*args, **inputs)
    if not only_the_loss or (isinstance(outputs, dict) and "loss" not in outputs):
        return outputs
    return {"loss": outputs["loss"] if isinstance(outputs, dict) else outputs[0]}
