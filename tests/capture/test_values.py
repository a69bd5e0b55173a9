"""Python may read any value that does not depend on the weights, and may assert things about those that do."""

import copy
import itertools
import random
import traceback

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers.utils import torch_compilable_check

import snugfit
from tests.support import oracle
from tests.support.scenarios import LayerDrop, Scenario, assert_trains_like_eager, mean_sine

LENGTHS = [[2, 4], [5, 1], [3, 3], [2, 4]]  # of two sequences, packed into six rows


def packed_batches():
    return [{"x": torch.randn(6, 4), "lengths": torch.tensor(lengths)} for lengths in LENGTHS]


def packed(use):
    return Scenario(lambda model, x, lengths: use(model(x), x, lengths).sin().mean(), batches=packed_batches())


# Each takes the model's output, its input, and the lengths.
NUMBERS = {
    "item": lambda y, x, lengths: y / x.abs().max().item(),
    "float": lambda y, x, lengths: y * float(x.std()),
    "int": lambda y, x, lengths: y / int(lengths[0]),
    "tolist": lambda y, x, lengths: y * sum(x[0].tolist()),
    "numpy": lambda y, x, lengths: y * float(np.median(x.numpy())),
    "a constant": lambda y, x, lengths: y * sum(torch.arange(2, y.shape[0]).tolist()),
    "a draw": lambda y, x, lengths: y * torch.rand(()).item(),
    "a draw between two masks": lambda y, x, lengths: F.dropout(F.dropout(y) * torch.rand(()).item()),
    "a draw that is also used whole": lambda y, x, lengths: y * (noise := torch.randn(4)) / noise.norm().item(),
    "a copy that was changed in place": lambda y, x, lengths: y * x.clone().mul_(2).add_(1)[0, 0].item(),
    "a tensor that has only the output's shape": lambda y, x, lengths: y / torch.ones_like(y).sum().item(),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_value_may_be_read_as_a_number(name):
    assert len(assert_trains_like_eager(lambda: packed(NUMBERS[name])).plans) <= 2


SIZES = {
    "split": lambda y, x, lengths: torch.stack([part.mean(0) for part in y.split(lengths.tolist())]),
    "slice": lambda y, x, lengths: y[: lengths.max()],
    "arange": lambda y, x, lengths: y[torch.arange(lengths[0])],
    "loop": lambda y, x, lengths: torch.cat([y[:length].cumsum(0) for length in lengths]),
    "view": lambda y, x, lengths: y.view(torch.div(y.shape[0], 2, rounding_mode="trunc"), -1).softmax(1),
    "repeat_interleave": lambda y, x, lengths: y[:2].repeat_interleave(lengths, dim=0) * y,
    "nonzero": lambda y, x, lengths: y[(x[:, 0] > x[:, 0].min()).nonzero(as_tuple=True)],
    "unique": lambda y, x, lengths: y[lengths.unique()],
    "one_hot": lambda y, x, lengths: F.one_hot(lengths).sum(0)[:, None] * y[0],
    "a drawn crop": lambda y, x, lengths: y[torch.randint(4, ()).item() :],
}


@pytest.mark.parametrize("name", SIZES)
def test_a_value_may_choose_a_size(name):
    assert_trains_like_eager(lambda: packed(SIZES[name]))


BRANCHES = {
    "if": lambda y, x, lengths: y.cos() if lengths[0] > 2 else y,
    "any": lambda y, x, lengths: y.cos() if (lengths == 1).any() else y,
    "in": lambda y, x, lengths: y.cos() if 4 in lengths else y,
    "equal": lambda y, x, lengths: y.cos() if torch.equal(lengths, lengths.flip(0)) else y,
    "a coin": lambda y, x, lengths: y.cos() if torch.rand(()) < 0.6 else y,
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_value_may_choose_a_branch_and_each_branch_is_planned_once(name):
    assert len(assert_trains_like_eager(lambda: packed(BRANCHES[name])).plans) == 2


@pytest.mark.parametrize("use", [NUMBERS["item"], SIZES["split"]], ids=["number", "size"])
def test_values_are_read_on_the_default_back_end(use):
    def set_up():
        # In float32, thousands of equal terms round differently in each order of summing.
        batches = [{"x": torch.randn(6000, 4).double(), "lengths": 1000 * torch.tensor(each)} for each in LENGTHS[:3]]
        scenario = packed(use)
        return Scenario(scenario.forward, scenario.model.double(), batches)

    assert_trains_like_eager(set_up, backend=None)


def test_a_draw_that_was_read_is_the_one_that_backward_recomputes_from():
    def forward(model, x):
        for layer in model:
            noise = torch.rand_like(x[:, :1])
            x = F.dropout(layer(x)).tanh() * (noise if noise.max() < 2 else 0)
        return x.sum()

    def set_up():
        model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4)))
        return Scenario(forward, model, [{"x": torch.randn(256, 16)} for _ in range(2)])

    assert_trains_like_eager(set_up, tight=True)


def test_a_buffer_that_counts_steps_may_be_read():
    class WarmingUp(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("steps", torch.tensor(0))

        def forward(self, x):
            self.steps += 1
            return super().forward(x.cos() if self.steps > 2 else x) / self.steps.item()

    assert_trains_like_eager(lambda: Scenario(model=WarmingUp()))


def test_batch_norm_may_keep_a_cumulative_average():
    def set_up():
        return Scenario(model=nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4, momentum=None)))

    assert len(assert_trains_like_eager(set_up).plans) <= 2


def test_text_made_from_an_input_shows_its_values():
    def set_up():
        log = []

        def forward(model, x, lengths):
            log.append(f"{lengths} {lengths.sum()} {x.mean():.3f}")
            return mean_sine(model, x)

        return Scenario(forward, batches=packed_batches(), observe=lambda: log)

    assert len(assert_trains_like_eager(set_up).plans) == 1


def with_masked_rows(y, mask, row):
    y = y.clone()
    y[torch.tensor(mask)] = row
    return y


# Each takes the model's output and an array of flags for its rows.
MASKS = {
    "from_numpy": lambda y, mask: y * torch.from_numpy(mask)[:, None],
    "as_tensor": lambda y, mask: y.masked_fill(torch.as_tensor(mask)[:, None], 0),
    "new_tensor": lambda y, mask: y * y.new_tensor(mask.tolist())[:, None],
    "a number is assigned": lambda y, mask: with_masked_rows(y, mask, 0),
    "a learned row is assigned": lambda y, mask: with_masked_rows(y, mask, y.mean(0)),
    "an order": lambda y, mask: y[np.argsort(mask)].cumsum(0),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_from_numpy_does_not_cost_a_plan_for_each_draw(name):
    def set_up():
        return Scenario(lambda model, x: MASKS[name](model(x), np.random.rand(len(x)) < 0.5).sin().mean())

    assert len(assert_trains_like_eager(set_up).plans) <= 2


def test_an_array_that_is_reused_within_a_call_is_read_as_it_then_was():
    def forward(model, x):
        scratch = np.empty(4, dtype=np.float32)
        for _ in range(2):
            scratch[:] = np.random.rand(4)
            x = model(x) * torch.tensor(scratch)
        return x.sin().mean()

    assert len(assert_trains_like_eager(lambda: Scenario(forward)).plans) <= 2


@pytest.mark.parametrize("draw", [lambda: torch.rand([]), random.random], ids=["torch", "random"])
def test_layer_drop_draws_as_in_eager(draw):
    def set_up():
        model = LayerDrop(lambda _: draw() < 0.4, dropout=0.25)
        return Scenario(model=model, observe=lambda: model.ran)

    assert_trains_like_eager(set_up)


def test_layer_drop_costs_a_plan_for_each_number_of_layers():
    subsets = list(itertools.product([False, True], repeat=4))

    def set_up():
        skipped = []
        model, batches = LayerDrop(lambda layer: skipped[-1][layer]), [{"x": torch.randn(6, 4)} for _ in subsets]
        return Scenario(model=model, batches=batches, before_step=lambda number: skipped.append(subsets[number]))

    assert len(assert_trains_like_eager(set_up).plans) <= 5


def python_assert(is_fine):
    assert is_fine.all(), "too large"


def raised_by_hand(is_fine):
    if not is_fine.all():
        raise ValueError("too large")


# Each takes a tensor of flags.
TORCH_ASSERTIONS = {
    "_assert": lambda is_fine: torch._assert(is_fine.all(), "too large"),
    "_assert_async": lambda is_fine: torch._assert_async(is_fine.all(), "too large"),
    "_check": lambda is_fine: torch._check(is_fine.all().item(), lambda: "too large"),
    "_check_tensor_all": lambda is_fine: torch._check_tensor_all(is_fine, lambda: "too large"),
    "transformers": lambda is_fine: torch_compilable_check(is_fine.all(), "too large"),
}
ASSERTIONS = TORCH_ASSERTIONS | {"assert": python_assert, "raise": raised_by_hand}


def assert_checks_as_in_eager(check, is_about_weights, backend="eager"):
    def forward(model, x):
        y = model(x)
        check((y if is_about_weights else x).abs() < 100)
        return y.sin().mean()

    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    reference, step = copy.deepcopy(model), snugfit.compile(model, (x,), forward=forward, backend=backend)
    oracle.assert_same_backward(step, reference, x, forward=forward)
    with pytest.raises(Exception, match="too large") as expected:
        forward(reference, x * 1e6)
    with pytest.raises(expected.type, match="too large") as found:
        step(x * 1e6).backward()
    line = [frame.lineno for frame in traceback.extract_tb(expected.tb) if frame.filename == __file__][-1]
    report = "".join(traceback.format_exception(found.value))
    assert f"{__file__}:{line}" in report or f'"{__file__}", line {line},' in report
    step.zero_grad(), reference.zero_grad()
    oracle.assert_same_backward(step, reference, x, forward=forward)
    assert len(step.plans) == 1


@pytest.mark.parametrize("name", ASSERTIONS)
def test_an_assertion_about_an_input_raises_at_the_users_line(name):
    assert_checks_as_in_eager(ASSERTIONS[name], is_about_weights=False)


@pytest.mark.parametrize("name", TORCH_ASSERTIONS)
def test_an_assertion_about_an_activation_raises_at_the_users_line(name):
    assert_checks_as_in_eager(ASSERTIONS[name], is_about_weights=True)


def test_an_assertion_is_made_on_the_default_back_end():
    assert_checks_as_in_eager(ASSERTIONS["_assert"], is_about_weights=True, backend=None)


@pytest.mark.parametrize(
    "forward",
    [
        lambda model, x: model(x) if model(x).sum() > 0 else x,
        lambda model, x: model(x) / model.weight.norm().item(),
        lambda model, x: model(x) * sum(model(x).detach()[0].tolist()),
        lambda model, x: x[model(x) > 0].sum(),
        lambda model, x: model(x) * x.clone().copy_(model(x).detach()).max().item(),
        lambda model, x: model(x) * ((own := x.clone())[0].add_(model.bias.detach()), own.max().item())[1],
    ],
    ids=["branch", "weight", "detached", "size", "copied in", "written through a view"],
)
def test_a_value_that_depends_on_the_weights_is_refused_at_the_users_line(forward):
    with pytest.raises(snugfit.CaptureError) as error:
        snugfit.compile(nn.Linear(4, 4), (torch.randn(3, 4),), forward=forward, backend="eager")
    assert str(error.value).startswith(f"{__file__}:{forward.__code__.co_firstlineno}: ")
