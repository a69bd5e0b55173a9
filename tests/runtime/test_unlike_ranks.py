"""Ranks whose rows, layouts or torch calls differ in ways that change nothing still get eager's result."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

import snugfit
from tests.support import models, oracle
from tests.support.scenarios import mean_sine


class Job:
    """A compiled model and its eager twin. `rows` has each rank's share of the first rows of the inputs."""

    def __init__(self, mesh, forward, *inputs, rows=(2, 2)):
        model = models.mlp(4, 8, 3, between=nn.Tanh)
        self.rank, self.forward, self.inputs, self.reference = mesh.get_rank(), forward, inputs, copy.deepcopy(model)
        self.step = snugfit.compile(model, self.own_inputs(rows), forward=forward, backend="eager", mesh=mesh)

    def own(self, tensor, rows, dim=0, each=1):
        return tensor.narrow(dim, each * sum(rows[: self.rank]), each * rows[self.rank])

    def own_inputs(self, rows):
        return tuple(self.own(tensor, rows) for tensor in self.inputs)

    def eager(self, rows):
        return self.forward(self.reference, *(tensor[: sum(rows)] for tensor in self.inputs))

    def assert_same_backward(self, rows):
        expected = self.eager(rows)
        expected.backward()
        loss = self.step(*self.own_inputs(rows))
        loss.backward()
        oracle.assert_close(loss, expected)
        oracle.assert_same_gradients(self.step, self.reference)


def read_an_example_with_an_empty_rank(mesh):
    def forward(model, x, weights):
        return (model(x) * torch.tensor(weights.tolist())[:, None]).mean()

    Job(mesh, forward, torch.randn(4, 4), torch.rand(4), rows=(4, 0)).assert_same_backward((2, 2))


def test_python_reads_an_example_in_which_a_rank_has_no_rows(two_ranks):
    two_ranks(read_an_example_with_an_empty_rank)


def evaluate_with_an_empty_rank(mesh, rows):
    def forward(model, x):
        y = model(x)
        return y.flatten(0, 1), y.transpose(0, 1), x, y.mean((0, 1)), y.mean().view(1)

    job = Job(mesh, forward, torch.randn(4, 3, 4))  # so that other dims have the batch's size too
    with torch.no_grad():
        found, (flat, transposed, x, *whole) = job.step(*job.own_inputs(rows)), job.eager(rows)
    expected = job.own(flat, rows, each=3), job.own(transposed, rows, dim=1), job.own(x, rows), *whole
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("rows", [(3, 0), (0, 1)])
def test_a_first_evaluation_with_an_empty_rank_gives_each_its_own_rows(two_ranks, rows):
    two_ranks(evaluate_with_an_empty_rank, rows)


def assert_on_one_row(mesh):
    def forward(model, x):
        assert len(x) > 1 or model(x).abs().sum(1) < 100
        return mean_sine(model, x)

    Job(mesh, forward, torch.randn(4, 4)).assert_same_backward((1, 0))


def test_an_assertion_about_the_only_row_is_made_on_all_ranks(two_ranks):
    two_ranks(assert_on_one_row)


def keep_gradients(mesh):
    kept = {}

    def forward(model, x):
        y = kept["y"] = model(x)
        y.retain_grad()
        y.register_hook(lambda gradient: kept.update(flat=gradient.flatten(), norm=gradient.norm()))
        return y.sin().mean()

    job = Job(mesh, forward, torch.randn(4, 4))
    for rows in ((2, 2), (2, 1), (4, 0)):
        job.eager(rows).backward()
        expected = job.own(kept["y"].grad, rows), job.own(kept["flat"], rows, each=3), kept["norm"]
        job.step(*job.own_inputs(rows)).backward()
        torch.testing.assert_close((kept["y"].grad, kept["flat"], kept["norm"]), expected)


def test_a_kept_gradient_has_this_ranks_rows(two_ranks):
    two_ranks(keep_gradients)


def take_a_transposed_input(mesh):
    def forward(model, x):
        return mean_sine(model, x.transpose(1, 2).view(-1, 4))

    Job(mesh, forward, torch.randn(4, 5, 4).transpose(1, 2)).assert_same_backward((0, 4))


def test_an_empty_input_takes_the_layout_of_the_others(two_ranks):
    two_ranks(take_a_transposed_input)


def take_an_input_with_gaps(mesh):
    job = Job(mesh, mean_sine, torch.randn(4, 5)[:, 1:])
    job.assert_same_backward((2, 1))
    assert len(job.step.plans) == 1


def test_one_row_of_an_input_with_gaps_needs_no_plan_of_its_own(two_ranks):
    two_ranks(take_an_input_with_gaps)


def make_an_idle_call_on_one_rank(mesh):
    casts = []
    job = Job(mesh, lambda model, x: mean_sine(model, x.float() if any(casts) else x), torch.randn(4, 4))
    casts.append(mesh.get_rank() == 1)
    for _ in range(2):
        job.assert_same_backward((2, 1))
    assert len(job.step.plans) == 2


def test_ranks_whose_tapes_differ_but_give_one_graph_share_a_plan(two_ranks):
    two_ranks(make_an_idle_call_on_one_rank)


def hold_a_weight_in_a_tuple(mesh):
    def forward(model, x):
        return mean_sine(model, x) + model.penalized[0].square().sum()

    model, batch = nn.Linear(4, 4), {"x": torch.randn(4, 4)}
    model.penalized = (model.weight,)
    reference, example = copy.deepcopy(model), oracle.own_rows(batch, mesh)
    step = snugfit.compile(model, (), example, forward=forward, backend="eager", mesh=mesh, pin={"weight": Shard(0)})
    assert model.penalized[0] is not model.weight
    oracle.assert_same_backward(step, reference, forward=forward, mesh=mesh, **batch)


def test_a_reference_from_before_sharding_still_stands_for_the_weight(two_ranks):
    two_ranks(hold_a_weight_in_a_tuple)
