"""The private APIs that only CUDA needs: its caching allocator, cuBLAS's workspaces, and Triton's alignment."""

import os
import re
from typing import Any, NamedTuple

import torch


class Segment(NamedTuple):
    """Memory that the allocator has taken from the driver."""

    address: int
    size: int
    unused: int
    is_expandable: bool
    is_private: bool  # it belongs to a CUDA graph, or to a pool of the user's


def allocator_settings() -> dict[str, Any]:
    """The options in force, and under "PYTORCH_CUDA_ALLOC_CONF" the text that last set them."""
    return torch.cuda.memory._snapshot()["allocator_settings"]  # type: ignore[no-any-return]


def set_allocator_settings(text: str) -> None:
    """Most options that the text leaves out go back to their defaults."""
    torch._C._accelerator_setAllocatorSettings(text)


def segments(device: torch.device) -> list[Segment]:
    """Only the native allocator has any."""
    return [
        Segment(
            each["address"],
            each["total_size"],
            each["total_size"] - each["active_size"],
            each["is_expandable"],
            any(each["segment_pool_id"]),
        )
        for each in (torch.cuda.memory_snapshot() if torch.cuda.get_allocator_backend() == "native" else ())
        if each["device"] == device.index
    ]


def blas_workspace_bytes(device: torch.device) -> int:
    """What cuBLAS and cuBLASLt take for one thread on one stream. Older releases do not tell, and go by these rules."""
    cuda: Any = torch.backends.cuda
    if hasattr(cuda, "cublas_workspace_size"):
        with torch.cuda.device(device):
            return int(cuda.cublas_workspace_size() + cuda.cublaslt_workspace_size())
    usual = ":4096:8" if torch.cuda.get_device_capability(device) >= (9, 0) else ":4096:2:16:8"
    buffers = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG") or usual)
    light = int(os.environ.get("CUBLASLT_WORKSPACE_SIZE", 1024))
    return 1024 * (sum(int(kibibytes) * int(count) for kibibytes, count in buffers) + light)


def free_blas_workspaces() -> None:
    """Those of all threads and streams. Each is allocated again by the next product that needs it."""
    torch._C._cuda_clearCublasWorkspaces()


def cached_by_offset(example: torch.Tensor) -> torch.Tensor:
    """Without this mark Inductor's disk cache ignores an input's offset, and gives the code for an aligned one."""
    example._is_inductor_static = True  # type: ignore[attr-defined]
    return example
