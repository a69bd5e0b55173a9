"""The switches of torch that decide what a call means, and that a model may flip as it goes."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from snugfit._torch.tape import attention_backends

AUTOCAST_DEVICES = ("cpu", "cuda")
ATTENTION = frozenset({functional.scaled_dot_product_attention, functional.multi_head_attention_forward})


class Settings(NamedTuple):
    grad_enabled: bool
    autocast: tuple[torch.dtype | None, ...]
    default_dtype: torch.dtype
    attention: tuple[Any, ...] | None  # the kernels allowed, for a call that chooses among them

    @classmethod
    def now(cls, function: Any = None) -> "Settings":
        attention = attention_backends() if function in ATTENTION else None
        return cls(torch.is_grad_enabled(), autocast_dtypes(), torch.get_default_dtype(), attention)

    def allowing_masks(self) -> "Settings":
        """Flash attention takes no mask. Only capture can tell that one is causal, and so need not be passed."""
        if self.attention != (SDPBackend.FLASH_ATTENTION,):
            return self
        return self._replace(attention=(*self.attention, SDPBackend.EFFICIENT_ATTENTION))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = Settings.now()
        # These two are shared by all threads, so they are touched only if the model did so too.
        is_same_attention = self.attention is None or self.attention == attention_backends()
        try:
            self._set(before)
            with contextlib.nullcontext() if is_same_attention else sdpa_kernel(list(self.attention or ())):
                yield
        finally:
            before._set(self)

    def _set(self, present: "Settings") -> None:
        torch.set_grad_enabled(self.grad_enabled)
        for device, dtype, was in zip(AUTOCAST_DEVICES, self.autocast, present.autocast, strict=True):
            if dtype != was:
                torch.set_autocast_enabled(device, dtype is not None)
                torch.set_autocast_dtype(device, dtype or torch.get_autocast_dtype(device))
        if self.default_dtype != present.default_dtype:
            torch.set_default_dtype(self.default_dtype)


def autocast_dtypes() -> tuple[torch.dtype | None, ...]:
    return tuple([torch.get_autocast_dtype(at) if torch.is_autocast_enabled(at) else None for at in AUTOCAST_DEVICES])
