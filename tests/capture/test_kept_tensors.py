"""A tensor that a hook or a module keeps is a real one after the call, and the budget counts it."""

import copy
import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import snugfit
from tests.support import models, oracle, zoo
from tests.support.scenarios import Scenario, assert_trains_like_eager, mean_sine

KEPT = {
    "detached": lambda output: output.detach(),
    "with its history": lambda output: output,
    "statistics": lambda output: {"mean": output.mean().detach(), "dead": (output <= 0).sum()},
    "a view": lambda output: output.detach()[0, ::2],
    "a copy on the CPU": lambda output: output.detach().cpu().clone(),
}


def logging_activations(kept, rows=6):
    log = []
    scenario = Scenario(batches=[{"x": torch.randn(rows - less, 4)} for less in (0, 0, 2)], observe=lambda: log)
    for layer in scenario.model:
        layer.register_forward_hook(lambda _module, _args, output: log.append(KEPT[kept](output)))
    return scenario


@pytest.mark.parametrize("kept", KEPT)
def test_a_hook_logs_activations_and_later_steps_leave_them_alone(kept):
    assert len(assert_trains_like_eager(lambda: logging_activations(kept), tight=True).plans) == 1


def test_a_hook_logs_activations_from_inside_fused_kernels():
    assert_trains_like_eager(lambda: logging_activations("detached", rows=4096), backend=None)


def test_a_kept_tensor_is_real_before_backward_and_without_gradients():
    model, x, kept = models.mlp(4, 8, 4), torch.randn(3, 4), []
    expected = model[0](x).detach()
    model[0].register_forward_hook(lambda _module, _args, output: kept.append(output.detach()))
    step = snugfit.compile(model, (x,), backend="eager")
    assert kept == []
    for grad_enabled in (True, False):
        with torch.set_grad_enabled(grad_enabled):
            step(x)
        assert type(kept[-1]) is torch.Tensor
        oracle.assert_close(torch.from_numpy(kept.pop().numpy()), expected)


def test_a_kept_tensor_shows_a_later_change_in_place():
    def set_up():
        kept, model = {}, models.mlp(4, 8, 4, between=functools.partial(nn.ReLU, inplace=True))
        model[0].register_forward_hook(lambda _module, _args, output: kept.update(hidden=output.detach()))
        return Scenario(model=model, observe=lambda: kept)

    assert_trains_like_eager(set_up)


def test_a_hook_that_logs_only_some_steps_costs_one_more_plan():
    def set_up():
        log, steps = [], []
        scenario = Scenario(before_step=steps.append, observe=lambda: log)
        scenario.model[0].register_forward_hook(lambda *call: log.append(call[2].detach()) if steps[-1] % 2 else None)
        return scenario

    assert len(assert_trains_like_eager(set_up).plans) <= 2


def test_a_loss_that_a_module_keeps_can_be_added_outside():
    class Balanced(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            self.penalty = y.softmax(-1).mean(0).square().sum()
            return y

    model, x = nn.Sequential(Balanced(4, 8), nn.Linear(8, 4)), torch.randn(6, 4)
    reference, step = copy.deepcopy(model), snugfit.compile(model, (x,), backend="eager")
    for _ in range(2):
        for run, owner in ((step, model), (reference, reference)):
            (mean_sine(run, x) + 3 * owner[0].penalty).backward()
        oracle.assert_same_gradients(step, reference)


def test_gradients_that_hooks_and_custom_backwards_keep_are_real_after_backward():
    def set_up():
        kept = {}

        class Watched(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.clone()

            @staticmethod
            def backward(ctx, gradient):
                kept["custom backward"] = gradient.norm()
                return gradient

        def forward(model, x):
            hidden = model[0](x)
            hidden.register_hook(lambda gradient: kept.update(tensor_hook=gradient))
            return mean_sine(model[2], Watched.apply(hidden.tanh()))

        scenario = Scenario(forward, observe=lambda: dict(sorted(kept.items())))
        scenario.model[2].register_full_backward_hook(lambda _module, _ins, outs: kept.update(module_hook=outs[0]))
        return scenario

    assert len(assert_trains_like_eager(set_up).plans) == 1


def test_a_state_is_carried_from_one_call_to_the_next():
    class Recurrent(nn.Linear):
        state = None

        def forward(self, x):
            y = super().forward(x if self.state is None else x + self.state).tanh()
            self.state = y.detach()
            return y

    assert len(assert_trains_like_eager(lambda: Scenario(model=Recurrent(4, 4))).plans) <= 2


def test_forward_may_fill_a_container_that_it_is_given():
    def forward(model, x, features):
        features["hidden"] = model[0](x)
        return model[2](features["hidden"])

    model, x = models.mlp(4, 8, 4), torch.randn(3, 4)
    step = snugfit.compile(model, (x, {}), forward=forward, backend="eager")
    step(x, features := {})
    oracle.assert_close(features["hidden"], model[0](x))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [lambda layer: prune.l1_unstructured(layer, "weight", 0.5), nn.utils.weight_norm, nn.utils.spectral_norm],
    ids=["prune", "weight_norm", "spectral_norm"],
)
def test_a_hook_may_compute_the_weight_before_each_call(wrap):
    def set_up():
        model = models.mlp(4, 8, 4)
        wrap(model[0])
        return Scenario(model=model, observe=lambda: model[0].weight)

    assert len(assert_trains_like_eager(set_up).plans) == 1


def test_pruning_may_go_further_between_steps():
    def set_up():
        model = models.mlp(4, 8, 4)
        prune.identity(model[0], "weight")
        return Scenario(model=model, before_step=lambda n: n and prune.l1_unstructured(model[0], "weight", 3))

    assert len(assert_trains_like_eager(set_up).plans) <= 2


class Rotary(nn.Linear):
    """Makes its table on first use, and again for a longer input."""

    def __init__(self, in_a_buffer):
        super().__init__(4, 4)
        self.fills = 0
        if in_a_buffer:
            self.register_buffer("table", None, persistent=False)
        else:
            self.table = None

    def forward(self, x):
        if self.table is None or len(self.table) < len(x):
            self.fills += 1
            self.table = torch.outer(torch.arange(len(x)), 0.5 ** torch.arange(4)).cos()
        return super().forward(x) * self.table[: len(x)]


@pytest.mark.parametrize("in_a_buffer", [False, True], ids=["attribute", "buffer"])
@pytest.mark.parametrize(
    ("lengths", "most_plans"), [([8, 8, 5, 7, 3, 8], 2), ([6, 6, 9, 9, 4, 7], 4)], ids=["filled once", "grows"]
)
def test_a_cache_is_filled_on_first_use(in_a_buffer, lengths, most_plans):
    def set_up():
        model, batches = Rotary(in_a_buffer), [{"x": torch.randn(length, 4)} for length in lengths]
        return Scenario(model=model, batches=batches, observe=lambda: (model.fills, model.table))

    assert len(assert_trains_like_eager(set_up).plans) <= most_plans


def test_noise_that_is_scaled_by_the_length_needs_few_plans():
    def neftune(_module, _args, output):
        bound = 5 / torch.sqrt(torch.tensor(output.size(1) * output.size(2)))
        return output + torch.zeros_like(output).uniform_(-bound, bound)

    def set_up():
        model = nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 4))
        model[0].register_forward_hook(neftune)
        return Scenario(model=model, batches=[{"x": torch.randint(20, (2, length))} for length in range(16, 4, -1)])

    assert len(assert_trains_like_eager(set_up).plans) <= 2


def test_kept_tensors_are_counted_in_the_budget():
    model, batch, kept = models.mlp(*[32] * 9), {"x": torch.randn(1024, 32)}, {}
    options = {"forward": mean_sine, "optimizer": zoo.SGD, "backend": "eager"}
    without = oracle.minimum(model, (), batch, **options)
    for layer in model:
        layer.register_forward_hook(lambda module, _args, output: kept.update({module: output.detach()}))
    step = oracle.compile_tight(model, (), batch, **options)
    peak = oracle.measured_peak(step, zoo.SGD, batch, micro_batches=2)
    assert without < sum(tensor.nbytes for tensor in kept.values()) < peak <= step.plan.peak_memory <= step.plan.budget


def test_a_tensor_that_a_hook_lets_go_is_freed():
    model, x, kept = models.mlp(4, 8, 4), torch.randn(3, 4), []
    model[0].register_forward_hook(lambda _module, _args, output: kept.append(output.detach()))
    step = snugfit.compile(model, (x,), forward=mean_sine, backend="eager")
    for _ in range(2):
        step(x).backward()
        memory = weakref.ref(kept.pop().untyped_storage())
        gc.collect()
        assert memory() is None
