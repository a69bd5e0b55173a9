"""Calls whose backward never comes, or does not finish."""

import contextlib
import copy

import pytest
import torch

import snugfit
from snugfit.cost import meter
from tests.support import forcing, models, oracle


def squares(model, x):
    return model(x).square().mean()


def tight_step(mesh=None):
    model, batch = models.mlp(32, 256, 256, 256, 32), {"x": torch.randn(512, 32)}
    reference, options = copy.deepcopy(model), {"forward": squares, "backend": "eager", "mesh": mesh, "optimizer": None}
    with forcing.without_chunking():
        return oracle.compile_tight(model, (), oracle.own_rows(batch, mesh), **options), reference, batch


def skip_bad_batches(mesh):
    step, reference, batch = tight_step(mesh)
    own, kept = oracle.own_rows(batch, mesh)["x"], []

    def train():
        for x in (bad, own, bad, bad, own):
            loss = step(x)
            if not loss.isfinite():
                kept.extend([loss] * (mesh is None or mesh.get_rank() == 1))
                continue
            loss.backward()

    bad = own * torch.nan
    assert oracle.resident_bytes(step, {"x": own}) + meter.rise(train) <= step.plan.budget
    (2 * squares(reference, **batch)).backward()
    oracle.assert_same_gradients(step, reference)


@pytest.mark.parametrize("ranks", [1, 2])
def test_training_goes_on_within_the_budget_after_a_skipped_backward(ranks, two_ranks):
    skip_bad_batches(None) if ranks == 1 else two_ranks(skip_bad_batches)


def test_only_the_oldest_calls_make_room():
    model, x = models.mlp(32, 256, 256, 32), torch.randn(512, 32)
    reference, options = copy.deepcopy(model), {"forward": squares, "backend": "eager"}
    memory = 3 * snugfit.compile(model, (x,), **options).plan.peak_memory
    step = snugfit.compile(model, (x,), memory=memory, **options)
    losses = [step(x) for _ in range(12)]
    (losses[-1] + losses[-2]).backward()
    (2 * squares(reference, x)).backward()
    oracle.assert_same_gradients(step, reference)
    with pytest.raises(snugfit.BudgetError):
        losses[0].backward()


def test_a_backward_may_end_at_the_output_of_a_call_that_made_room():
    model, x = models.mlp(32, 256, 256, 32), torch.randn(512, 32, requires_grad=True)
    step = oracle.compile_tight(model, (x,), forward=squares, backend="eager", optimizer=None)
    evicted, latest = step(x.detach().requires_grad_()), step(x)
    factor, gradient = torch.autograd.grad(3 * evicted + latest, [evicted, x])
    assert factor == 3
    oracle.assert_close(gradient, *torch.autograd.grad(squares(model, x), x))
    with pytest.raises(snugfit.BudgetError):
        evicted.backward()


@pytest.mark.parametrize("ending", ["error", "some weights"])
def test_a_backward_that_stops_early_holds_no_memory_in_the_next_step(ending):
    step, _, batch = tight_step()
    weight = list(step.parameters())[-4]

    def train():
        loss = step(**batch)
        if ending == "error":
            with weight.register_hook(lambda _: 1 / 0), contextlib.suppress(ZeroDivisionError):
                loss.backward()
        else:
            loss.backward(inputs=[weight])
        step(**batch).backward()

    assert oracle.resident_bytes(step, batch) + meter.rise(train) <= step.plan.peak_memory


def peak_on_a_card_with_skipped_backwards():
    model, x = models.mlp(256, *[2048] * 4, 256).cuda(), torch.ones(8192, 256, device="cuda")
    with forcing.without_chunking():
        step = oracle.compile_tight(model, (x,), forward=squares, backend="eager", optimizer=None)
    torch.cuda.reset_peak_memory_stats()
    losses = [step(x) for _ in range(3)]
    losses[-1].backward()
    return torch.cuda.max_memory_allocated(), step.plan.budget


@pytest.mark.gpu
@pytest.mark.slow
def test_skipped_backwards_keep_the_budget_on_a_gpu(at_full_size):
    peak, budget = at_full_size(peak_on_a_card_with_skipped_backwards)
    assert peak <= budget
