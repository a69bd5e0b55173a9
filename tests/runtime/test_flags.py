"""A plan holds for the flags of torch that it was made under, since they choose kernels and their workspace."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import snugfit
from tests.support import oracle


def attention():
    return nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True), torch.randn(2, 256, 16)


def convolution():
    return nn.Conv2d(16, 16, 5), torch.randn(4, 16, 48, 48)


def loss(model, x):
    return model(x).square().mean()


@pytest.mark.parametrize(
    ("build", "flags"),
    [
        (attention, lambda: sdpa_kernel(SDPBackend.MATH)),
        (convolution, lambda: torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)),
    ],
)
def test_other_kernels_get_a_plan_of_their_own(build, flags):
    model, x = build()
    step = snugfit.compile(model, (), {"x": x}, forward=loss, backend="eager")

    with flags():
        peak = oracle.measured_peak(step, torch.optim.AdamW, {"x": x})
    step(x=x).backward()

    assert len(step.plans) == 2
    assert step.plans[0].peak_memory < peak <= step.plans[1].peak_memory
