"""Times a few kernels and collectives, in about a second, for the figures of a real machine."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional

from snugfit import _torch
from snugfit.cost.device import MIB, Device, Link
from snugfit.spaces.host import HostExtent

# The most memory that it takes. A GPU needs larger tensors to be busy.
BYTES = {"cpu": 16 * MIB, "cuda": 1024 * MIB}
_ROUNDS, _PATIENCE = 21, 0.5  # seconds for one kernel, such as a 16-bit matmul that the CPU has to emulate
_WORTH_SWITCHING = 0.85
# A kernel of a real step comes with views, and finds the caches emptied. The tensors timed here fit in a CPU's.
_CALLS, _OUT_OF_CACHE = 8, 1 / 3


def measure_device(device: torch.device) -> Device:
    """It draws no random number from the caller's generators."""
    on_cpu, seconds = device.type == "cpu", functools.partial(_seconds, device, patience=_PATIENCE)
    side, elements = 512 if on_cpu else 4096, BYTES[device.type] // 16
    # Attention and convolutions are timed in the precision that they usually run in.
    half, usual = (torch.bfloat16, torch.float32) if on_cpu else (torch.float16, torch.float16)

    def ones(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.ones(shape, dtype=dtype, device=device)

    def products(dtype: torch.dtype) -> float:
        return 2 * side**3 / seconds(lambda a, b, out: torch.mm(a, b, out=out), *ones(3, side, side, dtype=dtype))

    def convolutions() -> float:
        image = ones(side**2 >> 16, 28, 28, 64, dtype=usual).movedim(-1, 1)
        return 3 * 2 * image.numel() * 64 * 9 / seconds(_convolution, image, ones(64, 64, 3, 3, dtype=usual))

    with torch.inference_mode(False), _torch.autocast_off(), torch.no_grad():
        bandwidth = 3 * 4 * elements / seconds(lambda a, b, out: torch.add(a, b, out=out), *ones(3, elements))
        flops, half_flops, generator = products(torch.float32), products(half), torch.Generator(device)
        attention = 7 * 4 * side**2 * 64 / seconds(_attention, ones(1, 4, side, 64, dtype=usual))
        drawing = seconds(lambda mask: mask.bernoulli_(0.5, generator=generator), ones(side, side, dtype=torch.bool))
        nominal = Device.nominal(device)
        return replace(
            nominal,
            host_bandwidth=nominal.host_bandwidth if on_cpu else _host_bandwidth(),
            to_host=nominal.to_host if on_cpu else _host_link(device),
            flops=flops,
            half_flops=half_flops,
            bandwidth=bandwidth * (_OUT_OF_CACHE if on_cpu else 1),
            random_seconds=drawing / side**2,
            call_seconds=(_CALLS if on_cpu else 1)
            * seconds(lambda one: [one.neg() for _ in range(100)], ones(1))
            / 100,
            attention_share=attention / (flops if on_cpu else half_flops),
            convolution_share=convolutions() / (flops if on_cpu else half_flops),
            one_dnn_flops=flops * one_dnn_gain() if on_cpu else 0.0,
        )


def measure_link(group: Any, device: torch.device) -> Link | None:
    """None for a group of one. All its ranks must call it."""
    ranks = group.size()
    if ranks == 1:
        return None
    most = BYTES[device.type] // 4 // ranks * ranks
    small, large = (
        _seconds(
            device,
            functools.partial(dist.all_to_all_single, group=group),
            *torch.zeros(2, size, dtype=torch.uint8, device=device),
        )
        for size in (ranks, most)
    )
    return Link(small / math.ceil(math.log2(ranks)), most * (ranks - 1) / ranks / max(large - small, large / 10))


def _host_bandwidth() -> float:
    """On tensors that no cache holds."""
    terms = torch.ones(2, 32 * MIB, dtype=torch.float32, device="cpu")
    return 3 * terms[0].nbytes / _seconds(terms.device, torch.Tensor.add_, *terms, patience=_PATIENCE)


def _host_link(device: torch.device) -> Link:
    """Of the slower direction."""
    extent = HostExtent(64 * MIB, device)
    data = extent.load(0, extent.nbytes).wait()
    ways = (lambda part: extent.load(0, len(part)).wait(), lambda part: extent.store(0, part).wait())
    small, large = (max(_seconds(device, way, data[:nbytes]) for way in ways) for nbytes in (1, len(data)))
    return Link(small, len(data) / max(large - small, large / 10))


@functools.cache
def one_dnn_gain() -> float:
    """How many times as fast as ATen's its float32 products are, or 0 if that is not worth having."""
    if not torch.backends.mkldnn.is_available():
        return 0.0
    square = torch.ones(384, 384, dtype=torch.float32, device="cpu")
    contenders = (lambda: torch.mm(square, square), lambda: _torch.one_dnn_linear(square, square, None))
    rounds = [[_seconds(square.device, contender) for contender in contenders] for _ in range(3)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    return ours / theirs if theirs < _WORTH_SWITCHING * ours else 0.0


def _seconds(
    device: torch.device, work: Callable[..., object], *args: torch.Tensor, patience: float = math.inf
) -> float:
    """A collective must have endless patience, so that all ranks make the same number of rounds."""
    times: list[float] = []
    while len(times) < 3 or (len(times) < _ROUNDS and sum(times) < patience):
        start = time.perf_counter()
        work(*args)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return sorted(times)[len(times) // 4]


@torch.enable_grad()
def _attention(query: torch.Tensor) -> None:
    query = query.detach().requires_grad_()
    torch.autograd.grad(functional.scaled_dot_product_attention(query, query, query, is_causal=True), query, query)


@torch.enable_grad()
def _convolution(image: torch.Tensor, weight: torch.Tensor) -> None:
    inputs = image.detach().requires_grad_(), weight.detach().requires_grad_()
    torch.autograd.grad(functional.conv2d(*inputs, padding=1), inputs, image)
