"""Random programs of factories, views, in-place ops and `.data` writes, against eager."""

import copy
import functools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from snugfit.lazy import build, materialize
from tests.lazy.support import assert_same_bits, description, eagerly, lazily


def like(x, y):
    """A tensor of x's shape that depends on y and overlaps neither."""
    return y.clone() if x.shape == y.shape else torch.rand_like(x) + y.flatten()[0]


def set_data(x, y, _n):
    x.data = y.data


# Each takes two of the tensors so far and a small number. What it returns joins them.
STEPS = {
    "randn": lambda x, y, n: torch.randn(n + 1, 19),
    "rand": lambda x, y, n: torch.rand(4, n + 1, dtype=torch.bfloat16),
    "full": lambda x, y, n: torch.full((3, 19), n / 3),
    "literal": lambda x, y, n: torch.tensor([[n, 1.5], [2, 3]]),
    "transpose": lambda x, y, n: x.t(),
    "rows": lambda x, y, n: x[n % len(x) :],
    "columns": lambda x, y, n: x[:, :: n + 1],
    "reshape": lambda x, y, n: x.reshape(-1, 1),
    "data": lambda x, y, n: x.data,
    "clone": lambda x, y, n: x.clone(),
    "deepcopy": lambda x, y, n: copy.deepcopy(x),
    "cast": lambda x, y, n: x.to((torch.float16, torch.bfloat16, torch.float32, torch.float64)[n % 4]),
    "add": lambda x, y, n: x + like(x, y),
    "scale": lambda x, y, n: x / (n + 0.3) - 0.1,
    "sin": lambda x, y, n: x.sin(),
    "cat": lambda x, y, n: torch.cat([x, like(x, y), x], n % 2),
    "stack": lambda x, y, n: torch.stack([x, like(x, y)], n % 3).flatten(1),
    "item": lambda x, y, n: x * y[0, 0].item(),
    "normal_": lambda x, y, n: x.normal_(),
    "uniform_": lambda x, y, n: x.data.uniform_(-1, 1),
    "trunc_normal_": lambda x, y, n: nn.init.trunc_normal_(x),
    "zero row": lambda x, y, n: x.data[n % len(x)].zero_().unsqueeze(0),
    "set row": lambda x, y, n: x.__setitem__(n % len(x), 0.7),
    "mul_": lambda x, y, n: x.mul_(n / 7),
    "add_": lambda x, y, n: x.add_(like(x, y), alpha=n % 2 + 1),
    "clamp_": lambda x, y, n: x.clamp_(-0.5, 0.6),
    "copy_": lambda x, y, n: x.copy_(like(x, y)),
    "t_": lambda x, y, n: x.t_(),
    "set data": set_data,
    "seed": lambda x, y, n: torch.manual_seed(n) and None,
}
small = st.integers(0, 5)
programs = st.lists(st.tuples(st.sampled_from(list(STEPS)), small, small, small), min_size=3, max_size=14)
quick = settings(max_examples=150, derandomize=True, database=None, deadline=None)


def run(program):
    tensors = [torch.randn(5, 19)]
    for name, x, y, n in program:
        result = STEPS[name](tensors[-1 - x % len(tensors)], tensors[-1 - y % len(tensors)], n)
        if result is not None and not any(result is tensor for tensor in tensors):
            tensors.append(result)
    return tensors


def aliasing(tensors):
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [addresses.index(address) for address in addresses]


def assert_rows_match(lazies, expected, rows):
    wholes = dict(zip(map(id, lazies), expected, strict=True))
    for tensor, value in build(lazies, lambda _: rows):
        assert_same_bits(value, wholes[id(tensor)][rows])
        value.fill_(9)  # which must not reach a later value


@quick
@given(programs, small, small)
def test_a_random_program_equals_eager(program, start, count):
    lazies, expected = lazily(functools.partial(run, program)), eagerly(functools.partial(run, program))
    assert [description(tensor) for tensor in lazies] == [description(tensor) for tensor in expected]
    assert_rows_match(lazies, expected, slice(start, start + count))
    materialize(lazies)
    assert_same_bits(lazies, expected)
    assert aliasing(lazies) == aliasing(expected)


@quick
@given(programs, small, small)
def test_per_tensor_rows_of_a_random_program_equal_the_whole(program, start, count):
    lazies, wholes = (lazily(functools.partial(run, program), rng="per_tensor") for _ in range(2))
    materialize(wholes)
    assert_rows_match(lazies, wholes, slice(start, start + count))
