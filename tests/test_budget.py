"""The first and third promises: it fits, and more memory is never slower."""

import copy
import functools
import gc
from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn

import snugfit
from snugfit.cost import meter
from snugfit.search import selection
from tests.support import models, oracle
from tests.support.zoo import ZOO, cross_entropy, own_loss

ADAMW = torch.optim.AdamW


def llama(layers, words=256, width=64):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": layers}
    config = hf.LlamaConfig(vocab_size=words, hidden_size=width, intermediate_size=2 * width, **heads, use_cache=False)
    return hf.LlamaForCausalLM(config)


def text(rows, length, words=256):
    ids = torch.randint(words, (rows, length))
    return {"input_ids": ids, "labels": ids.clone()}


def assert_keeps_its_promise(step, optimizer, batch):
    peaks = [oracle.measured_peak(step, optimizer, batch, micro_batches) for micro_batches in (1, 2)]
    assert 0.95 * step.plan.peak_memory <= max(peaks) <= step.plan.peak_memory <= step.plan.budget, (
        peaks,
        str(step.plan),
    )


@pytest.mark.slow
def test_a_deep_llama_fits_ten_budgets_and_never_gets_slower():
    """The search holds `step_time` to its own lower bounds, so each schedule's simulated time is checked too."""
    model, batch, options = llama(6), text(4, 96), {"forward": own_loss, "backend": "eager"}
    plans, select, selections = [], selection.select, []
    noting = mock.patch.object(selection, "select", lambda *args: selections.append(select(*args)) or selections[-1])
    with oracle.capturing_once():
        for budget in oracle.budgets(model, (), batch, count=10, **options):
            with noting:
                step = snugfit.compile(model, (), batch, memory=budget, **options)
            assert_keeps_its_promise(step, ADAMW, batch)
            plans.append(step.plan)
    simulated = ([sum(choice.timeline.seconds) for choice in each.choices] for each in selections)
    for times in ([plan.step_time for plan in plans], *zip(*simulated, strict=True)):
        assert list(times) == sorted(times, reverse=True)
    assert len({plan.step_time for plan in plans}) >= 8
    assert plans[0].peak_memory < plans[-1].peak_memory / 2


@pytest.mark.parametrize("name", ["gpt2", "resnet"])
@pytest.mark.slow
def test_inductors_kernels_keep_the_promise_and_the_training(name):
    entry = ZOO[name]
    model, batch = entry.model(dropout=False), entry.batch(16, 48)
    reference = copy.deepcopy(model)
    step = oracle.compile_tight(model, (), batch, forward=own_loss)
    assert step.plan.backend == "inductor"
    assert "def fused_" in step.plan.code
    for inputs in (batch, entry.batch(5, 19)):
        oracle.assert_same_backward(step, reference, forward=own_loss, tolerance=1e-3, **inputs)
    oracle.assert_same_state(step, reference)
    assert len(step.plans) == 1
    assert_keeps_its_promise(step, ADAMW, batch)


def test_compiling_a_large_vocabulary_fits_too():
    batch, kept = text(8, 128, 50_000), {}
    logits = 8 * 128 * 50_000 * 4

    def construct_compile_and_train():
        model = llama(1, 50_000, 16)
        step = kept["step"] = snugfit.compile(model, (), batch, memory=logits // 4, forward=own_loss, backend="eager")
        optimizer = ADAMW(model.parameters())
        for _ in range(2):
            step(**batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert meter.rise(construct_compile_and_train) <= kept["step"].plan.peak_memory <= logits // 4


def wide_mlp_fits(mesh, foreach):
    model, optimizer = models.mlp(512, 1024, 512, 5), functools.partial(torch.optim.Adam, foreach=foreach)
    batch = {"x": torch.randn(4, 512), "y": torch.randint(5, (4,))}
    step = oracle.compile_tight(
        model, (), batch, forward=cross_entropy, optimizer=optimizer, backend="eager", mesh=mesh
    )
    assert_keeps_its_promise(step, optimizer, batch)
    return step.plan.peak_memory


@pytest.mark.slow
def test_the_optimizers_step_fits_on_two_ranks(two_ranks):
    (looped, _), (batched, _) = two_ranks(wide_mlp_fits, False), two_ranks(wide_mlp_fits, True)
    assert max(looped, batched) < wide_mlp_fits(None, False)


@pytest.mark.parametrize(
    "optimizer",
    [
        functools.partial(ADAMW, foreach=True),
        functools.partial(ADAMW, fused=True),
        functools.partial(torch.optim.SGD, momentum=0.9),
        torch.optim.Adafactor,
    ],
)
def test_each_optimizer_is_sized(optimizer):
    model, batch = models.mlp(256, 512, 256, 5), {"x": torch.randn(4, 256), "y": torch.randint(5, (4,))}
    step = snugfit.compile(model, (), batch, forward=cross_entropy, optimizer=optimizer, backend="eager")
    assert_keeps_its_promise(step, optimizer, batch)


@pytest.mark.slow
def test_a_densenet_is_refused_fitted_or_left_alone():
    model, batch = (
        models.DenseNet(False, layers=6, growth=8),
        {"x": torch.randn(8, 3, 24, 24), "y": torch.randint(5, (8,))},
    )
    reference, options = copy.deepcopy(model), {"forward": cross_entropy, "backend": "eager"}
    with pytest.raises(snugfit.BudgetError, match=r"(?s)needs .* more than the 100.0 KiB.*models.py:\d+") as refusal:
        snugfit.compile(model, (), batch, memory="100KiB", **options)
    with pytest.raises(snugfit.BudgetError):
        snugfit.compile(model, (), batch, memory=refusal.value.minimum - 1, **options)

    tight = snugfit.compile(model, (), batch, memory=refusal.value.minimum, **options)
    assert tight.plan.recomputed > 0
    oracle.assert_same_backward(tight, reference, forward=cross_entropy, **batch)
    assert_keeps_its_promise(tight, ADAMW, batch)

    ample = snugfit.compile(model, (), batch, memory=oracle.AMPLE, **options)
    assert ample.plan.recomputed == 0
    assert "recomputed" not in ample.plan.code
    assert tight.plan.peak_memory < 0.8 * ample.plan.peak_memory


def test_a_refusal_points_at_forward_only_when_an_output_is_the_cause():
    model, batch = llama(1, 4000), text(4, 64, 4000)
    with pytest.raises(snugfit.BudgetError, match="pass forward="):
        snugfit.compile(model, (), batch, memory="1MB", backend="eager")
    with pytest.raises(snugfit.BudgetError, match="optimizer state") as refusal:
        snugfit.compile(model, (), batch, memory="1MB", forward=own_loss, backend="eager")
    assert "forward=" not in str(refusal.value)


@pytest.mark.slow
def test_a_call_without_gradients_uses_their_room():
    model, batch = llama(4, width=128), text(2, 64)
    step = oracle.compile_tight(model, (), batch, forward=own_loss, optimizer=torch.optim.SGD, backend="eager")
    assert "def accumulating_step" in step.plan.code
    assert_keeps_its_promise(step, torch.optim.SGD, batch)


@pytest.mark.slow
def test_a_backward_whose_call_had_to_make_room_is_refused_and_training_goes_on():
    model, batch, options = llama(2), text(4, 64), {"forward": own_loss, "backend": "eager"}
    step = oracle.compile_tight(model, (), batch, **options)
    first, second = step(**batch), step(**batch)
    for loss in (first, first + second):
        with pytest.raises(snugfit.BudgetError, match="freed to make room") as refusal:
            loss.backward()
    assert all(parameter.grad is None for parameter in model.parameters())
    second.backward()
    gc.disable()  # a forward whose result is dropped must give its memory back at once
    try:
        step(**batch)
        step(**batch).backward()
    finally:
        gc.enable()

    roomy = snugfit.compile(model, (), batch, memory=refusal.value.minimum, **options)
    state = 3 * sum(parameter.nbytes for parameter in model.parameters())  # gradients and moments
    rise = meter.rise(lambda: (roomy(**batch) + roomy(**batch)).backward())
    assert oracle.resident_bytes(model, batch) + state + rise <= refusal.value.minimum


def test_a_larger_batch_gets_a_plan_or_a_refusal():
    model, options = llama(1), {"forward": own_loss, "backend": "eager"}
    step = snugfit.compile(model, (), text(2, 16), memory=oracle.minimum(model, (), text(4, 32), **options), **options)
    step(**text(4, 32)).backward()
    with pytest.raises(snugfit.BudgetError):
        step(**text(32, 64))
    step(**text(3, 20)).backward()
    assert len(step.plans) == 2


@pytest.mark.parametrize(
    ("layer", "largest", "smaller"),
    [(nn.Conv1d(32, 32, 9), (1, 32, 700), (1, 32, 600)), (nn.Conv2d(32, 32, 3), (2, 32, 24, 24), (1, 32, 24, 24))],
)
def test_a_smaller_convolution_fits_though_its_kernel_needs_more(layer, largest, smaller):
    step = oracle.compile_tight(
        layer, (), {"x": torch.randn(largest)}, forward=lambda m, x: m(x).sum(), backend="eager"
    )
    batch = {"x": torch.randn(smaller)}
    step(**batch)
    assert oracle.measured_peak(step, ADAMW, batch, micro_batches=2) <= step.plan.peak_memory


def test_a_weight_frozen_later_still_counts_its_optimizer_state():
    model, x = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 2)), torch.randn(2, 256)
    step = snugfit.compile(model, (x,), backend="eager")
    model[0].requires_grad_(False)
    step(x)
    assert step.plans[1].peak_memory > 4 * model[0].weight.nbytes
