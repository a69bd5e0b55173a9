import torch
from torch import nn

import snugfit

MIB = 1 << 20


def beside_tensors(width, shape):
    with snugfit.LazyInitContext():
        model = nn.Linear(width, width)
    x = torch.ones(2, width)
    plan = snugfit.plan(model, (x,), cluster=snugfit.Cluster(shape, "cpu"), memory="1TiB")
    return plan.peak_by_kind["inputs and reserve"] - x.nbytes


def test_the_cpus_libraries_are_counted_for_all_but_tiny_models():
    assert beside_tensors(64, ()) < MIB / 16
    alone = beside_tensors(16384, ())
    assert 3 * MIB <= alone <= beside_tensors(16384, (2,)) - MIB
