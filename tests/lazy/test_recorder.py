"""Each program runs eagerly and lazily from one seed."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

from snugfit.lazy import LazyInitContext, is_lazy
from tests.lazy.support import assert_same_bits, description, eagerly, lazily


def after_forward(module, *shape):
    module(torch.rand(*shape))
    return module


def masked():
    x = torch.rand(9)
    x[x < 0.2] = 3
    return x[x > 0.5]


def written_from_its_own_copy():
    x = torch.rand(4, 4)
    y = x.clone()
    y[1:].copy_(x[:-1])
    return y.add_(x.t())


def plain_input_changed_later():
    array = np.ones(3, dtype=np.float32)
    x = torch.rand(3) + torch.from_numpy(array)
    array += 1
    return x


def under_another_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        return torch.arange(5) / 3 + torch.linspace(0, 1, 5)
    finally:
        torch.set_default_dtype(torch.float32)


def under_autocast():
    with torch.autocast("cpu"):
        return torch.rand(3, 3) @ torch.rand(3, 3)


def gradient():
    layer = nn.Linear(3, 4)
    layer(torch.rand(3)).square().sum().backward()
    return layer.weight.grad


def saved_and_loaded():
    file = io.BytesIO()
    torch.save(nn.Linear(2, 2).state_dict(), file)
    file.seek(0)
    return torch.load(file)["bias"] + torch.rand(2)


def copied_with_shared_storage():
    x = torch.rand(6)
    whole, half = copy.deepcopy((x, x[3:]))
    half.zero_()
    return whole + x


PROGRAMS = {
    "legacy constructors": lambda: torch.Tensor(3, 4).normal_() + torch.FloatTensor([1, 2, 3, 4]),
    "like": lambda: torch.randn_like(torch.empty(5, 7).t()) + torch.ones(2).new_full((5,), 3),
    "values": lambda: torch.full((int(torch.randint(2, 9, ())),), sum(torch.rand(3).tolist()) + torch.rand(()).item()),
    "list of scalars": lambda: torch.tensor([torch.rand(()), torch.rand(())]),
    "text": lambda: torch.tensor(float(f"{torch.rand(()):.3f}")),
    "numpy": lambda: torch.tensor(torch.rand(3).numpy()) + torch.rand(3),
    "masks": masked,
    "indices": lambda: torch.tensor_split(torch.rand(9), torch.tensor([2, 4]))[1],
    "in-place views": lambda: torch.rand(4, 3).t_().unsqueeze_(0).mul_(2),
    "resize": lambda: torch.rand(4).resize_(2, 3).uniform_(),
    "set": lambda: torch.rand(3).set_(torch.rand(5)),
    "out": lambda: torch.add(torch.rand(3), 1, out=torch.empty(3)),
    "reinterpreted": lambda: torch.rand(4).view(torch.int16),
    "conjugate": lambda: torch.randn(3, dtype=torch.cfloat).conj().imag * 2,
    "orthogonal": lambda: nn.init.orthogonal_(torch.empty(3, 5)),
    "sparse init": lambda: nn.init.sparse_(torch.empty(6, 5), 0.5),
    "eye": lambda: nn.init.eye_(nn.Parameter(torch.empty(6, 5))),
    "dirac": lambda: nn.init.dirac_(torch.empty(6, 5, 3)),
    "truncated": lambda: nn.init.trunc_normal_(torch.empty(60, 5), a=-0.5, b=1) + torch.rand(5),
    "other draws": lambda: torch.multinomial(torch.rand(9), 3) + torch.randint(5, (3,)) + torch.randperm(3),
    "dropout": lambda: functional.dropout(torch.rand(20)),
    "distribution": lambda: torch.distributions.Beta(2.0, 3.0).sample((3,)),
    "batch norm": lambda: after_forward(nn.BatchNorm1d(3), 4, 3).running_var,
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(3, 4)).weight,
    "channels last": lambda: nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last).half().weight,
    "from meta": lambda: nn.init.normal_(nn.Linear(3, 4, device="meta").to_empty(device="cpu").weight),
    "inference mode": torch.inference_mode()(lambda: torch.rand(2, 3).double().t().reshape(-1)),
    "own copy": written_from_its_own_copy,
    "plain input": plain_input_changed_later,
    "default dtype": under_another_default_dtype,
    "autocast": under_autocast,
    "gradient": gradient,
    "pickle": saved_and_loaded,
    "deep copy": copied_with_shared_storage,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_eagers_tensor(name):
    tensor, expected = lazily(PROGRAMS[name]), eagerly(PROGRAMS[name])
    assert is_lazy(tensor) and description(tensor) == description(expected)
    assert tensor.materialize() is tensor
    assert type(tensor) is type(expected) and description(tensor) == description(expected)
    assert_same_bits(tensor, expected)


def test_plain_tensors_in_the_context_stay_plain_and_get_eagers_values():
    def program(first, second, third):
        before = torch.rand(3)
        first.normal_()
        second.add_(before)
        third.data = torch.rand(3)
        return torch.rand(3)

    ours, theirs = ([torch.zeros(3) for _ in range(3)] for _ in range(2))
    assert_same_bits(lazily(lambda: program(*ours)).materialize(), eagerly(lambda: program(*theirs)))
    assert_same_bits(ours, theirs)


def assign(target, source):
    target.data = source


def on_another_thread(target, source):
    with ThreadPoolExecutor(1) as other:
        other.submit(assign, target, source).result()


@pytest.mark.parametrize("around", [nullcontext, LazyInitContext, torch.inference_mode])
@pytest.mark.parametrize(
    "borrow",
    [
        assign,
        on_another_thread,
        lambda target, source: assign(target, source[1:]),
        lambda target, source: nn.utils.vector_to_parameters(source, [target]),
        lambda target, source: target.set_(source, 1, (2,), (1,)),
    ],
)
def test_a_plain_tensor_that_takes_a_lazy_ones_memory_shares_its_values(borrow, around):
    def outcome(construct, around):
        target, source = torch.zeros(3), construct(lambda: torch.rand(4))
        with around():
            borrow(target, source)
        source.add_(1)
        return target

    assert_same_bits(outcome(lazily, around), outcome(eagerly, nullcontext))


def test_plain_data_makes_a_lazy_parameter_plain():
    layer, values = lazily(lambda: nn.Linear(2, 2)), torch.ones(3)
    layer.bias.data = values
    assert type(layer.bias) is nn.Parameter and layer.bias.requires_grad
    assert layer.bias.data_ptr() == values.data_ptr()


def test_a_leftover_lazy_tensor_does_not_spread():
    table = lazily(lambda: torch.rand(3))
    assert_same_bits(torch.ones(3) * table, eagerly(lambda: torch.rand(3)))


def test_materialising_a_view_builds_its_base_and_nothing_else():
    with LazyInitContext():
        base = torch.zeros(4)
        view, derived = base[2:], base + 1
    view.materialize().add_(5)
    assert_same_bits(base, torch.tensor([0.0, 0, 5, 5]))
    assert_same_bits(derived.materialize(), torch.ones(4))


def test_a_long_history_needs_no_deep_stack():
    def program():
        x = torch.zeros(1200, 2)
        for row in range(len(x)):
            x[row].uniform_()
        return x

    assert_same_bits(lazily(program).materialize(), eagerly(program))
