"""A large weight's gradient is made in pieces, and under `compile` added straight into `.grad`."""

import copy
import functools

import pytest
import torch
from torch import nn

import snugfit
from tests.support import oracle
from tests.support.forcing import fusing_small_segments, only_tier, small_weights_in_pieces
from tests.support.models import TinyWords, next_word_loss, word_batches

SGD = functools.partial(torch.optim.SGD, lr=0.1)


def smoothed(model, words, labels):
    logits = 5 * torch.tanh(model(words).flatten(0, 1) / 5)
    return nn.functional.cross_entropy(logits, labels.flatten(), label_smoothing=0.1, ignore_index=3)


def with_z_loss(model, words, labels):
    logits = model(words)
    return (logits.softmax(-1).gather(2, labels[..., None]) + logits.logsumexp(-1, keepdim=True).square() / 100).mean()


def regularised(model, **batch):
    """The gradient of each row depends on all the others."""
    table = model.table.weight
    return next_word_loss(model, **batch) + (table @ (table.T @ table)).square().mean() / 1e3


def under_autocast(model, **batch):
    with torch.autocast("cpu", torch.bfloat16):
        return next_word_loss(model, **batch)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("loss", [smoothed, with_z_loss, regularised, under_autocast])
def test_updates_in_pieces_are_eagers_for_any_loss(loss, is_tied):
    model, batches = TinyWords(words=128, is_tied=is_tied), word_batches(words=128)
    reference = copy.deepcopy(model)
    with only_tier("mixed weights"), small_weights_in_pieces():
        train = snugfit.train_step(model, SGD(model.parameters()), kwargs=batches[0], forward=loss, backend="eager")
    tolerance = 2e-2 if loss is under_autocast else 1e-4
    oracle.assert_same_steps(train, model, reference, SGD(reference.parameters()), batches, loss, tolerance=tolerance)
    is_in_pieces = f"{'table' if is_tied else 'head'}.weight in" in train.plan.details["gradients"]
    assert is_in_pieces or loss is regularised


def compiled_in_pieces(model, batch):
    with only_tier("mixed weights"), small_weights_in_pieces():
        return snugfit.compile(model, kwargs=batch, forward=next_word_loss, optimizer=SGD, backend="eager")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
def test_the_smallest_plan_of_compile_has_no_second_copy_of_a_tied_table(dtype, tolerance):
    model, batch = TinyWords(words=4096, is_tied=True).to(dtype), word_batches(words=4096, rows=2)[0]
    reference, options = copy.deepcopy(model), {"forward": next_word_loss, "optimizer": SGD, "backend": "eager"}
    with small_weights_in_pieces():
        step = oracle.compile_tight(model, (), batch, **options)
    for _ in range(2):
        oracle.assert_same_backward(step, reference, forward=next_word_loss, tolerance=tolerance, **batch)
    weights = oracle.resident_bytes(model, {})
    assert oracle.measured_peak(step, SGD, batch, micro_batches=2) <= step.plan.peak_memory
    assert step.plan.peak_memory < 2 * weights + model.table.weight.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradients_are_added_in_pieces_on_the_default_back_end(device):
    model = TinyWords(words=512, is_tied=True).to(device)
    batch = {name: each.to(device) for name, each in word_batches(words=512)[0].items()}
    reference = copy.deepcopy(model)
    with only_tier("mixed weights"), small_weights_in_pieces(), fusing_small_segments():
        step = snugfit.compile(model, kwargs=batch, forward=next_word_loss, optimizer=SGD)
    for _ in range(2):
        oracle.assert_same_backward(step, reference, forward=next_word_loss, tolerance=1e-3, **batch)
    assert step.plan.backend == "inductor"
    assert "table.weight in" in step.plan.details["gradients"]


def test_autograd_still_decides_where_such_a_gradient_goes():
    model, batch = TinyWords(is_tied=True), word_batches()[0]
    reference, step = copy.deepcopy(model), compiled_in_pieces(model, batch)
    oracle.assert_same_backward(step, reference, forward=next_word_loss, **batch)
    assert "table.weight in" in step.plan.details["gradients"]
    (found,) = torch.autograd.grad(step(**batch), model.table.weight)
    oracle.assert_close(found, reference.table.weight.grad)
    for each, loss in ((model, step(**batch)), (reference, next_word_loss(reference, **batch))):
        loss.backward(inputs=[each.head.bias])
    oracle.assert_same_gradients(model, reference)


def test_hooks_on_such_a_weight_see_what_they_would_in_eager():
    model, batch = TinyWords(is_tied=True), word_batches()[0]
    reference, step, seen = copy.deepcopy(model), compiled_in_pieces(model, batch), []
    for each in (model, reference):
        each.table.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
    for hooks in range(3):
        for each in (model, reference) if hooks == 2 else ():
            each.table.weight.register_hook(torch.tril)
        oracle.assert_same_backward(step, reference, forward=next_word_loss, **batch)
    assert len(seen) == 6
    torch.testing.assert_close(seen[::2], seen[1::2])
    assert len(step.plans) == 2
