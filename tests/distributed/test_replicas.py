"""What all ranks hold whole stays the same on all of them."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate

import snugfit
from snugfit.distributed import replicas
from snugfit.sharding import proposals
from snugfit.sharding.problem import Prices, Problem
from tests.support import oracle


class Mixed(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.register_buffer("scale", torch.ones(6))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x, mix, order, step=None):
        return (super().forward(x)[:, order] * self.scale * self.table * mix).square().mean()


def differ_by_rank(mesh):
    rank, device = mesh.get_rank(), mesh.device_type
    model, x, order = Mixed().to(device), torch.randn(8, 6).to(device), torch.arange(6, device=device)
    model.table, mix = torch.ones(6, device=device), torch.tensor(0.5, device=device)
    reference, own = copy.deepcopy(model), x.chunk(2)[rank]
    given = {"mix": mix, "order": order, "step": mix + rank}  # the last is not read
    step = snugfit.compile(model, (own,), given, mesh=mesh, backend="eager", batch_dims={"order": None})
    for _ in range(2):  # for a plan's first call, and for a later one
        with pytest.raises(snugfit.RankMismatchError, match="input 'mix' has no batch dim"):
            step(own, **given | {"mix": mix + rank})
        with pytest.raises(snugfit.RankMismatchError, match="input 'order' has no batch dim"):
            step(own, **given | {"order": order.roll(rank)})
        model.table.data[0] += rank
        with pytest.raises(snugfit.RankMismatchError, match=r"tensor of shape \(6,\).*register it as a buffer"):
            step(own, **given)
        model.table.fill_(1)
        model.scale.data.add_(1 + rank)
        model.seen.fill_(rank)
        reference.scale.add_(1)
        step(own, **given).backward()
        reference(x, **given).backward()
        oracle.assert_same_gradients(model, reference)
        assert (model.scale.tolist(), model.seen.item()) == (reference.scale.tolist(), rank)


def test_shared_inputs_and_constants_must_agree_and_rank_0s_buffers_win(two_ranks):
    two_ranks(differ_by_rank)


@pytest.mark.gpu
@pytest.mark.slow
def test_they_do_so_on_gpus(two_gpus):
    two_gpus(differ_by_rank)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("size", [7, 2 * 1021 * 20, 100_003])
def test_a_digest_sees_any_change_of_values_and_none_of_layout(size, dtype):
    values = (torch.randn(size + 1) * 30).to(dtype)[1:]
    values[:2], last = torch.tensor([1, 2]), values.clone()
    last[-1] += 1
    swapped = torch.cat([values[:2].flip(0), values[2:]])
    changed = [values, -values, values.roll(4), swapped, last]
    assert len({replicas.digest([each]) for each in changed}) == len(changed)
    assert replicas.digest([values]) == replicas.digest([torch.stack([values, last], 1)[:, 0]])


@torch.library.custom_op("snugfit_tests::rounded_by_rank", mutates_args=())
def rounded_by_rank(x: torch.Tensor) -> torch.Tensor:
    """As a kernel that adds in no fixed order."""
    return x * (1 + 1e-6 * dist.get_rank())


rounded_by_rank.register_fake(torch.empty_like)
rounded_by_rank.register_autograd(lambda _, gradient: rounded_by_rank(gradient))


class Noisy(nn.Sequential):
    def forward(self, x):
        return rounded_by_rank(super().forward(rounded_by_rank(x))).cos().mean()


def replicating_all():
    def propose(space, meshes, training, fusing, _spread):
        problem = Problem(space, meshes[0], training, fusing)
        options = [each[:1] for each in problem.all_options()]
        return [proposals.Proposal(problem, problem.best_of(options, Prices()).strategies, 0.0)]

    return mock.patch.object(proposals, "propose", propose)


def train_replicated(mesh, kind):
    model = kind(nn.Linear(6, 7, bias=False), nn.BatchNorm1d(7), nn.Linear(7, 5)).to(mesh.device_type)
    reference, batches = copy.deepcopy(model), [{"x": torch.randn(8, 6).to(mesh.device_type)} for _ in range(2)]

    def forward(model, x):
        return model(x).mean()

    with replicating_all():
        own = oracle.own_rows(batches[0], mesh)
        step = snugfit.compile(model, (), own, forward=forward, mesh=mesh, backend="eager", pin={"*": Replicate()})
    oracle.assert_same_training(step, reference, batches, forward, lambda each: torch.optim.SGD(each, 0.5), mesh)
    return {name: value.tolist() for name, value in model.state_dict().items()}, step.plan.code.count("maximum=True")


def test_replicas_stay_equal_where_ranks_round_differently(two_ranks):
    (first, _), (second, _) = two_ranks(train_replicated, Noisy)
    assert first == second


def test_the_cpus_own_kernels_need_no_more_messages(two_ranks):
    assert two_ranks(train_replicated, nn.Sequential)[0][1] == 0


@pytest.mark.gpu
def test_a_gpus_replicated_work_is_agreed_on_for_each_gradient_and_statistic(two_gpus):
    (first, agreed), (second, _) = two_gpus(train_replicated, nn.Sequential)
    assert first == second
    assert agreed >= 6
