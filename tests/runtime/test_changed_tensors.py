"""Weights and inputs that change while a backward still has to read them."""

import copy

import pytest
import torch
from torch import nn

import snugfit
from tests.support import forcing, models, oracle


def squares(model, x):
    return model(x).square().mean()


def update_in_backward(model, through_data):
    def update(weight):
        with torch.no_grad():
            (weight.data if through_data else weight).sub_(weight.grad, alpha=3)
        weight.grad = None

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)


def train_by_hooks(mesh, tight, through_data, device="cpu"):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(3)), models.mlp(256, 256, 8)).to(device)
    reference, batch = copy.deepcopy(model), {"x": torch.randn(512, 256, device=device)}
    options = {"forward": squares, "backend": "eager", "mesh": mesh}
    step = (oracle.compile_tight if tight else snugfit.compile)(model, (), oracle.own_rows(batch, mesh), **options)
    for each in (step, reference):
        update_in_backward(each, through_data)
    for _ in range(2):
        oracle.assert_same_backward(step, reference, forward=squares, mesh=mesh, **batch)
    oracle.assert_same_state(step, reference)


@pytest.mark.parametrize(("tight", "through_data"), [(False, False), (False, True), (True, True)])
def test_a_hook_may_update_its_weight(tight, through_data):
    train_by_hooks(None, tight, through_data)


def test_a_hook_may_update_its_shard(two_ranks):
    two_ranks(train_by_hooks, False, False)


@pytest.mark.gpu
def test_a_hook_may_update_its_weight_on_a_gpu():
    train_by_hooks(None, False, True, "cuda")


class Distilling(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = models.mlp(16, 64, 512), models.mlp(16, 64, 512).requires_grad_(False)

    def forward(self, x):
        return (self.student(x) - self.teacher(x)).square().mean()


CHANGES = {
    "in place": lambda model, x: [weight.data.mul_(0.5) for weight in model.teacher.parameters()],
    "signs": lambda model, x: [weight.data.neg_() for weight in model.teacher.parameters()],
    "one entry": lambda model, x: model.teacher[2].weight.data[3, 5].add_(1),
    "rows swapped": lambda model, x: (weight := model.teacher[2].weight.data).copy_(weight.roll(1, 0)),
    "shuffled": lambda model, x: x.data.copy_(x.flip(0)),
    "by numpy": lambda model, x: x.numpy().fill(1),
}


@pytest.fixture(scope="module")
def distilling():
    model, x = Distilling(), torch.randn(256, 16)
    with forcing.without_chunking():
        step = snugfit.compile(
            model,
            (x,),
            forward=lambda model, x: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False),
            backend="eager",
        )
    return step, model, x


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_no_version_counter_sees_is_an_error_if_it_would_be_recomputed_from(distilling, change):
    step, model, x = distilling
    loss = step(x := x.clone())
    CHANGES[change](model, x)
    with pytest.raises(RuntimeError, match=r"(teacher\S+|input_0) was changed in place"):
        loss.backward()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("change", [torch.detach, lambda weight: weight.data])
def test_a_hook_that_changes_another_weight_is_noticed(change, device):
    model, x = models.mlp(256, 256, 256, 256, 256).to(device), torch.randn(8, 256, device=device)
    forward = lambda model, x: torch.utils.checkpoint.checkpoint(squares, model, x, use_reentrant=False)  # noqa: E731
    step = snugfit.compile(model, (x,), forward=forward, backend="eager")
    step(x).backward()
    model[-1].weight.register_hook(lambda gradient: (change(model[2].weight).mul_(2), gradient)[1])
    with pytest.raises(RuntimeError, match=r"2\.weight was changed in place"):
        step(x).backward()


@pytest.mark.parametrize("tight", [False, True])
def test_a_teacher_that_moves_before_backward_gives_eagers_gradients_or_an_error(tight):
    model, x = Distilling(), torch.randn(256, 16)
    reference = copy.deepcopy(model)
    step = (oracle.compile_tight if tight else snugfit.compile)(model, (x,), backend="eager")
    for each in (step, reference):
        loss = each(x)
        for weight in each.teacher.parameters():
            weight.data = weight.data * 0.5
        loss.backward()
    oracle.assert_same_gradients(step, reference)

    step.zero_grad(), reference.zero_grad()
    try:
        for each in (reference, step):
            loss = each(x)
            CHANGES["in place"](each, x)
            loss.backward()
    except RuntimeError as error:
        assert tight and "teacher" in str(error)
    else:
        oracle.assert_same_gradients(step, reference)
