"""Makes the CPU's autocast follow CUDA's rules, for a plan on paper. Only the dispatcher knows the rules."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

# The ops that CUDA runs in float32 and the CPU does not, beside norms and resizing. From autocast_mode.h.
_IN_FLOAT32 = {
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "softplus", "reciprocal", "rsqrt", "pow"),
    *("exp", "expm1", "log", "log10", "log2", "log1p", "softmax", "log_softmax", "logsumexp"),
    *("sum", "cumsum", "cumprod", "cosine_similarity", "dist", "pdist"),
}
_KEYS = "AutocastCPU", "AutocastCUDA"


@contextlib.contextmanager
def cuda_rules_on_the_cpu() -> Iterator[None]:
    """It does nothing if autocast is off for both."""
    device = next(filter(torch.is_autocast_enabled, ("cuda", "cpu")), None)
    if device is None:
        yield
        return
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # of overriding a kernel
            for name, kernel in _differences():
                library.impl(name, kernel, "AutocastCPU", allow_override=True)
        with torch.autocast("cpu", torch.get_autocast_dtype(device)):
            yield


def _differences() -> Iterator[tuple[str, Any]]:
    on_cpu, on_cuda = (
        {name[6:] for name in torch._C._dispatch_get_registrations_for_dispatch_key(key) if name.startswith("aten::")}
        for key in _KEYS
    )
    for name in on_cpu - on_cuda:
        yield name, torch.library.fallthrough_kernel
    for name in on_cuda - on_cpu:
        stem, _, overload = name.partition(".")
        if stem in _IN_FLOAT32 or stem.endswith("norm") or "upsample" in stem:
            yield name, functools.partial(_in_float32, getattr(getattr(torch.ops.aten, stem), overload or "default"))


def _in_float32(op: Any, *args: Any, **kwargs: Any) -> Any:
    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor

    with torch._C._DisableAutocast():
        if not any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):  # the caller's choice stands
            args, kwargs = tree_map_only(torch.Tensor, widened, (args, kwargs))
        return op(*args, **kwargs)
