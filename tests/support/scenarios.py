"""A model together with the Python state around it. It is set up twice, to be trained in eager and compiled."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

import snugfit
from tests.support import models, oracle


def mean_sine(model, x):
    """Unlike a plain sum, its gradient shows any change to the model's output."""
    return model(x).sin().mean()


def random_batches(count=5):
    return [{"x": torch.randn(6, 4)} for _ in range(count)]


@dataclass
class Scenario:
    forward: Callable[..., torch.Tensor] = mean_sine
    model: nn.Module = field(default_factory=lambda: models.mlp(4, 8, 4, between=nn.Tanh))
    batches: list[dict] = field(default_factory=random_batches)  # the first is the example
    before_step: Callable[[int], Any] = lambda _number: None  # given 0 ahead of `compile` too
    observe: Callable[[], Any] = lambda: None  # after each backward: numbers, text and tensors, in any containers


def assert_trains_like_eager(set_up, *, mesh=None, tight=False, backend="eager"):
    """Compare each step's loss, gradients, weights and observations. Returns the compiled module."""
    oracle.seed_all(0)
    eager = set_up()
    expected = _train(eager, lambda **batch: eager.forward(eager.model, **batch))
    oracle.seed_all(0)
    ours = set_up()
    ours.before_step(0)
    options = {"forward": ours.forward, "optimizer": _sgd, "backend": backend, "mesh": mesh}
    example = oracle.own_rows(ours.batches[0], mesh)
    memory = oracle.minimum(ours.model, (), example, **options) if tight else oracle.AMPLE
    step = snugfit.compile(ours.model, (), example, memory=memory, **options)
    found = _train(ours, lambda **batch: step(**oracle.own_rows(batch, mesh)))
    assert_same_values(found, expected)
    return step


def assert_same_values(found, expected):
    (ours, our_structure), (theirs, their_structure) = map(pytree.tree_flatten_with_path, (found, expected))
    assert our_structure == their_structure
    for (path, value), (_, wanted) in zip(ours, theirs, strict=True):
        if isinstance(wanted, torch.Tensor):
            assert type(value) is type(wanted), pytree.keystr(path)
            oracle.assert_close(value, wanted, pytree.keystr(path))
        else:
            assert (type(value), value) == (type(wanted), wanted), pytree.keystr(path)


def _sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def _train(scenario, run):
    model, history = scenario.model, []
    optimizer = _sgd(model.parameters())
    for number, batch in enumerate(scenario.batches):
        oracle.seed_all(number)
        scenario.before_step(number)
        loss = run(**batch)
        loss.backward()
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        seen = {"loss": loss, "gradients": gradients, "state": model.state_dict(), "observed": scenario.observe()}
        history.append(pytree.tree_map(_snapshot, seen))
        optimizer.step()
        optimizer.zero_grad()
    return history


def _snapshot(value):
    return oracle.whole(value).detach().clone() if isinstance(value, torch.Tensor) else copy.copy(value)


class LayerDrop(nn.Module):
    """`ran` has the numbers of the layers that the last call ran."""

    def __init__(self, skips, dropout=0.0):
        super().__init__()
        self.skips, self.dropout, self.ran = skips, dropout, []
        self.layers, self.head = nn.ModuleList(nn.Linear(4, 4) for _ in range(4)), nn.Linear(4, 4)

    def forward(self, x):
        self.ran = []
        for number, layer in enumerate(self.layers):
            if not self.skips(number):
                self.ran.append(number)
                x = x + nn.functional.dropout(layer(x).tanh(), self.dropout)
        return self.head(x)
