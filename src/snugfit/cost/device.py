"""The figures that time and memory are predicted from."""

from dataclasses import dataclass

import psutil
import torch

MIB = 1 << 20


@dataclass(frozen=True)
class Device:
    type: str
    flops: float  # a second, in float32 matrix products
    half_flops: float  # and in 16-bit ones
    bandwidth: float  # bytes a second, to and from its memory
    element_seconds: float  # for the arithmetic of one pointwise op on one element
    random_seconds: float  # for one random number
    call_seconds: float  # to start a kernel from Python
    link_seconds: float  # the latency of a collective
    link_bandwidth: float
    reserve: int  # bytes that belong to no tensor of the step: scalars, and the BLAS library's own workspace

    @classmethod
    def nominal(cls, device: torch.device) -> "Device":
        """Round figures for a current device of that type. Only their ratios steer the search."""
        if device.type == "cuda":
            if (device.index or 0) >= torch.cuda.device_count():
                raise ValueError(f"the model is on {device}, which this machine does not have")
            # cuBLAS and cuBLASLt keep a workspace for the forward thread and another for the backward one.
            workspace = 33 * MIB if torch.cuda.get_device_capability(device)[0] >= 9 else 10 * MIB
            return cls("cuda", 40e12, 500e12, 2e12, 1e-13, 5e-12, 8e-6, 20e-6, 100e9, reserve=2 * workspace)
        if device.type != "cpu":
            raise ValueError(f"snugfit runs on CPU and CUDA tensors, and the model is on {device.type!r}")
        cores = torch.get_num_threads()
        return cls(
            "cpu", cores * 70e9, cores * 70e9, cores * 12e9, 3e-11 / cores, 4e-9, 8e-6, 150e-6, 2e9, reserve=16 << 10
        )

    def allocated(self, nbytes: int) -> int:
        """The most that the allocator may count for a request. CUDA's does not split a large block for a small gain."""
        if self.type == "cpu":
            return nbytes
        return -(-nbytes // 512) * 512 + (MIB if nbytes > MIB else 0)


def usable_memory(device: torch.device, held: int, sharers: int = 1) -> int:
    """What a step can use: its share of the free memory, less headroom, plus the `held` bytes that its weights take."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free, _ = torch.cuda.mem_get_info(device)
        # Fragmentation takes a share, and kernels and NCCL's buffers are loaded later.
        return held + max(int(0.93 * (free + cached)) - 1024 * MIB, 0)
    return held + int(0.9 * psutil.virtual_memory().available / sharers)
