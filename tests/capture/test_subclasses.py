import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor

import snugfit
from tests.support import oracle


class Rounding(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is functional.linear:
                args = (args[0], args[1] + (args[1].round() - args[1]).detach(), *args[2:])
            return function(*args, **(kwargs or {}))


class Doubling(nn.Parameter):
    def t(self):
        return 2 * super().t()


class Named(nn.Parameter):
    name = "matrix"

    def to(self, *args, **kwargs):
        return super().to(*args, **kwargs)

    def __repr__(self):
        return self.name


KINDS = {
    "__torch_function__": Rounding,
    "own t ": Doubling,
    "__torch_dispatch__": lambda weight: nn.Parameter(TwoTensor(weight, weight.clone())),
}


@pytest.mark.parametrize("overridden", KINDS)
def test_a_weight_that_computes_in_its_own_way_is_refused_whenever_it_arrives(overridden):
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    step = snugfit.compile(model, (x,), backend="eager")
    model.weight = KINDS[overridden](model.weight.detach())
    for call in (lambda: step(x), lambda: snugfit.compile(model, (x,)), lambda: snugfit.trace(model, (x,))):
        with pytest.raises(snugfit.CaptureError, match=f"weight is a .*{overridden}"):
            call()


def test_so_is_a_lazy_one_and_a_buffer_and_a_constant():
    with snugfit.LazyInitContext():
        model = nn.Linear(4, 4)
        model.weight = Rounding(torch.ones(4, 4))
    x, pair = torch.randn(3, 4), TwoTensor(torch.ones(4), torch.ones(4))
    with pytest.raises(snugfit.CaptureError, match="weight is a Rounding"):
        snugfit.compile(model, (x,))
    model = nn.Linear(4, 4)
    with pytest.raises(snugfit.CaptureError, match=r"test_subclasses.py:\d+: this tensor is a TwoTensor"):
        snugfit.compile(model, (x,), forward=lambda model, x: model(x) * pair)
    model.register_buffer("scale", pair)
    with pytest.raises(snugfit.CaptureError, match="scale is a TwoTensor"):
        snugfit.compile(model, (x,))


def test_a_subclass_that_only_labels_a_weight_trains():
    model, x = nn.Linear(4, 1), torch.randn(1, 4)
    model.weight = Named(model.weight.detach())
    reference = copy.deepcopy(model)
    oracle.assert_same_backward(snugfit.compile(model, (x,), backend="eager"), reference, x)


class RoundingMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(
            *((args[0], args[1].round(), args[2]) if function is functional.linear else args), **kwargs or {}
        )


def test_a_mode_around_a_call_has_its_effect():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    step = snugfit.compile(model, (x,), backend="eager")
    with RoundingMode():
        torch.testing.assert_close(step(x), model(x))
    torch.testing.assert_close(step(x), model(x))
