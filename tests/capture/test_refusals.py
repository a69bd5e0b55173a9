"""What a graph cannot reproduce is refused, at the user's line, and the model is left as it was."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

import snugfit

OUTSIDE = torch.ones(4, requires_grad=True)
GENERATOR = torch.Generator()


def refusal(forward, model=None):
    model, x = model or nn.Linear(4, 4), torch.randn(3, 4)
    attributes, parameters = dict(vars(model)), list(model.parameters())
    with pytest.raises(snugfit.CaptureError) as error:
        snugfit.compile(model, (x,), forward=forward, backend="eager")
    assert vars(model) == attributes
    assert [id(parameter) for parameter in model.parameters()] == list(map(id, parameters))
    return str(error.value)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda model, x: model(x) if x.sum() > 0 else x, "needs the values"),
        (lambda model, x: model(x) * x.max().item(), "needs the values"),
        (lambda model, x: model(x)[x > 0].sum(), "needs the values"),
        (lambda model, x: model(x) * len(x.tolist()), "needs the values"),
        (lambda model, x: model(torch.from_numpy(x.numpy())), "without values"),
        (lambda model, x: torch.manual_seed(0) and model(x) * torch.rand(4), "a seed that was set inside"),
        (lambda model, x: setattr(model.weight, "data", x), "assignment to .data"),
        (lambda model, x: model(x).as_strided((2, 2), (9, 2)).sum(), "as_strided view with gaps"),
        (lambda model, x: model(x) * OUTSIDE, "would get no gradient"),
        (lambda model, x: model(x) * torch.rand(4, generator=GENERATOR), "own generator"),
    ],
)
def test_names_the_line_and_the_cause(forward, cause):
    message = refusal(forward)
    assert message.startswith(f"{__file__}:{forward.__code__.co_firstlineno}: ")
    assert cause in message


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


def test_a_python_counter_is_not_frozen_silently():
    message = refusal(None, Counting())
    assert "Counting.calls" in message
    assert __file__ in message


def test_a_first_call_that_differs_is_not_repeated_silently():
    def forward(model, x):
        first, model.is_new = model.is_new, False
        return model(x) * 2 if first else model(x)

    model = nn.Linear(4, 4)
    model.is_new = True
    assert "is_new" in refusal(forward, model)


@pytest.mark.parametrize(("draw", "name"), [(random.random, "random"), (np.random.rand, "numpy.random")])
def test_random_numbers_from_python_are_not_frozen_silently(draw, name):
    random.seed(1), np.random.seed(1)
    assert name in refusal(lambda model, x: model(x) * draw())
    after = draw()
    random.seed(1), np.random.seed(1)
    assert after == draw()


def test_a_hook_that_stores_activations_is_not_dropped_silently():
    model, stored = nn.Sequential(nn.Linear(4, 4)), {}
    model[0].register_forward_hook(lambda _module, _args, output: stored.update(hidden=output.detach()))
    assert "stored outside the step" in refusal(None, model)

    def collecting(model, x):
        model(x)
        return stored.pop("hidden")

    x = torch.randn(3, 4)
    assert torch.equal(snugfit.compile(model, (x,), forward=collecting, backend="eager")(x), model(x))


def test_changing_an_argument_is_refused():
    with pytest.raises(snugfit.CaptureError, match="that it was given"):
        snugfit.compile(
            nn.Linear(4, 4), (torch.ones(4), []), forward=lambda m, x, log: log.append(m(x)), backend="eager"
        )


def test_a_sparse_gradient_is_refused():
    with pytest.raises(snugfit.CaptureError, match="sparse"):
        snugfit.compile(nn.Embedding(5, 2, sparse=True), (torch.arange(3),), backend="eager")


@pytest.mark.parametrize(
    ("source", "draw"),
    [
        (itertools.count(), next),
        (random.Random(0), random.Random.random),
        (np.random.default_rng(0), np.random.Generator.random),
    ],
)
def test_a_counter_or_a_generator_of_ones_own_is_not_frozen_silently(source, draw):
    assert "changes the Python value" in refusal(lambda model, x: model(x) * draw(source))


def test_a_kernel_that_takes_pointers_is_refused_by_name():
    class JITFunction:  # as Triton's, which needs a GPU
        __name__ = "fused_swish"

        def run(self, tensor):
            return tensor.data_ptr()

    assert "the Triton kernel fused_swish" in refusal(lambda model, x: JITFunction().run(x) + model(x))
    assert "torch.library.custom_op" in refusal(lambda model, x: x.data_ptr() + model(x))
