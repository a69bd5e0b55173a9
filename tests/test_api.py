import copy
import pickle

import pytest
import torch
from torch import nn

import snugfit
from tests.support import models, oracle
from tests.support.zoo import ZOO, own_loss


def small():
    return models.mlp(4, 8, 2), torch.randn(3, 4)


def test_the_result_is_the_model_under_the_same_names():
    model = ZOO["gpt2"].model()
    step = snugfit.compile(model, (), ZOO["gpt2"].test_data(), forward=own_loss, backend="eager")
    assert [(name, id(p)) for name, p in step.named_parameters()] == [
        (name, id(p)) for name, p in model.named_parameters()
    ]
    assert list(step.state_dict()) == list(model.state_dict())
    assert step.config is model.config
    step.load_state_dict({name: torch.ones_like(value) for name, value in model.state_dict().items()})
    assert model.lm_head.weight.eq(1).all()
    assert not step.eval().training
    assert not model.training
    assert model.train() and step.training


def test_copying_the_result_says_what_to_copy_instead():
    model, x = small()
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(snugfit.compile(model, (x,), backend="eager"))


def test_the_plan_describes_itself():
    model, x = small()
    plan = snugfit.compile(model, (x,), memory="1 MiB", backend="eager").plan
    assert isinstance(plan, snugfit.Plan)
    assert 0 < plan.peak_memory <= plan.budget == 1 << 20
    assert plan.step_time > 0
    assert plan.placements == {name: () for name, _ in model.named_parameters()}
    assert "of 1.00 MiB" in str(plan)
    assert "eager" in str(plan)
    assert pickle.loads(pickle.dumps(plan)) == plan


def test_a_compiled_model_can_be_compiled_again():
    model, x = small()
    first = snugfit.compile(model, (x,), backend="eager")
    second = snugfit.compile(first, (x,), backend="eager", forward=lambda model, x: model(x).sum())
    torch.testing.assert_close(second(x), first(x).sum())


def test_more_memory_than_the_device_has_means_what_is_usable():
    model, x = small()
    assert snugfit.compile(model, (x,), memory="900TB", backend="eager").plan.budget < 10**14


def test_compiling_changes_no_weight_buffer_or_random_state():
    entry = ZOO["resnet"]
    model, batch = nn.ModuleDict({"net": entry.model(), "dropout": nn.Dropout()}), entry.test_data()
    before, random_state = copy.deepcopy(model), torch.get_rng_state()
    oracle.compile_tight(model, (), batch, forward=lambda m, **b: m.dropout(m.net(**b).logits).sum(), backend="eager")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(map(torch.equal, model.state_dict().values(), before.state_dict().values()))
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"memory": "lots"}, ValueError, "'lots'"),
        ({"backend": "tvm"}, ValueError, "'tvm'"),
        ({"forward": "loss"}, TypeError, "forward must be a function"),
        ({"optimizer": "adamw"}, TypeError, "optimizer must be an optimizer"),
        ({"mesh": 2}, TypeError, "DeviceMesh"),
        ({"batch_dims": {"y": 0}}, ValueError, "'y'"),
        ({"args": torch.ones(3, 4)}, TypeError, r"args=\(x,\)"),
        ({"args": {"input": torch.ones(3, 4)}}, TypeError, "kwargs=batch"),
        ({"args": (), "kwargs": {"nope": torch.ones(3, 4)}}, TypeError, "nope"),
        ({"args": (torch.ones(3, 4).to_sparse(),)}, TypeError, "sparse"),
        ({"args": (torch.ones(3, 5),)}, snugfit.CaptureError, r"test_api.py:\d+"),
        ({"model": torch.relu}, TypeError, "nn.Module"),
        ({"model": nn.Linear(4, 2, device="meta")}, ValueError, "weight has no values"),
        ({"model": nn.LazyLinear(2)}, ValueError, "weight has no values"),
    ],
)
def test_a_malformed_argument_is_named(options, error, message):
    model, x = small()
    with pytest.raises(error, match=message):
        snugfit.compile(**{"model": model, "args": (x,), "backend": "eager"} | options)
