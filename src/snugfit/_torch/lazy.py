"""The private torch APIs behind lazy tensors, each with the reason. Checked on torch 2.11 to 2.14."""

import functools
import hashlib
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

# `with torch.device(...)` is a mode that fills in the device of these functions, after every other mode has run.
from torch.utils._device import DeviceContext, _device_constructors

from snugfit._torch import OpOverload, autocast_off, modes_off

T = TypeVar("T", bound=Tensor)

# A subclass with this as its `__torch_function__` is seen at the level of ATen ops only, so reading a shape stays fast.
no_torch_function = torch._C._disabled_torch_function_impl

# What `nn.Parameter` sets on a tensor subclass, in place of changing its class.
PARAMETER_FLAG = "_is_param"

# The function in `nn.init` behind `trunc_normal_`. Libraries hold on to the public one, so this one is replaced.
TRUNC_NORMAL = "_no_grad_trunc_normal_"

# A CPU generator's state is its seed, a Mersenne twister, and cached normal samples. The twister is a count of words
# left, a flag for being seeded, a position, and its words, each in 64 bits.
_POSITION, _WORDS = struct.Struct("=iiQ"), 624


def hollow(cls: type[T], shape: Any, stride: Any, offset: int, dtype: torch.dtype, device: torch.device) -> T:
    """A tensor without memory. C++ code that writes to it without the dispatcher raises, where it would crash."""
    tensor = Tensor._make_wrapper_subclass(cls, shape, stride, offset, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor  # type: ignore[return-value]


_preparations: dict[Callable[[Tensor, Tensor], None], None] = {}


def before_borrowing(prepare: Callable[[Tensor, Tensor], None]) -> None:
    """From now on, call `prepare(target, source)` before a tensor takes another's memory without a dispatch."""
    _preparations[prepare] = None
    _watch_borrowing()


@functools.cache
def _watch_borrowing() -> torch.library.Library:
    """`target.data = source` first asks the dispatcher about their types, and `target.set_(source, ...)` is an op.

    Both are composite, and the key is one that only subclasses and modes have.
    """
    are_compatible = torch.ops.aten._has_compatible_shallow_copy_type.default
    composite = torch._C.DispatchKey.CompositeImplicitAutograd

    def kernel(op: OpOverload, target: Tensor, source: Tensor, *args: Any, **kwargs: Any) -> Any:
        if are_compatible._op_dk(composite, target, source):
            for prepare in _preparations:
                prepare(target, source)
        return op._op_dk(composite, target, source, *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")  # the kernels last as long as this, which the cache keeps
    for op in (are_compatible, torch.ops.aten.set_.source_Tensor_storage_offset):
        library.impl(op, functools.partial(kernel, op), "PythonTLSSnapshot")
    return library


def set_sign_bits(tensor: Tensor, conj: bool, neg: bool) -> None:
    """Conjugated and negated views are flags on a tensor, which no public constructor takes."""
    torch._C._set_conj(tensor, conj)
    torch._C._set_neg(tensor, neg)


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Exchange what two objects wrap. `swap_tensors` refuses one with a view or a weak reference, as in `nn.LSTM`."""
    torch._C._swap_tensor_impl(first, second)


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that a view's gradient flows to."""
    return tensor._base


@contextmanager
def plain_torch() -> Iterator[None]:
    """Ops run as they are written: unrecorded, without autocast or autograd, and whatever the default device."""
    # `modes_off` is slow to enter, and this runs for every op.
    unrecorded = modes_off() if torch._C._len_torch_dispatch_stack() else nullcontext()
    with torch._C.DisableTorchFunction(), unrecorded, autocast_off(), torch.no_grad():
        yield


def default_device_for(function: Callable[..., Any]) -> torch.device | None:
    """The device that `with torch.device(...)` or `set_default_device` is about to give this function."""
    if function not in _device_constructors():
        return None
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode.device for mode in reversed(modes) if isinstance(mode, DeviceContext)), None)


@functools.cache
def expansion(op: OpOverload) -> Callable[..., Any] | None:
    """The C++ function that writes a composite op in terms of others. Inference mode hands such ops over whole."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if not torch._C._dispatch_has_kernel(op.name()):
        return None
    if not _has_kernel(op, key) or _has_kernel(op, torch._C.DispatchKey.CPU):
        return None
    return lambda *args, **kwargs: op._op_dk(key, *args, **kwargs)


def _has_kernel(op: OpOverload, key: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def unrelated_state(state: bytes, salt: str, device: torch.device) -> bytes:
    """A generator state that is a hash of the given one, with the same `initial_seed()`.

    `manual_seed` would change that, and on the CPU it uses 32 bits, too few to tell a large model's blocks apart.
    """
    seed, noise = state[:8], hashlib.shake_128(hashlib.sha256(state).digest() + salt.encode())
    if device.type != "cpu":  # Philox: an offset follows the seed, and is a multiple of 4
        return seed + struct.pack("=q", int.from_bytes(noise.digest(7)) * 4)
    words = np.frombuffer(noise.digest(4 * _WORDS), np.uint32)
    return (seed + _twister(words, _WORDS)).ljust(len(state), b"\0")


def advanced_state(state: bytes, words: int) -> bytes:
    """A CPU generator's state after so many 32-bit words. NumPy has the same twister, and can discard them faster."""
    left, _, _ = _POSITION.unpack_from(state, 8)
    key = np.frombuffer(state, np.uint64, _WORDS, 8 + _POSITION.size).astype(np.uint32)
    twister = np.random.MT19937(0)
    twister.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": _WORDS + 1 - left}}
    twister.random_raw(words, output=False)
    middle = _twister(twister.state["state"]["key"], twister.state["state"]["pos"])
    return state[:8] + middle + state[8 + len(middle) :]


def _twister(words: Any, position: int) -> bytes:
    return _POSITION.pack(_WORDS + 1 - position, 1, position) + words.astype(np.uint64).tobytes()
