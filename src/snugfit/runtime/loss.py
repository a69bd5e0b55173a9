"""Finds the loss in what a whole step's `forward` returns."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.capture.structure import flatten
from snugfit.capture.tape.stand_in import StandIn

_WANTED = "forward must return the loss, or a tuple or dict that begins with it"


def ending_in_loss(forward: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """The result, and a copy of its loss. That is made last, and so is the one output that the plan differentiates."""
    result = forward(model, *args, **kwargs)
    if not torch.is_grad_enabled():
        return result, None
    loss = _loss_in(result)
    if loss is not result:
        leaves, structure = flatten(result)
        if any(type(leaf) is not StandIn for leaf in leaves):  # a plan's outputs come detached, and a weight does not
            result = structure.filled([leaf.detach() for leaf in leaves])
    elif type(loss) is not StandIn:
        result = loss.detach()
    return result, loss.sum()


def _loss_in(result: Any) -> Tensor:
    loss, where = result, "it returned"
    if isinstance(result, Mapping) and result:
        key, loss = next(iter(result.items()))
        where = f"it begins with {key!r}, which is"
        if key != "loss" and result.get("loss") is not None:
            raise ValueError(f"{_WANTED}, and it has {key!r} in front of 'loss'")
    elif isinstance(result, tuple | list) and result:
        loss, where = result[0], "it begins with"
    if not isinstance(loss, Tensor):
        raise TypeError(f"{_WANTED}, and {where} {'None' if loss is None else f'a {type(loss).__name__}'}")
    if loss.numel() != 1 or not loss.is_floating_point():
        raise ValueError(
            f"{_WANTED}, and {where} a {loss.dtype} tensor of shape {list(loss.shape)}, not one float. Pass the "
            "labels, or a forward= that computes the loss"
        )
    if not loss.requires_grad:
        raise ValueError(f"{_WANTED}, and {where} a tensor that depends on no trainable weight")
    return loss
