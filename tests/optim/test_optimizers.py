"""`train_step` steps the user's own optimizer, in as small parts as give its own result."""

import copy
import functools
import math

import pytest
import torch
from torch import nn, optim
from transformers.optimization import Adafactor

import snugfit
from snugfit.cost.optimizer import OptimizerProfile
from tests.support import oracle
from tests.support.forcing import only_tier, small_weights_in_pieces
from tests.support.matrix import cases
from tests.support.models import TinyWords, next_word_loss, word_batches


class Lion(optim.Optimizer):
    """It counts steps in its groups, binds its state anew, and assigns to `.data`."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            for weight in group["params"]:
                state = self.state[weight]
                state["mean"] = 0.9 * state.get("mean", 0) + 0.1 * weight.grad
                weight.data = weight - group["lr"] / math.sqrt(group["steps"]) * torch.tanh(50 * state["mean"])


class Lars(optim.SGD):
    """Each weight's step depends on its whole norm."""

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad.mul_(weight.norm() / weight.grad.norm())
        super().step()


class ClipsWhenLarge(optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 500.0)
        super().step()


class ByIndex(optim.SGD):
    @torch.no_grad()
    def step(self):
        for index, weight in enumerate(self.param_groups[0]["params"]):
            weight -= 0.1 / (index + 1) * weight.grad


class SkipsBadSteps(optim.SGD):
    def step(self):
        if all(weight.grad.isfinite().all() for weight in self.param_groups[0]["params"]):
            super().step()


class Lookahead(optim.SGD):
    """It keeps its slow weights beside its state, and uses them later than any trial runs."""

    def __init__(self, weights):
        super().__init__(weights, lr=0.1)
        self.steps, self.slow = 0, {each: each.detach().clone() for each in self.param_groups[0]["params"]}

    @torch.no_grad()
    def step(self):
        super().step()
        self.steps += 1
        for weight, slow in self.slow.items() if self.steps % 10 == 0 else ():
            weight.copy_(slow.lerp_(weight, 0.5))


class CountsBusySteps(optim.SGD):
    def step(self):
        (group,) = self.param_groups
        if any(weight.grad is not None for weight in group["params"]):
            group["steps"] = group.get("steps", 0) + 1
        super().step()


def muon_and_adamw(weights):
    weights = list(weights)
    matrices, rest = ([each for each in weights if (each.shape == (16, 16)) == kind] for kind in (True, False))
    return [optim.Muon(matrices, lr=0.01), ADAMW(rest)]


def grouped(weights):
    first, *rest = weights
    return ADAMW([{"params": rest, "weight_decay": 0.5}, {"params": [first], "lr": 0.03, "maximize": True}])


def bitsandbytes(weights):
    return pytest.importorskip("bitsandbytes").optim.AdamW8bit(weights, lr=0.01, eps=0.01, min_8bit_size=256)


def torchao(weights):
    return pytest.importorskip("torchao.optim").AdamW8bit(weights, lr=0.01, eps=0.01)


ADAMW = functools.partial(optim.AdamW, lr=0.01, eps=0.01)
# With the smallest part that each can be given.
OPTIMIZERS = {
    "sgd": (functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True), "rows"),
    "fused sgd": (functools.partial(optim.SGD, lr=0.1, momentum=0.9, fused=True), "rows"),
    "fused adamw": (functools.partial(ADAMW, fused=True), "rows"),
    "foreach adamw": (functools.partial(ADAMW, foreach=True, amsgrad=True), "rows"),
    "groups": (grouped, "rows"),
    "rmsprop": (functools.partial(optim.RMSprop, eps=0.01, centered=True, momentum=0.5), "rows"),
    "nadam": (functools.partial(optim.NAdam, eps=0.01), "rows"),
    "asgd": (optim.ASGD, "rows"),
    "by hand": (Lion, "rows"),
    "muon": (muon_and_adamw, "rows"),
    "adafactor": (optim.Adafactor, "weights"),
    "transformers' adafactor": (Adafactor, "weights"),
    "lars": (functools.partial(Lars, lr=0.01), "weights"),
    "bitsandbytes": (bitsandbytes, "weights"),
    "torchao": (torchao, "weights"),
    "global norm": (functools.partial(ClipsWhenLarge, lr=0.1), "all"),
    "by index": (ByIndex, "all"),
    "skipping": (SkipsBadSteps, "all"),
    "lookahead": (Lookahead, "all"),
}
OPTIONS = {"forward": next_word_loss, "backend": "eager", "memory": oracle.AMPLE}


def listed(optimizers):
    return optimizers if isinstance(optimizers, list) else [optimizers]


@pytest.mark.parametrize("name", cases(OPTIMIZERS, quick=["fused adamw", "groups", "by hand", "lars", "global norm"]))
def test_an_optimizer_gives_its_own_result_in_the_smallest_parts_that_it_can(name):
    (make, part), model, batches = OPTIMIZERS[name], TinyWords(words=256), word_batches(words=256)
    reference = copy.deepcopy(model)
    ours, theirs = make(model.parameters()), make(reference.parameters())
    with only_tier("mixed weights"), small_weights_in_pieces(), torch.compiler.set_stance("force_eager"):
        train = snugfit.train_step(model, ours, kwargs=batches[0], **OPTIONS)
        tolerance = 5e-3 if name in ("muon", "bitsandbytes", "torchao") else 1e-4  # they round to 16 or 8 bits
        oracle.assert_same_steps(train, model, reference, theirs, batches, next_word_loss, tolerance=tolerance)
    said = train.plan.details["gradients"]
    assert ("all are held" in said, "pieces" in said and "held" not in said) == (part == "all", part == "rows")
    for own, other in zip(listed(ours), listed(theirs), strict=True):
        assert own.state_dict()["param_groups"] == other.state_dict()["param_groups"]
        if name not in ("bitsandbytes", "torchao"):
            torch.testing.assert_close(own.state_dict()["state"], other.state_dict()["state"], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", cases(["groups", "foreach adamw", "by hand", "muon", "adafactor"], quick=["groups"]))
def test_the_smallest_plan_has_room_for_the_optimizers_work(name):
    model, batch = TinyWords(words=256), word_batches(words=256)[0]
    optimizers = listed(OPTIMIZERS[name][0](model.parameters()))
    with small_weights_in_pieces():
        train = oracle.smallest_train_step(model, optimizers, (), batch, forward=next_word_loss, backend="eager")
    assert oracle.measured_peak_of_steps(train, model, optimizers[0], batch) <= train.plan.peak_memory


def test_a_rate_of_zero_at_the_start_hides_nothing():
    model = TinyWords()
    assert not OptimizerProfile.of(ClipsWhenLarge(model.parameters(), lr=0.0), model).divisibility().by_weight


def test_a_norm_of_the_whole_weight_shows_in_16_bits_too():
    model = TinyWords(words=1024).bfloat16()
    assert OptimizerProfile.of(Lars(model.parameters(), lr=0.01), model).divisibility() == (True, frozenset())


@pytest.mark.parametrize("shape", [(50257, 768), (50257, 700)])
def test_state_that_may_be_quantised_is_not_cut_into_rows(shape):
    with snugfit.LazyInitContext():
        model = nn.Embedding(*shape)
    assert OptimizerProfile.of(torchao(model.parameters()), model).divisibility() == (True, frozenset())


def test_a_count_of_steps_advances_beside_a_weight_without_a_gradient():
    model, batch = TinyWords(), word_batches()[0]
    model.unused = nn.Parameter(torch.ones(3))
    train = snugfit.train_step(model, optimizer := CountsBusySteps(model.parameters()), kwargs=batch, **OPTIONS)
    for _ in range(3):
        train(**batch)
    assert optimizer.param_groups[0]["steps"] == 3
    assert "held" not in train.plan.details["gradients"]


def test_the_plan_has_room_for_a_fused_step_on_a_strided_weight():
    model, batch = nn.Conv2d(64, 64, 3).to(memory_format=torch.channels_last), {"x": torch.ones(1, 64, 3, 3)}
    optimizer, forward = ADAMW(model.parameters(), fused=True), lambda model, x: model(x).sum()
    train = oracle.smallest_train_step(model, optimizer, (), batch, forward=forward, backend="eager")
    assert oracle.measured_peak_of_steps(train, model, optimizer, batch) <= train.plan.peak_memory


@pytest.mark.slow
def test_one_that_searches_along_a_line_gets_its_closure():
    model, batch = TinyWords(), word_batches()[0]
    reference = copy.deepcopy(model)
    ours, theirs = (optim.LBFGS(each.parameters(), max_iter=3, history_size=2) for each in (model, reference))

    def closure():
        theirs.zero_grad()
        (loss := next_word_loss(reference, **batch)).backward()
        return loss

    oracle.assert_close(snugfit.train_step(model, ours, kwargs=batch, **OPTIONS)(**batch), theirs.step(closure))
    oracle.assert_same_state(model, reference, tolerance=1e-3)


@pytest.mark.filterwarnings("error")
def test_a_scheduler_works_as_ever_and_makes_no_new_plan():
    model, batches = TinyWords(), word_batches()
    reference = copy.deepcopy(model)
    ours, theirs = ADAMW(model.parameters()), ADAMW(reference.parameters())
    schedulers = [optim.lr_scheduler.OneCycleLR(each, 0.1, total_steps=5) for each in (ours, theirs)]
    with only_tier("mixed weights"), small_weights_in_pieces():
        train = snugfit.train_step(model, ours, kwargs=batches[0], **OPTIONS)
    for batch in batches:
        oracle.assert_same_steps(train, model, reference, theirs, [batch], next_word_loss)
        for scheduler in schedulers:
            scheduler.step()
    assert len(train.plans) == 1


def test_a_state_dict_moves_between_eager_and_a_plan():
    model, batches = TinyWords(), word_batches()
    reference = copy.deepcopy(model)
    ours, theirs = ADAMW(model.parameters()), ADAMW(reference.parameters())
    with only_tier("mixed weights"), small_weights_in_pieces():
        train = snugfit.train_step(model, ours, kwargs=batches[0], **OPTIONS)
    oracle.eager_step(reference, theirs, next_word_loss, batches[0])
    model.load_state_dict(reference.state_dict())
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    oracle.assert_same_steps(train, model, reference, theirs, batches, next_word_loss)
    theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
    oracle.assert_same_steps(train, model, reference, theirs, batches, next_word_loss)
