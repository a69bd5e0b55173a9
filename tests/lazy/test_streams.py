import pickle

import numpy as np
import pytest
import torch
from torch import nn

from snugfit.errors import RankMismatchError
from snugfit.lazy import LazyInitContext, build, materialize, random_origin
from tests.lazy.support import assert_same_bits, assert_shards_match, eagerly, lazily, tensors_of

MODES = ["eager", "per_tensor"]


def test_seeding_forking_and_own_generators_work_as_in_eager():
    def program():
        generator = torch.Generator().manual_seed(5)
        drawn = [torch.rand(3), torch.randn(3, generator=generator)]
        with torch.random.fork_rng(devices=[]):
            drawn.append(torch.randn(7))
        state = torch.get_rng_state()
        drawn += [torch.rand(5), torch.randn(3, generator=generator)]
        torch.manual_seed(torch.initial_seed())
        drawn += [torch.rand(2), torch.rand(2)]
        torch.set_rng_state(state)
        with LazyInitContext() if nested else torch.no_grad():
            drawn.append(torch.rand(4))
        return [*drawn, torch.rand(4)]

    nested = True
    drawn = lazily(program)
    nested = False
    assert_same_bits([tensor.materialize() for tensor in reversed(drawn)][::-1], eagerly(program))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [0, 1, 15, 17, 624 * 64 + 16, 98309])
def test_skipped_draws_use_up_as_many_numbers_as_in_eager(dtype, size):
    def program():
        torch.empty(size, dtype=dtype).uniform_().normal_()
        torch.randn(1)  # leaves a cached sample in the generator
        torch.empty(size, dtype=dtype).normal_()
        torch.empty(size, 2, dtype=dtype).t().normal_()
        torch.poisson(torch.rand(5) * 30)
        return torch.randn(3)

    assert_same_bits(lazily(program).materialize(), eagerly(program))


@pytest.mark.parametrize("rng", MODES)
def test_later_contexts_and_later_draws_get_other_numbers_reproducibly(rng):
    def three():
        lazies = []
        for _ in range(2):
            with LazyInitContext(rng):
                lazies.append(torch.rand(500, dtype=torch.float64))
        later = torch.rand(500, dtype=torch.float64)
        return torch.cat([*(tensor.materialize() for tensor in lazies), later])

    assert len(eagerly(three).unique()) == 1500
    assert_same_bits(eagerly(three), eagerly(three))


@pytest.mark.parametrize("rng", MODES)
def test_building_leaves_the_random_state_alone(rng):
    tensors = lazily(
        lambda: [torch.rand(3), torch.randperm(4), torch.native_dropout(torch.ones(9), 0.5, True)[0]], 0, rng
    )
    state = torch.get_rng_state()
    materialize(tensors)
    assert_same_bits(torch.get_rng_state(), state)


def test_per_tensor_blocks_are_independent_and_have_the_right_distribution():
    def program():
        return [torch.empty(500, 777).normal_(1, 2) for _ in range(2)]

    first, second = (tensor.materialize() for tensor in lazily(program, rng="per_tensor"))
    assert abs(first.mean() - 1) < 0.02 and abs(first.std() - 2) < 0.02
    blocks = torch.cat([first.flatten()[: 2 << 17], second.flatten()[: 2 << 17]]).view(4, -1)
    assert (torch.corrcoef(blocks) - torch.eye(4)).abs().max() < 0.02
    for rows in (slice(0, 168), slice(168, 169), slice(83, 420), slice(499, 600), slice(3, 400, 7), slice(0, 0)):
        [(_, value)] = build(lazily(program, rng="per_tensor")[:1], lambda _, rows=rows: rows)
        assert_same_bits(value, first[rows])


def layers():
    return nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))


@pytest.mark.parametrize("rng", MODES)
def test_an_origin_gives_another_ranks_weights(rng):
    leader, follower = lazily(layers, 0, rng), lazily(layers, 1, rng)
    follower[3].bias.tolist()  # values that it has already worked out must not be used
    origin = pickle.loads(pickle.dumps(random_origin(tensors_of(leader).values())))
    assert len(pickle.dumps(origin)) < 6000
    assert_shards_match(follower, LazyInitContext.materialize(leader), 2, origin)
    assert_shards_match(follower, LazyInitContext.materialize(lazily(layers, 1, rng)), 2)


@pytest.mark.parametrize(
    "program",
    [
        lambda: torch.tensor(np.random.default_rng(torch.initial_seed()).random(3).tolist()),
        lambda: torch.ones(3) * torch.rand(()).item(),
        lambda: torch.rand(3 + torch.initial_seed())[:3] + torch.rand(3),
    ],
)
def test_a_difference_that_no_origin_can_carry_is_reported(program):
    leader, follower = lazily(program, 0), lazily(program, 1)
    assert random_origin([leader]).recipe != random_origin([follower]).recipe
    with pytest.raises(RankMismatchError, match="other ops or values"):
        build([follower], origin=random_origin([leader]))
