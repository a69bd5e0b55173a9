import contextlib
import copy
import itertools

import pytest
import torch
from torch import nn

import snugfit
from tests.support import forcing, models, oracle


class WithMetrics(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.side = models.mlp(16, 128, 32), nn.Linear(32, 256), models.mlp(32, 128, 4)

    def forward(self, x, mask):
        hidden = self.body(x)
        errors, side = self.head(hidden).square().mean(1), self.side(hidden)
        return (
            errors.mean(),
            side.square().mean(),
            (errors * mask).sum() / mask.sum(),  # 0/0
            (self.head.weight * 0).square().sum().sqrt(),  # an infinite slope
            hidden.t(),
        )


def differentiate_each_choice(mesh, backend, chunking, device="cpu"):
    model, batch = (
        WithMetrics().to(device),
        {"x": torch.randn(256, 16, device=device), "mask": torch.zeros(256, device=device)},
    )
    reference, own = copy.deepcopy(model), oracle.own_rows(batch, mesh)
    with forcing.chunking(chunking) if chunking else contextlib.nullcontext():
        step = snugfit.compile(model, (), own, backend=backend, mesh=mesh)
    assert not chunking or "in chunks(" in step.plan.code
    for used in [(0,), (1,), (0, 1), *[(4,), (0, 4)] * (mesh is None)]:
        for each, given in ((step, own), (reference, batch)):
            each.zero_grad()
            outputs = each(**given)
            assert len(outputs) == 5 and outputs[2].isnan()
            sum(outputs[index].sum() for index in used).backward()
        oracle.assert_same_gradients(step, reference)
    step(**own)[2].backward()
    assert oracle.whole(model.head.weight.grad).isnan().all()


@pytest.mark.parametrize(("backend", "chunking"), [("inductor", None), *itertools.product(["eager"], [None, "stages"])])
def test_an_unused_output_has_no_part_in_the_gradients(backend, chunking):
    differentiate_each_choice(None, backend, chunking)


def test_an_unused_output_has_no_part_in_the_gradients_on_a_mesh(two_ranks):
    two_ranks(differentiate_each_choice, "eager", None)


@pytest.mark.gpu
def test_an_unused_output_has_no_part_in_the_gradients_on_two_gpus(two_gpus):
    two_gpus(differentiate_each_choice, "eager", None, "cuda")


def test_an_unused_result_of_an_op_has_no_part_either():
    def spectrum(model, x):
        hidden = model(x) * (torch.arange(8) < 5)  # so that eigenvalues repeat, and the vectors have no slope
        values, vectors = torch.linalg.eigh(hidden.T @ hidden)
        return values.square().sum(), vectors[:, -1].abs().sum()

    model, x = nn.Linear(8, 8), torch.randn(32, 8)
    reference = copy.deepcopy(model)
    step = snugfit.compile(model, (x,), forward=spectrum, backend="eager")
    for loss, _ in (step(x), spectrum(reference, x)):
        loss.backward()
    oracle.assert_same_gradients(step, reference)


def test_the_hooks_of_an_unused_head_do_not_run():
    model, batch = WithMetrics(), {"x": torch.randn(8, 16), "mask": torch.ones(8)}
    reference = copy.deepcopy(model)
    step = snugfit.compile(model, (), batch, backend="eager")

    def update(weight):
        weight.data.sub_(weight.grad)

    for each in (step, reference):
        for weight in each.parameters():
            weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
            weight.register_post_accumulate_grad_hook(update)
        for used in (1, 0, 0, 1):
            each(**batch)[used].backward()
    oracle.assert_same_gradients(step, reference)
    oracle.assert_same_state(step, reference)
