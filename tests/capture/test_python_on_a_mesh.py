"""On a mesh the model's Python sees the global batch. Ranks that part ways get eager's result, or all an error."""

import contextlib
import copy
import random
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import snugfit
from tests.support import oracle
from tests.support.scenarios import LayerDrop, Scenario, assert_trains_like_eager, mean_sine

PROMPT = 30  # seconds, where waiting out the process group's timeout would take minutes

# Each takes the model's output and an input that has a number for each row. Only rank 1's rows decide.
READS = {
    "a number": lambda y, lengths: y / lengths.max().item(),
    "a branch": lambda y, lengths: y.cos() if (lengths > 2).any() else y,
    "a size": lambda y, lengths: y[:, : lengths.max()],
    "a list": lambda y, lengths: y * torch.tensor([1 / length for length in lengths.tolist()])[:, None],
    "the number of rows": lambda y, lengths: y / len(lengths),
    "a draw from Python": lambda y, lengths: y * random.random(),
    "a mask from NumPy": lambda y, lengths: y * torch.from_numpy(np.random.rand(*y.shape) < 0.5),
}


def read_the_global_batch(mesh, name):
    def set_up():
        batches = [{"x": torch.randn(4, 4), "lengths": torch.tensor([1, 2, 1, last])} for last in (4, 2, 3)]
        return Scenario(lambda model, x, lengths: READS[name](model(x), lengths).sin().mean(), batches=batches)

    assert_trains_like_eager(set_up, mesh=mesh)


@pytest.mark.parametrize("name", READS)
def test_python_reads_the_global_batch(two_ranks, name):
    two_ranks(read_the_global_batch, name)


def drop_layers_alike(mesh):
    def set_up():
        model = LayerDrop(lambda _: random.random() < 0.4)
        return Scenario(model=model, observe=lambda: model.ran)

    assert_trains_like_eager(set_up, mesh=mesh)


def test_ranks_with_one_seed_drop_the_same_layers(two_ranks):
    two_ranks(drop_layers_alike)


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Scaled(LayerDrop):
    scale = 1.0

    def forward(self, x):
        return super().forward(x) * self.scale


def assert_same_gradients_as_ddp(step, reference, x):
    """Each rank's rows go through the layers that this rank ran, with this rank's scale."""
    paths = from_all_ranks((step.ran, step.scale))
    for rows, (ran, reference.scale) in zip(x.chunk(len(paths)), paths, strict=True):
        reference.skips = lambda layer, ran=ran: layer not in ran
        (mean_sine(reference, rows) / len(paths)).backward()
    oracle.assert_same_gradients(step, reference)


# Each takes the model and the rank.
PARTINGS = {
    "other layers": lambda model, rank: setattr(model, "skips", lambda layer: layer == rank),
    "fewer layers": lambda model, rank: setattr(model, "skips", lambda layer: layer < rank),
    "Python's draws": lambda model, rank: setattr(model, "skips", lambda _: random.random() < 0.5),
    "torch's draws": lambda model, rank: setattr(model, "skips", lambda _: torch.rand([]) < 0.5),
    "another number": lambda model, rank: setattr(model, "scale", 2.0 + rank),
}


def part_ways(mesh, name):
    model, batch = Scaled(lambda _: False), {"x": torch.randn(4, 4)}
    reference, own = copy.deepcopy(model), oracle.own_rows(batch, mesh)
    step = snugfit.compile(model, (), own, forward=mean_sine, backend="eager", mesh=mesh)
    PARTINGS[name](model, mesh.get_rank())
    oracle.seed_all(mesh.get_rank())
    start = time.monotonic()
    try:
        step(**own).backward()
    except snugfit.SnugfitError:
        return "refused", time.monotonic() - start
    assert_same_gradients_as_ddp(step, reference, **batch)
    return "trained", time.monotonic() - start


@pytest.mark.parametrize("name", PARTINGS)
def test_ranks_that_part_ways_get_eagers_result_or_all_an_error(two_ranks, name):
    outcomes, seconds = zip(*two_ranks(part_ways, name), strict=True)
    assert len(set(outcomes)) == 1
    assert max(seconds) < PROMPT


def fail_on_rank_1(mesh, where):
    """Returns the error that this rank saw."""
    failing = set()

    def forward(model, x):
        if "before a read" in failing:
            raise ValueError("a bad sample")
        y = model(x) / x.abs().max().item()
        if "after a read" in failing:
            raise ValueError("a bad sample")
        torch._assert((x.abs() < 100).all(), "a bad sample")
        return y.sin().mean()

    model, batch = nn.Linear(4, 4), {"x": torch.randn(4, 4)}
    reference, own = copy.deepcopy(model), oracle.own_rows(batch, mesh)["x"].clone()
    step = snugfit.compile(model, (own,), forward=forward, backend="eager", mesh=mesh)
    if mesh.get_rank() == 1:
        failing.add(where)
        if where == "in an assertion about an input":
            own[0] = 1e3
    start = time.monotonic()
    with pytest.raises((ValueError, AssertionError, snugfit.SnugfitError)) as error:
        step(own).backward()
    assert time.monotonic() - start < PROMPT
    failing.clear()
    step.zero_grad()
    oracle.assert_same_backward(step, reference, forward=forward, mesh=mesh, **batch)
    return str(error.value)


@pytest.mark.parametrize("where", ["before a read", "after a read", "in an assertion about an input"])
def test_an_error_on_one_rank_is_raised_on_all_and_training_goes_on(two_ranks, where):
    assert "a bad sample" in two_ranks(fail_on_rank_1, where)[1]


def fail_an_assertion_about_activations(mesh):
    def forward(model, x):
        y = model(x)
        torch._assert((y.abs() < 100).all(), "too large")
        return y.sin().mean()

    x = torch.randn(2, 4)
    step = snugfit.compile(nn.Linear(4, 4), (x,), forward=forward, backend="eager", mesh=mesh)
    with pytest.raises(AssertionError, match="too large"):
        step(x * 1e6 if mesh.get_rank() == 1 else x).backward()


def test_an_assertion_about_one_ranks_activations_fails_on_all(two_ranks):
    two_ranks(fail_an_assertion_about_activations)


def read_on_rank_0_alone(mesh):
    log = []

    def forward(model, x):
        if model.logs:
            log.append(x.max().item())
        return mean_sine(model, x)

    model, batch = nn.Linear(4, 4), {"x": torch.randn(4, 4)}
    model.logs = False
    reference = copy.deepcopy(model)
    step = snugfit.compile(model, (), oracle.own_rows(batch, mesh), forward=forward, backend="eager", mesh=mesh)
    model.logs = mesh.get_rank() == 0
    with contextlib.suppress(snugfit.SnugfitError):
        oracle.assert_same_backward(step, reference, forward=forward, mesh=mesh, **batch)
        assert log == [batch["x"].max().item()] * model.logs
        return "trained"
    return "refused"


def test_a_value_that_one_rank_alone_reads_gives_eagers_result_or_all_an_error(two_ranks):
    assert len(set(two_ranks(read_on_rank_0_alone))) == 1
