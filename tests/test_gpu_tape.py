"""On CUDA the model's Python runs on every call too, and waits for the device only where it reads a value."""

import inspect
import traceback

import numpy as np
import pytest
import torch
from torch import nn

import snugfit
from tests import mockgpu
from tests.support import models
from tests.support.scenarios import LayerDrop, Scenario, assert_trains_like_eager, mean_sine

pytestmark = pytest.mark.gpu
on_the_mock = pytest.mark.skipif(not mockgpu.is_running(), reason="only the mock counts waits")


def on_gpu(forward=mean_sine, model=None, **rest):
    model = model or models.mlp(4, 8, 4, between=nn.Tanh)
    return Scenario(forward, model.cuda(), [{"x": torch.randn(6, 4).cuda()} for _ in range(5)], **rest)


def compiled(forward):
    """After a first step, in which libraries set themselves up."""
    scenario = on_gpu(forward)
    x = scenario.batches[0]["x"]
    step = snugfit.compile(scenario.model, (x,), forward=forward, backend="eager")
    step(x).backward()
    return step, x


def with_waits(work):
    before = mockgpu.counter("syncs")
    return work(), mockgpu.counter("syncs") - before


def bounded(model, x):
    y = model(x)
    assert (x.abs() < 100).all(), "too large"
    return y.sin().mean()


def test_an_assertion_raises_at_the_users_line_when_backward_ends():
    step, x = compiled(bounded)
    loss = step(x * 1e6)
    with pytest.raises(AssertionError, match="too large") as error:
        loss.backward()
    lines = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.tb)]
    assert (__file__, inspect.getsourcelines(bounded)[1] + 2) in lines
    step(x).backward()


def test_an_assertion_whose_backward_never_comes_raises_in_the_next_call():
    step, x = compiled(bounded)
    step(x * 1e6)
    with pytest.raises(AssertionError, match="too large"):
        step(x)
    step(x).backward()


def test_without_gradients_an_assertion_raises_in_its_own_call():
    step, x = compiled(bounded)
    with torch.no_grad(), pytest.raises(AssertionError, match="too large"):
        step(x * 1e6)


@on_the_mock
def test_an_assertion_waits_for_the_device_only_after_backward():
    step, x = compiled(bounded)
    loss, in_forward = with_waits(lambda: step(x))
    assert (in_forward, with_waits(loss.backward)[1]) == (0, 1)


@on_the_mock
def test_a_step_with_dropout_and_a_changing_number_never_waits_for_the_device():
    weights = [1.0]
    step, x = compiled(lambda model, x: weights[-1] * nn.functional.dropout(model(x), 0.1).mean())
    weights.append(0.5)
    step(x).backward()
    weights.append(0.25)
    assert with_waits(lambda: step(x).backward())[1] == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_changing_number_costs_one_plan(dtype):
    weights = []

    def forward(model, x):
        return (model(x).to(dtype) * weights[-1]).float().sin().mean()

    step = assert_trains_like_eager(lambda: on_gpu(forward, before_step=lambda number: weights.append(0.9**number)))
    assert len(step.plans) == 2


MASKS = {
    "moved": lambda mask: torch.from_numpy(mask).to("cuda"),
    "made on the device": lambda mask: torch.tensor(mask, device="cuda"),
    "pinned": lambda mask: torch.from_numpy(mask).pin_memory().cuda(non_blocking=True),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_from_numpy_costs_no_plan(name):
    def forward(model, x):
        return model(x).masked_fill(MASKS[name](np.random.rand(6, 4) < 0.5), 0).sin().mean()

    assert len(assert_trains_like_eager(lambda: on_gpu(forward)).plans) == 1


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_layerdrop_with_dropout_draws_eagers_numbers(device):
    def set_up():
        model = LayerDrop(lambda _: torch.rand([], device=device) < 0.3, dropout=0.5)
        return on_gpu(model=model, observe=lambda: (model.ran, torch.cuda.get_rng_state()))

    assert_trains_like_eager(set_up)


def test_forward_may_fork_and_seed_the_generator():
    def forward(model, x):
        y = nn.functional.dropout(model(x))
        with torch.random.fork_rng(devices=[0]):
            torch.cuda.manual_seed(3)
            y = y + torch.randn_like(y)
        return nn.functional.dropout(y).sin().mean()

    assert_trains_like_eager(lambda: on_gpu(forward, observe=torch.cuda.get_rng_state))


def test_kept_activations_and_gradients_are_real():
    kept = {}

    def forward(model, x):
        y = model(x)
        kept.update(on_the_device=y.detach(), on_the_host=y.detach().cpu())
        y.register_hook(lambda gradient: kept.update(gradient=gradient))
        return y.sin().mean()

    assert_trains_like_eager(lambda: on_gpu(forward, observe=lambda: dict(sorted(kept.items()))))


READS = {
    "a number": lambda y, x: y / x.abs().max().item(),
    "a branch": lambda y, x: y.cos() if x[0, 0] > 0 else y,
    "a count": lambda y, x: y.index_select(0, (x[:, 0] > -0.5).nonzero()[:, 0]),
    "an array": lambda y, x: y * float(x.cpu().numpy().max()),
}


@pytest.mark.parametrize("name", READS)
def test_python_reads_an_input(name):
    assert_trains_like_eager(lambda: on_gpu(lambda model, x: READS[name](model(x), x).sin().mean()))


def test_a_custom_backward_reads_its_settings_on_each_call():
    strengths = []

    class Reversal(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda")
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.tanh()

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, gradient):
            return -strengths[-1] * gradient * ctx.saved_tensors[0].cos()

    def forward(model, x):
        return Reversal.apply(model(x)).sin().mean()

    assert_trains_like_eager(lambda: on_gpu(forward, before_step=lambda number: strengths.append(0.5**number)))


def read_draw_and_assert(mesh):
    def forward(model, x):
        return bounded(model, x) * torch.rand([]).item() / x.abs().max().item()

    assert_trains_like_eager(lambda: on_gpu(forward), mesh=mesh)


def test_python_reads_the_global_batch_and_rank_0s_draws_on_two_gpus(two_gpus):
    two_gpus(read_draw_and_assert)
