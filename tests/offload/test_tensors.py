"""An offloaded tensor means what the plain one would."""

import copy
import pickle
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import snugfit
from snugfit.cost import meter
from snugfit.ir.offload import Space
from snugfit.spaces import moving
from snugfit.spaces.home import is_offloaded
from tests.support.forcing import small_pieces


@pytest.fixture
def spaces(folder):
    with small_pieces():
        yield moving.Spaces(torch.device("cpu"), Path(folder))


def offloaded(module, spaces):
    for weight in module.parameters():
        moving.send(weight, spaces.new_home(Space.DISK, weight.nbytes))
    return module


def test_any_run_of_bytes_comes_back_and_its_neighbours_stay(spaces):
    rng, size = random.Random(0), 3 << 20
    extent, expected = spaces.scratch.allocate(size), torch.zeros(size, dtype=torch.uint8)
    for _ in range(60):
        start = rng.randrange(size)
        count = rng.randint(1, min(rng.choice([10, 5000, size]), size - start))
        data = extent.load(start, count).wait()  # which lies in its pages as it does in the file's
        assert data.equal(expected[start : start + count])
        data = rng.choice([data, data.clone()]).random_()
        extent.store(start, data).wait()
        expected[start : start + count] = data
    assert extent.mapped().equal(expected)


USES = {
    "reading": lambda w: (w.sum(), w[3, 5], w.t()[1:4], w.half(), w.norm(dim=1), torch.tensor(w.tolist())),
    "lookup": lambda w: functional.embedding(torch.tensor([[99, 0], [7, 99]]), w),
    "linear": lambda w: (functional.linear(torch.ones(3, 33), w, w[:, 0]), torch.ones(3, 100) @ w),
    "in place": lambda w: w.mul_(2).add_(w[0].clone()),
    "through a view": lambda w: (w[10:20, ::2].fill_(1), w.view(-1)[5:9].copy_(torch.arange(4.0)), w.data[7].zero_()),
    "copy": lambda w: w.copy_(torch.arange(33)),
    "by index": lambda w: w.__setitem__(w > 0, 0.0) or w,
    "as out": lambda w: torch.neg(torch.ones(100, 33), out=w),
    "foreach": lambda w: torch._foreach_add_([w[:5], w[5:]], 1.0),
    "like": lambda w: (torch.zeros_like(w), w.new_ones(3)),
    "numpy": lambda w: torch.tensor(w.detach().numpy()),
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "copy of the object": lambda w: copy.copy(w).zero_(),
    "deepcopy": lambda w: copy.deepcopy(w).zero_(),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("use", USES)
def test_ops_give_and_leave_what_they_would_on_a_plain_weight(use, mode, spaces):
    plain = nn.Linear(33, 100, bias=False)
    weight = offloaded(copy.deepcopy(plain), spaces).weight
    with mode():
        torch.testing.assert_close(USES[use](weight), USES[use](plain.weight))
    assert is_offloaded(weight) and isinstance(weight, nn.Parameter) and weight.equal(plain.weight)


def test_a_large_weight_is_never_loaded_whole_for_a_forward_pass(spaces):
    model = offloaded(nn.Sequential(nn.Embedding(4096, 64), nn.Linear(64, 4096), nn.Linear(4096, 64)), spaces)
    with torch.no_grad():
        assert meter.rise(lambda: model(torch.tensor([5, 4000]))) < model[0].weight.nbytes / 4


def test_eager_training_works_on_it(spaces):
    plain = nn.Sequential(nn.Linear(33, 100), nn.Linear(100, 2))
    for model in (ours := offloaded(copy.deepcopy(plain), spaces), plain):
        model(torch.ones(3, 33)).square().sum().backward()
        torch.optim.AdamW(model.parameters(), eps=0.1, fused=True).step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


def test_data_can_be_swapped_and_swapped_back(spaces):
    weight = offloaded(nn.Linear(4, 4), spaces).weight
    expected, backup = weight.detach().clone(), weight.data
    weight.data = torch.ones(4, 4)
    assert is_offloaded(weight) and weight.sum() == 16
    weight.data = backup
    assert weight.equal(expected)


def test_a_model_that_is_converted_has_plain_weights_again(spaces):
    plain = nn.Linear(4, 4)
    model = offloaded(copy.deepcopy(plain), spaces).double()
    assert (
        type(model.weight) is nn.Parameter and model.weight.requires_grad and model.weight.equal(plain.weight.double())
    )


def test_what_would_share_its_memory_is_refused(spaces):
    weight = offloaded(nn.Linear(4, 4), spaces).weight.detach()
    with pytest.raises(snugfit.PlanError, match="cannot share the memory"):
        torch.ones(4, 4).data = weight
    with pytest.raises(snugfit.PlanError, match="would change the shape"):
        weight.resize_(2)
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 1
