"""Each optimizer's promise is held against the allocator's log of real steps."""

import copy
import functools
import random
import types
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

import snugfit
from snugfit.cost import meter
from tests.support import oracle

OPTIONS = {"forward": lambda model, x: model(x).square().mean(), "backend": "eager"}


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(192, 256), nn.Tanh(), nn.Linear(256, 128, bias=False))

    def configure_optimizers(self):
        named = dict(self.named_parameters())
        self.own = torch.optim.Adagrad([named.pop("0.weight")]), torch.optim.AdamW(named.values(), amsgrad=True)
        return list(self.own), [torch.optim.lr_scheduler.StepLR(self.own[0], 1)]


class Simple(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(self.direction(weight, self.state[weight]), alpha=0.01)


class ScheduleFree(Simple):
    is_training = False

    def train(self):
        self.is_training = True

    def direction(self, weight, state):
        assert self.is_training
        return weight - state.setdefault("z", weight.clone()).sub_(weight.grad)


class LateHistory(Simple):
    """It starts to keep gradients in its fifth step, and only those that are finite."""

    def direction(self, weight, state):
        state["step"] = state.get("step", torch.zeros(())) + 1
        if state["step"] >= 5 and weight.grad.isfinite().all():
            state.setdefault("history", deque(maxlen=4)).append(weight.grad.clone())
        return weight.grad


@functools.cache
def code_book():
    return torch.linspace(-1, 1, 256).tolist()


@torch.library.custom_op("snugfit_tests::quantised_momentum", mutates_args=["codes"])
def quantised_momentum(codes: torch.Tensor, gradient: torch.Tensor, book: torch.Tensor) -> None:
    codes.copy_(torch.bucketize(book[codes.long()].double() + gradient.double(), book.double()).clamp(max=255))


class EightBit(Simple):
    def direction(self, weight, state):
        if not state:
            state.update(codes=torch.zeros(weight.shape, dtype=torch.uint8), book=torch.tensor(code_book()))
        quantised_momentum(state["codes"], weight.grad, state["book"])
        return weight.grad


class ThroughNumPy(Simple):
    def direction(self, weight, state):
        if not state:
            state["sum"] = torch.zeros_like(weight)
        return state["sum"].add_(weight.grad, alpha=float(weight.grad.numpy().max()))


class MasterWeights(torch.optim.AdamW):
    def __init__(self, parameters):
        self.weights = list(parameters)
        super().__init__([each.detach().double().requires_grad_() for each in self.weights])

    @torch.no_grad()
    def step(self):
        masters = self.param_groups[0]["params"]
        for master, weight in zip(masters, self.weights, strict=True):
            master.grad = torch.empty_like(master) if master.grad is None else master.grad
            master.grad.copy_(weight.grad)
        super().step()
        torch._foreach_copy_(self.weights, masters)


class Preconditioned(Simple):
    """On a mesh, each rank has all of its matrix."""

    def direction(self, weight, state):
        if weight.ndim == 1:
            return weight.grad
        state["left"] = oracle.whole(weight.grad) @ oracle.whole(weight.grad).T
        return weight.grad * state["left"].trace().item()


def trained(run, model, optimizers, x, steps):
    def closure():
        model.zero_grad()
        loss = run(x.normal_())
        loss.backward()
        return loss

    for optimizer in optimizers:
        getattr(optimizer, "train", lambda: None)()
    for _ in range(steps):
        closure()
        run(x).backward()
        for optimizer in optimizers:
            optimizer.step(*[closure] * isinstance(optimizer, torch.optim.LBFGS))


def assert_fits(step, make, x, steps, least=0.9):
    peak = oracle.resident_bytes(step, {"x": x}) + meter.rise(lambda: trained(step, step, make(), x, steps))
    assert least * step.plan.peak_memory <= peak <= step.plan.peak_memory


def state_of(model, optimizer):
    return snugfit.plan(model, (torch.ones(2, 192),), optimizer=optimizer).peak_by_kind["optimizer state"]


def test_each_way_to_name_the_optimizers_counts_the_same_state():
    model = Net()
    first = {id(model[0].weight)}

    def by_identity(parameters):
        adagrad = torch.optim.Adagrad(each for each in parameters if id(each) in first)
        return adagrad, torch.optim.AdamW((each for each in parameters if id(each) not in first), amsgrad=True)

    expected = model[0].weight.nbytes + 3 * (model[0].bias.nbytes + model[2].weight.nbytes) + 3 * 4
    assert state_of(model, lambda _: model.configure_optimizers()) == expected
    assert not hasattr(model, "own")
    assert state_of(model, by_identity) == expected
    assert state_of(model, lambda each: [{"optimizer": one, "frequency": 1} for one in by_identity(each)]) == expected
    assert state_of(model, model.configure_optimizers()) == expected
    assert state_of(model, lambda _: model.own) == expected


def test_live_optimizers_and_the_weights_are_left_as_they_were():
    model, x, calls = Net(), torch.randn(2, 192), []
    optimizers, _ = model.configure_optimizers()
    optimizers[1].register_step_post_hook(lambda *_: calls.append(1))
    trained(functools.partial(OPTIONS["forward"], model), model, optimizers, x, steps=1)

    def everything():
        states = [each.state_dict()["state"] for each in optimizers]
        return [model.state_dict(), [each.grad for each in model.parameters()], states, calls, torch.get_rng_state()]

    before = copy.deepcopy(everything())
    assert state_of(model, optimizers) == state_of(Net(), lambda _: model.own) - sum(
        2 * each.nbytes for each in model.parameters()
    ), "another model's optimizers also bring its weights and their gradients"
    torch.set_rng_state(before[-1])
    state_of(model, [*optimizers, torch.optim.Adafactor(model.parameters())])
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (functools.partial(torch.optim.LBFGS, lr=0.1, history_size=3, max_iter=4), 6),
        pytest.param(
            functools.partial(torch.optim.LBFGS, history_size=2, max_iter=4, line_search_fn="strong_wolfe"),
            12,
            marks=pytest.mark.slow,
        ),
        (ScheduleFree, 2),
        (LateHistory, 10),
        (EightBit, 2),
        (ThroughNumPy, 2),
        (MasterWeights, 2),
    ],
    ids=["l-bfgs", "line search", "schedule-free", "late history", "8-bit", "numpy", "master weights"],
)
def test_an_unusual_optimizer_is_sized_whether_it_is_made_or_live(make, steps):
    model, x = Net(), torch.randn(2, 192)
    code_book.cache_clear()
    step = snugfit.compile(model, (x,), optimizer=make, **OPTIONS)
    assert code_book() == code_book.__wrapped__()
    live = []
    assert_fits(step, lambda: live.append(make(model.parameters())) or live, x, steps, least=0.75)
    again = snugfit.compile(model, (x,), optimizer=live, **OPTIONS)
    assert again.plan.peak_memory == pytest.approx(step.plan.peak_memory, rel=0.1)


class Standardised(torch.optim.SGD):
    """On a mesh, `std` and `dot` gather their operands."""

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(weight.grad / (weight.grad.std() + weight.flatten().dot(weight.grad.flatten()).abs()))


def sharded(mesh):
    x, options = torch.randn(2, 192), {"mesh": mesh, "pin": {"*": Shard(0)}, **OPTIONS}
    model = Net()
    live, _ = model.configure_optimizers()
    trained(functools.partial(OPTIONS["forward"], model), model, live, x, steps=1)
    step = snugfit.compile(model, (x,), optimizer=live, **options)
    step(torch.randn(5, 192)).backward()  # a second plan finds the weights and the state sharded
    held = [value for one in live for state in one.state.values() for value in state.values()]
    expected = sum(getattr(each, "to_local", each.detach)().nbytes for each in held)
    assert [plan.peak_by_kind["optimizer state"] for plan in step.plans] == [expected] * 2

    model = Net()
    step = snugfit.compile(model, (x,), optimizer=Preconditioned, **options)
    assert step.plan.peak_by_kind["optimizer state"] == 4 * (256**2 + 128**2)
    assert_fits(step, lambda: [Preconditioned(model.parameters())], x, steps=2, least=0.4)

    model = Net()
    step = snugfit.compile(model, (x,), optimizer=Standardised, **options)
    assert_fits(step, lambda: [Standardised(model.parameters())], x, steps=1, least=0.2)


def test_on_a_mesh_only_the_state_that_is_sharded_is_counted_so(two_ranks):
    two_ranks(sharded)


def test_what_cannot_be_sized_is_never_taken_for_nothing():
    class Idle(Simple):
        def step(self):
            pass

    with pytest.raises(TypeError, match="returned dict, which has no optimizer"):
        state_of(Net(), lambda parameters: {"params": parameters})
    with pytest.raises(TypeError, match="not list"):
        state_of(Net(), [])
    with pytest.raises(snugfit.PlanError, match="SparseAdam does not support dense gradients"):
        state_of(Net(), torch.optim.SparseAdam)
    with pytest.warns(UserWarning, match="changed no weight"):
        state_of(Net(), Idle)


def test_a_lazy_model_is_sized_for_a_gpu_without_being_built():
    def peak(model, foreach=None):
        optimizer, cluster = torch.optim.AdamW(model.parameters(), foreach=foreach), snugfit.Cluster((), "H100")
        return snugfit.plan(model, (torch.ones(2, 192),), cluster=cluster, optimizer=optimizer).peak_memory

    with snugfit.LazyInitContext():
        model = Net()
    assert peak(model) == peak(Net(), foreach=True) != peak(Net(), foreach=False)
    assert all(map(snugfit.lazy.is_lazy, model.parameters()))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "make",
    [
        functools.partial(torch.optim.AdamW, fused=True),
        functools.partial(torch.optim.LBFGS, lr=0.1, history_size=2, max_iter=3),
        LateHistory,
    ],
    ids=["fused", "l-bfgs", "late history"],
)
def test_on_cuda_the_state_of_a_live_optimizer_is_counted(make):
    model, x = Net().cuda(), torch.randn(2, 192, device="cuda")
    live = [make(model.parameters())]
    trained(functools.partial(OPTIONS["forward"], model), model, live, x, steps=1)
    step = snugfit.compile(model, (x,), optimizer=live, **OPTIONS)
    trained(step, model, live, x, steps=9)
    leaves = torch.utils._pytree.tree_leaves(list(live[0].state.values()))
    held = sum(each.nbytes for each in leaves if isinstance(each, torch.Tensor))
    assert 2 * model[0].weight.nbytes < held <= step.plan.peak_by_kind["optimizer state"] < 3 * held


@pytest.mark.parametrize("wrap", [functools.partial, lambda step: types.MethodType(lambda _: step(), step.__self__)])
@pytest.mark.parametrize("steps", [0, 1])
def test_a_wrapped_step_is_tried_on_the_copy(wrap, steps):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    trained(functools.partial(OPTIONS["forward"], model), model, [optimizer], torch.randn(2, 192), steps)
    expected, before = state_of(model, optimizer), copy.deepcopy(optimizer.state_dict()["state"])
    optimizer.step = wrap(optimizer.step)
    assert state_of(model, optimizer) == expected
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)


KEPT = None


def test_an_optimizer_that_a_function_keeps_does_not_outlive_the_trial():
    model, box = Net(), {}

    @functools.cache
    def cached():
        return torch.optim.Adagrad(model.parameters())

    def make(_):
        global KEPT
        KEPT = box.setdefault("optimizer", cached())
        return KEPT

    assert state_of(model, make) == state_of(model, torch.optim.Adagrad)
    assert (KEPT, box, cached.cache_info().currsize) == (None, {}, 0)


def test_what_a_step_changes_beside_the_optimizer_is_put_back():
    model, generator, log = Net(), torch.Generator(), []
    average = torch.optim.swa_utils.AveragedModel(model)

    class Noisy(Simple):
        calls = 0

        def direction(self, weight, state):
            Noisy.calls += 1
            log.append(weight.grad.norm().item() * random.random() * np.random.rand())
            return torch.randn(weight.shape, generator=generator)

        def step(self):
            super().step()
            average.update_parameters(model)

    def everything():
        generators = generator.get_state(), random.getstate()[1], np.random.get_state()[1:3]
        return [average.state_dict(), generators, log, Noisy.calls]

    before = copy.deepcopy(everything())
    state_of(model, Noisy(model.parameters()))
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)


def test_an_optimizer_whose_own_schedule_ends_is_sized():
    class Scheduled:
        def __init__(self, parameters):
            self.inner = torch.optim.Adam(parameters)
            self.schedule = torch.optim.lr_scheduler.OneCycleLR(self.inner, 0.1, total_steps=4)
            self.param_groups = self.inner.param_groups

        def step(self):
            self.inner.step()
            self.schedule.step()

    assert state_of(Net(), Scheduled) == state_of(Net(), torch.optim.Adam)
