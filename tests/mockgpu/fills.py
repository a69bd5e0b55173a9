"""Without values, small tensors are still filled. A counter or a checksum that starts at zero then reads as zero."""

import functools
import warnings

import torch

from tests.mockgpu.host import on_host

SMALL = 1 << 20  # bytes, as for the driver's copies

_library = torch.library.Library("aten", "IMPL")


def install():
    with warnings.catch_warnings(action="ignore"):  # of overriding a kernel
        for op in (torch.ops.aten.fill_.Scalar, torch.ops.aten.zero_.default):
            kernel = functools.partial(_fill, op, torch.library.get_kernel(op, "CUDA"))
            _library.impl(op, kernel, "CUDA", with_keyset=True, allow_override=True)


def _fill(op, real, keys, tensor, *value):
    if tensor.nbytes <= SMALL:
        op(on_host(tensor), *value)
    return real.call_boxed(keys, tensor, *value)
