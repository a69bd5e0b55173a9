import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import snugfit
from snugfit.cost import meter
from tests.support import oracle

ROWS, LENGTH, WORDS = 6, 50, 3000
LOGITS = ROWS * LENGTH * WORDS * 4


def flat(logits, labels, **options):
    return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), **options)


def by_hand(logits, labels):
    picked = logits.gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1)
    return ((logits.logsumexp(-1) - picked) * (labels >= 0)).sum() / (labels >= 0).sum()


def clipped_gradient(logits, labels):
    logits.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    return flat(logits, labels)


WEIGHTS = torch.linspace(0.5, 2, WORDS)
# Whether backward can run inside the forward loop, or needs a loop of its own.
LOSSES = {
    "mean": (flat, 1),
    "sum": (lambda logits, labels: flat(logits, labels, reduction="sum"), 1),
    "weighted": (lambda logits, labels: flat(logits, labels, weight=WEIGHTS), 1),
    "smoothed": (lambda logits, labels: flat(logits, labels, label_smoothing=0.1), 1),
    "capped": (lambda logits, labels: flat(3 * (logits / 3).tanh(), labels), 1),
    "shifted": (lambda logits, labels: flat(logits[:, :-1], labels[:, 1:]), 1),
    "by hand": (by_hand, 1),
    "not linear in the rows": (lambda logits, labels: flat(logits, labels, reduction="none").square().mean().sqrt(), 2),
    "not linear in the gradient": (clipped_gradient, 2),
}


def language_model(dtype=torch.float32):
    model = nn.Sequential(nn.Embedding(WORDS, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, WORDS)).to(dtype)
    return model, copy.deepcopy(model)


def text(rows=ROWS, length=LENGTH):
    labels = torch.randint(WORDS, (rows, length))
    return torch.randint(WORDS, (rows, length)), labels.masked_fill(torch.rand(rows, length) < 0.2, -100)


@pytest.mark.parametrize("name", LOSSES)
def test_the_logits_never_exist_whole(name):
    (model, reference), (loss, loops) = language_model(), LOSSES[name]

    def forward(model, ids, labels):
        return loss(model(ids), labels)

    step = oracle.compile_tight(model, text(), forward=forward, backend="eager")
    assert step.plan.code.partition("def accumulating")[0].count(" in chunks(") == loops
    for batch in (text(), text(5, 33), text(2, 3)):
        (2.5 * step(*batch)).backward()
        (2.5 * forward(reference, *batch)).backward()
        oracle.assert_same_gradients(step, reference)
    assert meter.rise(lambda: step(*text()).backward()) < LOGITS


@pytest.mark.parametrize(("dtype", "loops"), [(torch.bfloat16, 1), (torch.float16, 2)])
def test_half_precision_is_chunked_and_float16_waits_for_its_loss_scale(dtype, loops):
    (model, reference), batch = language_model(dtype), text()
    step = oracle.compile_tight(model, batch, forward=lambda m, ids, labels: flat(m(ids), labels), backend="eager")
    assert step.plan.code.partition("def accumulating")[0].count(" in chunks(") == loops
    (1024 * step(*batch)).backward()
    (1024 * flat(reference(batch[0]), batch[1])).backward()
    oracle.assert_same_gradients(step, reference, tolerance=3e-2)  # a few roundings to 8 bits


def test_a_metric_beside_the_loss_is_chunked_with_it():
    def forward(model, ids, labels):
        logits = model(ids)
        return {"loss": flat(logits, labels), "guesses": logits.argmax(-1)}

    (model, reference), batch = language_model(), text()
    step = snugfit.compile(model, batch, memory=LOGITS, forward=forward, backend="eager")
    torch.testing.assert_close(step(*batch), forward(reference, *batch))
    with torch.no_grad():
        torch.testing.assert_close(step(*batch), forward(reference, *batch))


def test_a_loss_that_couples_its_rows_is_not_chunked():
    def forward(model, ids, _labels):
        return model(ids).flatten(0, 1).log_softmax(0)[:, 0].mean()

    (model, reference), batch = language_model(), text()
    step = oracle.compile_tight(model, batch, forward=forward, backend="eager")
    assert "chunks(" not in step.plan.code
    oracle.assert_same_backward(step, reference, *batch, forward=forward)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_odd_labels_behave_as_in_eager(backend):
    (model, _), (ids, labels) = language_model(), text()
    step = snugfit.compile(model, (ids, labels), memory=LOGITS, forward=lambda m, i, y: flat(m(i), y), backend=backend)
    with pytest.raises(IndexError):
        step(ids, labels.clamp(min=WORDS))
    loss = step(ids, torch.full_like(labels, -100))
    loss.backward()
    assert loss.isnan()
    assert all(parameter.grad.eq(0).all() for parameter in model.parameters())
