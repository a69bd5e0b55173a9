"""Torch's global flags that choose a kernel or its workspace. The public getters are slower, and some are missing."""

import functools
from collections.abc import Hashable

import torch

_NAMES = (
    *("deterministic_algorithms", "deterministic_algorithms_warn_only", "mkldnn_deterministic", "cudnn_deterministic"),
    *(f"{kind}_sdp_enabled" for kind in ("flash", "fa3", "mem_efficient", "cudnn", "math", "overrideable")),
    "math_sdp_allow_fp16_bf16_reduction",
    *("cudnn_enabled", "cudnn_benchmark", "cudnn_depthwise_kernel", "mkldnn_enabled", "nnpack_enabled"),
    *("blas_preferred_backend", "linalg_preferred_backend", "cublaslt_prefer_grouped_gemm"),
    *(f"cublas_allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")),
    "cublas_allow_fp16_accumulation",
)
_GETTERS = (
    *(getattr(torch._C, f"_get_{name}") for name in _NAMES if hasattr(torch._C, f"_get_{name}")),  # some are recent
    *(
        functools.partial(torch._C._get_fp32_precision_getter, library, op)
        for library in ("cuda", "mkldnn")
        for op in ("matmul", "conv")
    ),
    lambda: tuple(torch._C._get_sdp_priority_order()),
    torch.get_num_threads,
)


def kernel_flags() -> Hashable:
    """What was captured, measured or compiled holds only while this stays the same."""
    return tuple([getter() for getter in _GETTERS])


def function_modes() -> tuple[type, ...]:
    """The kinds of `TorchFunctionMode` that are on, any of which may change what a model computes."""
    depth = torch._C._len_torch_function_stack()
    return tuple([type(torch._C._get_function_stack_at(index)) for index in range(depth)])
