"""The ways in which Python reaches torch, beside plain calls."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F

import snugfit
from tests.support import models, oracle
from tests.support.scenarios import Scenario, assert_trains_like_eager

SLOPE = [1.0]


@torch.library.custom_op("snugfit_tape::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, gradient: gradient * ctx.saved_tensors[0] ** 2 * SLOPE[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_the_backward_of_a_custom_op_is_read_on_every_call():
    def set_up():
        SLOPE[0] = 1.0
        return Scenario(lambda model, x: cube(model(x)).mean(), before_step=lambda n: SLOPE.insert(0, n + 2.0))

    assert len(assert_trains_like_eager(set_up).plans) <= 2


@torch.jit.script
def scripted(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x * weight.sum()).tanh()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.mul_(2)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Recomputed(torch.autograd.Function):
    """Checkpointing as people write it by hand."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.state = layer, torch.get_rng_state()
        ctx.save_for_backward(x)
        return F.dropout(layer(x))

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.set_rng_state(ctx.state)
            F.dropout(ctx.layer(x)).backward(gradient)
        return None, x.grad


def refilled(model, x):
    scratch, y = np.zeros(4, np.float32), model(x)
    for value in (1, 2):
        scratch[:] = value
        y = y * torch.from_numpy(scratch).clone() + torch.as_tensor(scratch).clone()
    return y.sin().mean()


def with_fixed_noise(model, x):
    y = F.dropout(model(x))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        noise = torch.randn_like(y)
    return (F.dropout(y) * noise).mean()


def twice_the_same_mask(model, x):
    state = torch.get_rng_state()
    first = F.dropout(model(x))
    torch.set_rng_state(state)
    return (first * F.dropout(model(x).cos())).mean()


def frozen_for_a_while(model, x):
    y = model(x)
    model.requires_grad_(False)
    y = model(y)
    model.requires_grad_(True)
    return y.sin().mean()


def summed_in_place(model, x):
    total = torch.tensor(0.0)
    total.add_(model(x).sin().mean())
    return total


def on_a_default_device(model, x):
    with torch.device("meta"):
        shape = torch.empty(len(x), 4).shape
    return (model(x) + torch.ones(shape)).sin().mean()


FORWARDS = {
    "TorchScript": lambda model, x: scripted(model(x), next(model.parameters())).mean(),
    "vmap": lambda model, x: torch.vmap(lambda row: row.outer(row).sin())(model(x)).mean(),
    "a function that works in place": lambda model, x: Doubled.apply(model(x) + 1).sin().mean(),
    "a function that recomputes": lambda model, x: Recomputed.apply(model, F.dropout(model(x))).sin().mean(),
    "one array filled again": refilled,
    "a forked generator": with_fixed_noise,
    "a rewound generator": twice_the_same_mask,
    "weights frozen for a while": frozen_for_a_while,
    "a sum in place": summed_in_place,
    "a default device": on_a_default_device,
}


@pytest.mark.parametrize("name", FORWARDS)
def test_trains_like_eager_on_one_plan(name):
    assert len(assert_trains_like_eager(lambda: Scenario(FORWARDS[name])).plans) == 1


def with_a_row_zeroed(table, at):
    table = table.clone()
    table[:, at] = 0
    return table.sum((0, 1, 3))


PICKS = {
    "alone": lambda table, at: table[at].sum((0, 2)),
    "after an ellipsis": lambda table, at: table[None, 1, ..., at].sum(1),
    "between tensors": lambda table, at: table[torch.tensor([0, 3]), at, :, torch.tensor([1, 2])].sum(0),
    "assigned to": with_a_row_zeroed,
}


@pytest.mark.parametrize("name", PICKS)
def test_an_index_that_keeps_changing_costs_one_plan(name):
    def set_up():
        table, at = torch.randn(20, 20, 4, 20), [0]
        return Scenario(
            lambda model, x: (model(x) * PICKS[name](table, at[0])).mean(), before_step=lambda n: at.insert(0, n + 7)
        )

    assert len(assert_trains_like_eager(set_up).plans) == 2


def test_dual_tensors_are_refused():
    def forward(model, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x + 1))).tangent

    with pytest.raises(snugfit.CaptureError, match="cannot follow dual tensors"):
        snugfit.compile(nn.Linear(4, 4), (torch.ones(3, 4),), forward=forward, backend="eager")


@pytest.mark.parametrize("mode", ["all", "any"])
def test_a_hook_on_several_gradients_at_once_is_refused(mode):
    def forward(model, x):
        y = model(x)
        torch.autograd.graph.register_multi_grad_hook((y, z := y.sin()), print, mode=mode)
        return z.sum()

    with pytest.raises(snugfit.CaptureError, match=r"test_tape\.py.*register_multi_grad_hook"):
        snugfit.compile(nn.Linear(4, 4), (torch.ones(3, 4),), forward=forward, backend="eager")


def test_a_tensor_that_is_changed_through_its_array_is_refused():
    def forward(model, x):
        mask = torch.ones(4)
        mask.numpy()[0] = 0
        return model(x) * mask

    with pytest.raises(snugfit.CaptureError, match="the array made here is changed"):
        snugfit.compile(nn.Linear(4, 4), (torch.ones(3, 4),), forward=forward, backend="eager")


def test_the_first_plan_is_for_all_the_layers_that_a_draw_may_keep():
    def forward(model, x):
        for layer in model[1:]:
            x = x if torch.rand(()) < 0.7 else layer(x).tanh()
        return model[0](x).sum()

    model, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(7))), torch.ones(3, 4)
    code = snugfit.compile(model, (x,), forward=forward, backend="eager").plan.code
    assert code.count("aten.tanh.default") + code.count("_forward(") >= 6


def test_a_compiled_module_may_be_called_inside_another():
    teacher, model, x = models.mlp(4, 8, 4).requires_grad_(False), models.mlp(4, 8, 4), torch.randn(3, 4)
    inner = snugfit.compile(teacher, (x,), backend="eager")

    def forward(model, x):
        return F.mse_loss(model(x), inner(x))

    step = snugfit.compile(model, (x,), forward=forward, backend="eager")
    oracle.assert_same_backward(step, copy.deepcopy(model), x, forward=forward)


def test_training_goes_on_after_a_call_that_does_not_fit():
    def forward(model, x):
        y = model(x)
        model.average = 0.5 * model.average + 0.5 * y.detach().mean()
        return (y * model.average).sum()

    model, x = models.mlp(32, 32, 32), torch.randn(8, 32)
    model.register_buffer("average", torch.ones(()))
    step = oracle.compile_tight(model, (x,), forward=forward, backend="eager")
    with pytest.raises(snugfit.BudgetError):
        step(torch.randn(4096, 32))
    assert step(x).isfinite()
