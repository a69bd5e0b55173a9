"""Lets a program name a GPU that this machine lacks.

Torch starts CUDA as soon as it parses such a device, and autograd aborts on a tensor that claims one. So to C++ the
tensor is on a stand-in, a CPU with a high index, and only Python is told the device that was asked for.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snugfit._torch.lazy import default_device_for

CPU, META = torch.device("cpu"), torch.device("meta")
_FIRST_STAND_IN = 64


def is_absent(device: torch.device) -> bool:
    return device.type == "cuda" and not (torch.cuda.is_available() and (device.index or 0) < torch.cuda.device_count())


def told_to_torch(device: torch.device) -> torch.device:
    return torch.device("cpu", _FIRST_STAND_IN + (device.index or 0)) if is_absent(device) else device


def meant(device: torch.device) -> torch.device:
    """The device as a tensor would report it."""
    if device.type == "cpu":
        index = (device.index or 0) - _FIRST_STAND_IN
        return CPU if index < 0 else torch.device("cuda", index)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def call_with_stand_ins(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a torch function, with a stand-in for any absent device that it is given."""
    if function is Tensor.cuda:
        given = dict(zip(("self", "device", "non_blocking"), args, strict=False), **kwargs)
        device = given.pop("device", None)
        if (stand_in := _stand_in("cuda" if device is None else device)) is not None:
            return given.pop("self").to(stand_in, **given)
    elif function is Tensor.to and len(args) > 1 and (stand_in := _stand_in(args[1])) is not None:
        return function(args[0], stand_in, *args[2:], **kwargs)
    else:
        device = kwargs.get("device")
        if device is None:
            device = args[0].device if function is Tensor.new_tensor else default_device_for(function)
        if (stand_in := _stand_in(device)) is not None:
            result = function(*args, **kwargs | {"device": stand_in})
            # `torch.tensor` moves its result out of sight of the recorder, which then sees a plain CPU tensor.
            return result.to(stand_in) if isinstance(result, Tensor) else result
    return function(*args, **kwargs)


def _stand_in(argument: Any) -> torch.device | None:
    if isinstance(argument, bool) or not isinstance(argument, str | int | torch.device):
        return None
    device = torch.device("cuda", argument) if isinstance(argument, int) else torch.device(argument)
    return told_to_torch(device) if is_absent(device) else None
