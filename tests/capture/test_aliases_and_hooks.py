"""Hooks wherever Python puts them, and tensors that are reached through more than one object."""

import pytest
import torch
from torch import distributions, nn

import snugfit
from tests.support.scenarios import Scenario, assert_trains_like_eager, random_batches


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def hooked_after_its_last_use(model, x, seen):
    hidden = model[0](x)
    loss = model[2](hidden).sin().mean()
    hidden.register_hook(lambda gradient: 3 * gradient)
    return loss


def hooked_out_of_order(model, x, seen):
    first = model[0](x)
    second = Reversed.apply(model[2](first))
    for tensor in (second, first, second):
        tensor.register_hook(lambda gradient: (seen.append(gradient), gradient + 1)[1])
    return second.sin().mean()


def hooks_a_weight_once(model, x, seen):
    if not seen:
        seen.append("hooked")
        model[0].weight.register_hook(lambda gradient: 2 * gradient)
    return model(x).mean()


def views_of_a_filled_table(model, x, seen):
    table = torch.zeros(len(x), 4)
    view, detached = table[:, :2], table.detach()
    table[:] = model(x)
    seen.append((view.requires_grad, detached.requires_grad))
    return Reversed.apply(view).sin().mean() + table.mean()


def makes_leaves_of_a_changed_tensor(model, x, seen):
    point = x.clone().clamp_(-1, 1)
    probe = point.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(probe).sin().sum(), probe)
    seen.append((point.requires_grad, probe.is_leaf, probe.grad_fn is None))
    return model(point + slope).mean()


def keeps_a_view_of_a_buffer(model, x, seen):
    if not seen:
        seen.append(model.count[:2])
    model.count.add_(1)
    return model(x).mean()


def draws_with_its_own_generator(model, x, seen):
    y, generator = model(x), torch.Generator().manual_seed(1)
    first, second, third = torch.zeros(4), torch.zeros(4), y.detach().clone()
    torch.randn(4, generator=generator, out=first)
    nn.init.normal_(second, generator=generator)
    return (y * first * second * third.uniform_(generator=generator)).mean()


def names_the_default_generator(model, x, seen):
    return (nn.functional.dropout(model(x)) * torch.rand(4, generator=torch.default_generator)).mean()


def reshaped_in_place_under_a_transform(model, x, seen):
    return torch.func.jacrev(model)(x[0]).square().mean() + model(x).mean()


def makes_a_module(model, x, seen):
    return nn.LayerNorm(4)(model(x)).sin().mean()


def learns_a_covariance(model, x, seen):
    y = model(x)
    return distributions.MultivariateNormal(y, torch.eye(4) * y.exp().mean()).entropy().mean()


@pytest.mark.parametrize(
    "forward",
    [
        hooked_after_its_last_use,
        hooked_out_of_order,
        hooks_a_weight_once,
        views_of_a_filled_table,
        makes_leaves_of_a_changed_tensor,
        keeps_a_view_of_a_buffer,
        draws_with_its_own_generator,
        names_the_default_generator,
        reshaped_in_place_under_a_transform,
        makes_a_module,
        learns_a_covariance,
    ],
)
def test_trains_like_eager(forward):
    def set_up():
        model, seen = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), []
        model.register_buffer("count", torch.zeros(4))
        return Scenario(lambda model, x: forward(model, x, seen), model, random_batches(3), observe=lambda: seen)

    assert_trains_like_eager(set_up)


def test_a_retained_gradient_is_that_of_the_last_version():
    def forward(model, x):
        model.hidden = model[0](x)
        model.hidden.retain_grad()
        return model[2](model.hidden.relu_()).sin().mean()

    def set_up():
        scenario = Scenario(forward, observe=lambda: scenario.model.hidden.grad)
        return scenario

    assert_trains_like_eager(set_up)


def test_a_scripted_module_that_has_been_optimized_keeps_its_gradients():
    def set_up():
        return Scenario(model=nn.Sequential(nn.Linear(4, 4), torch.jit.script(nn.Linear(4, 4)), nn.Linear(4, 4)))

    assert_trains_like_eager(set_up)


@pytest.mark.parametrize("copied", [torch.Tensor.contiguous, torch.flatten])
def test_a_write_that_may_or_may_not_reach_an_input_with_gaps_is_refused(copied):
    def forward(model, x):
        copied(x).zero_()
        return model(x)

    with pytest.raises(snugfit.CaptureError, match="cannot tell whether this line copies it"):
        snugfit.compile(nn.Linear(4, 4), (torch.ones(3, 8)[:, :4],), forward=forward, backend="eager")


def test_a_change_that_shows_in_another_tensor_is_refused():
    def forward(model, x):
        model.count.mul_(2)
        first_half.add_(1)
        return model(x) * model.count

    model, x = nn.Linear(4, 4), torch.ones(3, 4)
    model.register_buffer("count", torch.ones(4))
    first_half = model.count[:2]
    with pytest.raises(snugfit.PlanError, match="shares its memory"):
        snugfit.compile(model, (x,), forward=forward, backend="eager")(x)


def test_separate_parts_of_one_tensor_may_be_changed():
    def set_up():
        keys, values = torch.ones(2, 4)
        return Scenario(lambda model, x: (model(x) + keys.add_(1) + values.mul_(keys)).sin().mean())

    assert_trains_like_eager(set_up)


def test_a_hook_that_is_only_for_a_gradient_inside_forward_is_refused():
    def forward(model, x):
        y = model(x)
        with y.register_hook(torch.relu):
            return torch.autograd.grad(y.sin().sum(), model.weight, create_graph=True)[0].sum()

    with pytest.raises(snugfit.CaptureError, match="is removed before forward ends"):
        snugfit.compile(nn.Linear(4, 4), (torch.ones(3, 4),), forward=forward, backend="eager")


def test_an_input_that_is_changed_through_its_array_after_a_use_is_refused():
    def forward(model, x):
        y = model(x.sin())
        x.numpy()[0] = 0
        return y

    with pytest.raises(snugfit.CaptureError, match="the array made here is changed"):
        snugfit.compile(nn.Linear(4, 4), (torch.ones(3, 4),), forward=forward, backend="eager")
