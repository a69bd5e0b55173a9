import copy

import pytest
import torch
from torch import nn

import snugfit
from tests.support import oracle


class Block(snugfit.CheckpointModule):
    def __init__(self, checkpoint=False):
        super().__init__(checkpoint)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.GELU(), nn.Linear(8, 4))

    def forward(self, x, *, debug=1.0):  # `checkpoint` has an option of this name
        return self.layers(x).sum() * debug


class Child(Block):
    def forward(self, x):
        return super().forward(x.sin(), debug=2.0).tanh()


def times_run(model, x):
    calls = []
    with model.layers[0].register_forward_hook(lambda *_: calls.append(1)):
        model(x).backward()
    return len(calls)


@pytest.mark.parametrize("kind", [Block, Child])
def test_an_ordinary_forward_is_checkpointed_once_and_only_in_training(kind):
    model, x = kind(checkpoint=True), torch.randn(3, 4)
    assert times_run(model, x) == 2
    assert times_run(model.eval(), x) == 1
    model.train().checkpoint = False
    assert times_run(model, x) == 1


def test_the_switch_changes_no_gradient():
    model, x = Block(checkpoint=True), torch.randn(3, 4)
    reference = copy.deepcopy(model)
    reference.checkpoint = False
    oracle.assert_same_backward(model, reference, x, debug=3.0)


def test_compile_follows_the_switch():
    model, x = Block(checkpoint=True), torch.randn(3, 4)
    step = snugfit.compile(model, (x,), backend="eager")
    model.checkpoint = False
    step(x)
    assert [plan.recomputed > 0 for plan in step.plans] == [True, False]
    model.checkpoint = True
    step(x)
    assert len(step.plans) == 2
