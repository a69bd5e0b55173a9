"""A number that changes from step to step costs one more plan, wherever it goes, and the results stay eager's."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snugfit
from tests.support import models, oracle
from tests.support.scenarios import Scenario, assert_trains_like_eager

FALLING = (0.8, 0.5, 0.37, 0.25)


def attend(y, **options):
    heads = y.view(1, 2, -1, 2)
    return F.scaled_dot_product_attention(heads, heads.cos(), heads.sin(), **options)


def drop_path(y, rate):
    return y * y.new_empty(len(y), 1).bernoulli_(1 - rate).div_(1 - rate)


def penalized(y, beta):
    (slope,) = torch.autograd.grad(F.softplus(y, beta).sum(), y, create_graph=True)
    return slope


USES = {
    "dropout": lambda y, n: F.dropout(y, n) + F.dropout(y, n / 2) + F.dropout(y, 0.5),
    "dropout in place": lambda y, n: F.dropout(y.clone(), n, inplace=True),
    "other dropouts": lambda y, n: F.dropout1d(y, n) + F.alpha_dropout(y, n, training=True),
    "drop path": drop_path,
    "attention's dropout": lambda y, n: attend(y, dropout_p=n, scale=n),
    "attention's scale": lambda y, n: attend(y, scale=n),
    "noise": lambda y, n: y + torch.empty_like(y).normal_(std=n) * torch.empty_like(y).uniform_(-n, n),
    "normal": lambda y, n: y * torch.normal(n, 2 * n, y.shape) + torch.normal(y.detach(), n),
    "eps": lambda y, n: F.layer_norm(y, [4], eps=n) + F.normalize(y, eps=n) + F.rms_norm(y, [4], eps=n),
    "activations": lambda y, n: F.softplus(y, n) + F.hardtanh(y, -n, n) + F.celu(y, n) + F.leaky_relu(y, n),
    "losses": lambda y, n: F.smooth_l1_loss(y, y.cos(), beta=n) + F.huber_loss(y, y.cos(), delta=n),
    "addcmul": lambda y, n: torch.addcmul(y, y.cos(), y, value=n),
    "norm": lambda y, n: y.norm(p=2 + n, dim=1),
    "over a size": lambda y, n: F.cross_entropy(y.t(), torch.arange(4), label_smoothing=n),
    "given as an int": lambda y, n: F.huber_loss(y * 30, y, delta=int(n * 20)),
    "second derivative": penalized,
}


def scheduled(use, values=FALLING, rows=6):
    settings = {}
    return Scenario(
        lambda model, x: use(model(x), settings["number"]).sin().mean(),
        batches=[{"x": torch.randn(rows, 4)} for _ in values],
        before_step=lambda step: settings.update(number=values[step]),
    )


@pytest.mark.parametrize("use", USES)
def test_a_float_that_no_tensor_can_replace_costs_one_more_plan(use):
    assert len(assert_trains_like_eager(lambda: scheduled(USES[use])).plans) == 2


@pytest.mark.parametrize(
    ("use", "values", "plans"),
    [
        (F.dropout, (0.3, 0.2, 0.0, 1.0, 0.6, 0.0), 4),
        (F.dropout, (0.0, 1.0, 0.1, 0.2, 0.3), 3),
        (lambda y, n: y.norm(p=n, dim=1), (2.5, 3.5, 1.0, 2.0, float("inf"), 4.5), 5),
        (lambda y, n: F.smooth_l1_loss(y, y.cos(), beta=n), (0.3, 0.2, 0.0, 0.6), 3),
        (lambda y, n: F.interpolate(y[None], scale_factor=n), (1.6, 1.7, 2.3, 3.3), 4),
        (lambda y, n: y.sum() * torch.arange(0, len(y), n), (0.7, 0.71, 0.3, 0.11), 4),
    ],
    ids=["dropout", "dropout from 0", "norm", "beta", "scale factor", "step"],
)
def test_a_value_that_takes_another_path_gets_its_own_plan(use, values, plans):
    assert len(assert_trains_like_eager(lambda: scheduled(use, values)).plans) <= plans


def test_rates_that_were_equal_may_part():
    def use(y, rates):
        for rate in rates:
            y = F.dropout(y, rate)
        return y

    rates = [(0.1, 0.1), (0.2, 0.2), (0.3, 0.4), (0.5, 0.25), (0.35, 0.35)]
    assert len(assert_trains_like_eager(lambda: scheduled(use, rates)).plans) == 3


@pytest.mark.slow
def test_fused_kernels_are_not_compiled_for_a_float():
    def use(y, n):
        return F.softplus(y.tanh() * n, n).cos().exp()

    step = assert_trains_like_eager(lambda: scheduled(use, rows=4096), backend=None)
    assert len(step.plans) == 2
    assert "fused" in step.plans[-1].code


def in_place(change):
    def use(y, n):
        change(y := y.clone(), n)
        return y

    return use


ARITHMETIC = [
    lambda y, n: y + n,
    lambda y, n: n - y,
    lambda y, n: torch.mul(input=y, other=n),
    lambda y, n: n / (y.abs() + 1),
    lambda y, n: y[0, 0] * n,
    lambda y, n: y[0, 0] < n,
    lambda y, n: y == n,
    lambda y, n: y % n,
    lambda y, n: y.div(n, rounding_mode="floor"),
    lambda y, n: y.add(n, alpha=3),
    lambda y, n: torch.ops.aten.add.Scalar(y, n, 2),
    lambda y, n: y.clamp(-n, n),
    lambda y, n: torch.where(y > 0, y, n),
    lambda y, n: torch.fill(y, n),
    lambda y, n: torch.full_like(y.t(), n).t().view(-1),
    in_place(lambda y, n: y.copy_(y.flip(0).sub_(1)).masked_fill_(y > 0, n)),
    in_place(lambda y, n: y.mul_(n).add_(n)),
    in_place(lambda y, n: y.__setitem__(slice(1, 3), n)),
]


@pytest.mark.parametrize(
    ("dtype", "values"),
    [(torch.bfloat16, (0.3, 0.7, 1.1)), (torch.float64, (0.3, 0.7, 1.1)), (torch.int32, (3, 5, 7))],
    ids=str,
)
@pytest.mark.slow
def test_arithmetic_with_a_changing_number_is_eagers_to_the_bit(dtype, values):
    def forward(_model, inputs, number):
        return [use(y, number) for use, y in zip(ARITHMETIC, inputs, strict=True)]

    def inputs():
        return [start.clone().requires_grad_(dtype.is_floating_point) for _ in ARITHMETIC]

    def results(run, number):
        outputs = run(given := inputs(), number)
        if dtype.is_floating_point:
            sum(output.sum() for output in outputs if output.requires_grad).backward()
        return outputs, [y.grad for y in given]

    start = torch.randn(6, 3, dtype=torch.float64) * 3
    start[0] = torch.tensor(values[::-1], dtype=torch.float64)  # on the bounds of the clamp
    start, model = start.to(dtype), nn.Linear(1, 1)
    step = snugfit.compile(model, (inputs(), values[0]), forward=forward, memory=oracle.AMPLE, backend="eager")
    for value in values:
        expected = results(lambda *args: forward(model, *args), value)
        torch.testing.assert_close(results(step, value), expected, rtol=0, atol=0)
    assert len(step.plans) == 2


def test_a_whole_exponent_costs_one_more_plan():
    assert len(assert_trains_like_eager(lambda: scheduled(torch.pow, (3, 4, 5, 2))).plans) == 2


def test_the_loss_stays_chunked_and_the_budget_holds(tmp_path):
    def forward(model, x, labels):
        n = settings["number"]
        logits = model[-1](F.dropout(model[:-1](x), n))
        return F.cross_entropy(logits / (1 + n), labels, label_smoothing=n) * n

    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.0)

    settings, model = {"number": FALLING[0]}, models.mlp(8, 8, 1024)
    batch = {"x": torch.randn(2048, 8), "labels": torch.randint(1024, (2048,))}
    budget = 2048 * 1024 * 4  # the logits alone
    options = {"forward": forward, "optimizer": sgd, "memory": budget, "backend": "eager"}
    step = snugfit.compile(model, (), batch, **options)
    for settings["number"] in FALLING:
        oracle.seed_all(0)
        loss = step(**batch)
        loss.backward()
        oracle.seed_all(0)
        oracle.assert_close(loss, forward(model, **batch))
    assert len(step.plans) == 2
    assert oracle.measured_peak(step, sgd, batch) <= budget
    step.plans[-1].save(tmp_path / "plan.json")
    assert "chunked" in snugfit.Plan.load(tmp_path / "plan.json").details


def keep_a_cumulative_average(mesh):
    def set_up():
        model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4, momentum=None))
        return Scenario(model=model)

    assert len(assert_trains_like_eager(set_up, mesh=mesh).plans) == 2


@pytest.mark.slow
def test_ranks_share_a_changing_float(two_ranks):
    two_ranks(keep_a_cumulative_average)


def part_at(mesh, parting):
    def forward(model, x):
        return F.dropout(model(x), rate).sum()

    rate, batch = FALLING[0], {"x": torch.randn(2, 4)}
    step = snugfit.compile(nn.Linear(4, 4), (), batch, forward=forward, backend="eager", mesh=mesh)
    for number in range(parting + 1):
        rate = FALLING[number] + 0.01 * mesh.get_rank() * (number == parting)
        with pytest.raises(snugfit.RankMismatchError) if number == parting else contextlib.nullcontext():
            step(**batch).backward()


@pytest.mark.parametrize("parting", [1, 2], ids=["while planning", "afterwards"])
def test_ranks_whose_floats_differ_all_get_an_error(two_ranks, parting):
    two_ranks(part_at, parting)


@pytest.mark.parametrize(("kind", "both_ways"), [(nn.LSTM, False), (nn.GRU, True)])
def test_recurrent_layers_have_dropout_between_them(kind, both_ways):
    def forward(model, x):
        output, state = model(x)
        return output.sin().mean() + state[-1].cos().mean()

    def set_up():
        model = kind(4, 4, num_layers=2, dropout=0.4, batch_first=True, bidirectional=both_ways)
        return Scenario(forward, model, [{"x": torch.randn(3, 2, 4)} for _ in range(2)])

    assert_trains_like_eager(set_up)
