"""A plan for a GPU that is made from tensors on the CPU."""

import torch
from torch import nn

import snugfit


def loss(model, x, widths):
    y = model(x)
    results = y, y.softmax(-1), y.softmax(-1, torch.bfloat16), nn.functional.layer_norm(y, [8]), y.exp()
    assert tuple(each.dtype.itemsize for each in results) == widths
    return sum(results).sum()


def test_autocast_follows_cudas_rules_while_it_is_planned_and_no_longer():
    model, x = nn.Linear(8, 8), torch.ones(4, 8)

    with torch.autocast("cpu", torch.bfloat16):
        snugfit.plan(model, (x, (2, 4, 2, 4, 4)), forward=loss, cluster=snugfit.Cluster((), "H100"))
        loss(model, x, (2, 2, 2, 2, 2))
