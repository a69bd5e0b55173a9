"""The figures that time and memory are predicted from."""

import math
import os
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from snugfit._torch import cuda
from snugfit.cost.allocator import less_headroom
from snugfit.units import parse_bytes

MIB = 1 << 20


class Link(NamedTuple):
    latency: float  # of one exchange, in seconds
    bandwidth: float  # bytes a second that one device sends, while it receives as many


# Peak figures: memory, float32 and dense 16-bit FLOP/s, and the bytes a second of memory, and of what one device can
# send inside a node and between nodes. The last is that of the network that such machines usually have.
_DATASHEETS = {
    "A100": ("80GiB", 19.5e12, 312e12, 2.0e12, 300e9, 25e9),
    "H100": ("79.6GiB", 67e12, 989e12, 3.35e12, 450e9, 50e9),
    "H200": ("140GiB", 67e12, 989e12, 4.8e12, 450e9, 50e9),
    "B200": ("179GiB", 80e12, 2250e12, 8e12, 900e9, 50e9),
    "L4": ("22.3GiB", 30.3e12, 121e12, 0.3e12, 32e9, 1.5e9),
    "RTX 4090": ("24GiB", 82.6e12, 165e12, 1.008e12, 32e9, 1.5e9),
}
# The shares of those peaks that real kernels are taken to reach.
_OF_FLOPS, _OF_BANDWIDTH, _OF_LINKS = 0.6, 0.7, 0.7
_PCIE_4 = Link(10e-6, _OF_LINKS * 32e9)
_WITH_PCIE_5 = ("H100", "H200", "B200")


@dataclass(frozen=True)
class Device:
    """What one device really achieves. `Device.named` and `Device.from_datasheet` make one."""

    type: str
    memory: int  # bytes, or 0 for a CPU, which has what the machine has
    flops: float  # a second, in float32 matrix products
    half_flops: float  # and in 16-bit ones
    bandwidth: float  # bytes a second, to and from its memory
    element_seconds: float  # for the arithmetic of one pointwise op on one element
    random_seconds: float  # for one random number
    inside: Link  # to the other devices of its node
    between: Link  # and to those of other nodes
    overlap: float  # the share of a transfer's time in which it can compute
    reserve: int  # bytes that belong to no tensor of the step: scalars, and the BLAS library's own workspace
    call_seconds: float = 8e-6  # to start a kernel from Python
    per_node: int = 8
    attention_share: float = 1.0  # of the speed of products
    convolution_share: float = 1.0
    one_dnn_flops: float = 0.0  # in that library's float32 products, if they are used
    to_host: Link = _PCIE_4  # of a GPU, in each direction
    host_bandwidth: float = 50e9  # bytes a second, between its node's processors and their memory
    host_memory: int = 0  # on paper, the bytes that its node has for offloading, or 0 for as many as a plan takes

    def __post_init__(self) -> None:
        rates = self.flops, self.half_flops, self.bandwidth, self.inside.bandwidth, self.between.bandwidth
        rates += self.to_host.bandwidth, self.host_bandwidth  # type: ignore[assignment]
        rates += self.per_node, self.attention_share, self.convolution_share, self.element_seconds  # type: ignore[assignment]
        if self.type not in ("cpu", "cuda") or not all(0 < rate < math.inf for rate in rates):
            raise ValueError(f"a device is of type cpu or cuda, and its rates are finite and above 0: {self}")

    @classmethod
    def from_datasheet(
        cls,
        memory: float | str,
        flops: float,
        half_flops: float,
        bandwidth: float,
        inside: float,
        between: float,
        per_node: int = 8,
        to_host: float = 32e9,
    ) -> "Device":
        """A GPU with these peak figures, in FLOP and bytes a second. Those of links are for one direction."""
        return cls(
            "cuda",
            parse_bytes(memory),
            flops=_OF_FLOPS * flops,
            half_flops=_OF_FLOPS * half_flops,
            bandwidth=_OF_BANDWIDTH * bandwidth,
            element_seconds=1e-13,
            random_seconds=5e-12,
            inside=Link(10e-6, _OF_LINKS * inside),
            between=Link(20e-6, _OF_LINKS * between),
            overlap=0.9,
            reserve=66 * MIB,
            per_node=per_node,
            attention_share=0.6,
            to_host=_PCIE_4._replace(bandwidth=_OF_LINKS * to_host),
        )

    @classmethod
    def named(cls, name: str) -> "Device":
        if card := next((each for each in _DATASHEETS if _plain(each) == _plain(name)), None):
            return cls.from_datasheet(*_DATASHEETS[card], to_host=64e9 if card in _WITH_PCIE_5 else 32e9)
        if _plain(name) != "cpu":
            raise ValueError(f"device must be one of {', '.join(_DATASHEETS)} and cpu, not {name!r}")
        cores = torch.get_num_threads()
        return cls(
            "cpu",
            memory=0,
            flops=cores * 70e9,
            half_flops=cores * 70e9,
            bandwidth=cores * 12e9,
            element_seconds=3e-11 / cores,
            random_seconds=4e-9,
            inside=Link(200e-6, 1.4e9),
            between=Link(300e-6, 1e9),
            overlap=0.2,  # the cores that compute also copy the messages
            reserve=16 << 10,
        )

    @classmethod
    def nominal(cls, device: torch.device) -> "Device":
        """For a device of this machine, without timing it. An unknown GPU is taken for an H100."""
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"snugfit runs on CPU and CUDA tensors, and the model is on {device.type!r}")
        figures = cls.named("cpu")
        if device.type == "cuda":
            if (device.index or 0) >= torch.cuda.device_count():
                raise ValueError(f"the model is on {device}, which this machine does not have")
            card = torch.cuda.get_device_properties(device)
            figures = cls.named(
                next((name for name in _DATASHEETS if f"{name} " in f"{card.name} ".replace("-", " ")), "H100")
            )
            # One workspace is for forward's thread and one for autograd's.
            figures = replace(figures, memory=card.total_memory, reserve=2 * cuda.blas_workspace_bytes(device))
        return replace(figures, per_node=int(os.environ.get("LOCAL_WORLD_SIZE", figures.per_node)))

    @property
    def usable(self) -> int:
        """Of a GPU that runs nothing else."""
        return less_headroom(self.memory)

    @property
    def exposed(self) -> float:
        """A guess, for the solvers, at how much is left of a transfer's time when it is bucketed and overlapped."""
        return 1 - 0.8 * self.overlap

    def allocated(self, nbytes: int) -> int:
        """The most that the allocator may count for a request. CUDA's does not split a large block for a small gain."""
        if self.type == "cpu":
            return nbytes
        return -(-nbytes // 512) * 512 + (MIB if nbytes > MIB else 0)


def named_devices() -> dict[str, Device]:
    return {name: Device.named(name) for name in _DATASHEETS}


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, str(name))).lower()
