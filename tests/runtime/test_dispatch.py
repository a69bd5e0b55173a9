"""A call never runs a plan that was made for something else."""

import collections
import copy
import dataclasses
import functools
import types

import numpy as np
import torch
from torch import nn

import snugfit
from tests.support import models, oracle, settings


def total(model, x):
    return model(x).square().mean()


def pair(model, x, forward=total):
    reference = copy.deepcopy(model)
    return snugfit.compile(model, (x,), forward=forward, backend="eager"), reference


def test_train_eval_train():
    x = torch.randn(16, 4)
    step, reference = pair(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2)), x)
    for mode in (True, False, True):
        oracle.assert_same_backward(step.train(mode), reference.train(mode), x, forward=total)
        oracle.assert_same_state(step, reference)
    assert len(step.plans) == 2
    for model in (step, reference):
        model.get_submodule("1").eval()
    oracle.assert_same_backward(step, reference, x, forward=total)


def test_freezing_and_unfreezing():
    x = torch.randn(3, 4)
    step, reference = pair(models.mlp(4, 8, 2), x)
    for trainable in (False, True):
        for model in (step, reference):
            model.zero_grad()
            model.get_submodule("0").requires_grad_(trainable)
        oracle.assert_same_backward(step, reference, x, forward=total)
    assert len(step.plans) == 2


def test_no_grad_inference_mode_and_autocast():
    x = torch.randn(3, 4)
    step, reference = pair(models.mlp(4, 8, 2), x, forward=lambda model, x: model(x))
    for context in (
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.bfloat16),
        torch.enable_grad,
    ):
        with context():
            output, expected = step(x), reference(x)
        assert output.requires_grad == expected.requires_grad
        torch.testing.assert_close(output, expected)


def test_changed_attributes_hooks_children_and_dtypes():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.settings, self.table = nn.Linear(4, 4), {"power": 1}, torch.ones(4)
            self.register_buffer("shift", torch.zeros(4))

        def forward(self, x):
            return (self.layer(x.to(self.shift.dtype)) * self.table + self.shift) ** self.settings["power"]

    changes = [
        lambda model: model.settings.update(power=2),
        lambda model: setattr(model, "table", torch.full((4,), 3.0)),
        lambda model: model.layer.register_forward_hook(lambda _module, _args, output: output + 1),
        lambda model: setattr(model, "layer", nn.Sequential(model.layer, nn.Tanh())),
        lambda model: model.double(),
    ]
    free_changes = [lambda model: model.table.add_(1), lambda model: setattr(model, "shift", model.shift + 1)]
    model, x = Scaled(), torch.randn(3, 4)
    step, reference = pair(model, x)
    for change in changes + free_changes:
        change(model), change(reference)
        oracle.assert_same_backward(step, reference, x, forward=total)
    assert len(step.plans) == len(changes)  # another table needs none


def test_the_variables_and_modules_that_forward_reads_from_outside():
    weight, config, teacher = (
        1.0,
        types.SimpleNamespace(power=2, step=0),
        nn.Sequential(nn.Linear(4, 2), nn.Dropout()),
    )
    teacher.requires_grad_(False)

    def forward(model, x):
        return weight * ((model(x) - teacher(x)) ** config.power).sum()

    x = torch.randn(3, 4)
    step, reference = pair(models.mlp(4, 8, 2), x, forward)
    weight = 0.5
    for change in (lambda: None, lambda: setattr(config, "power", 3), teacher.eval):
        change()
        oracle.assert_same_backward(step, reference, x, forward=forward)
    assert len(step.plans) == 4


class Weighted:
    def __init__(self):
        self.weights = [1.0]

    def __call__(self, model, x):
        return self.weights[0] * total(model, x)


class Tempered(nn.Linear):
    temperature = 1.0

    def forward(self, x):
        return super().forward(x) * GAIN / self.temperature


GAIN = 1.0


def test_settings_are_followed_wherever_they_are_kept(monkeypatch):
    config, options, loss = types.SimpleNamespace(loss={"weight": 1.0}), {"shift": 0.0}, Weighted()

    def forward(model, x, options):
        return config.loss["weight"] * loss(model, x + options["shift"])

    forward, x = functools.partial(forward, options=options), torch.randn(3, 4)
    step, reference = pair(Tempered(4, 2), x, forward)
    for change in (
        lambda: config.loss.update(weight=2.0),
        lambda: options.update(shift=1.0),
        lambda: loss.weights.insert(0, 3.0),
        lambda: monkeypatch.setattr(Tempered, "temperature", 4.0),
        lambda: monkeypatch.setitem(globals(), "GAIN", 5.0),
        lambda: [setattr(model, "temperature", 6.0) for model in (step, reference)],
    ):
        change()
        oracle.assert_same_backward(step, reference, x, forward=forward)


def test_sets_and_deques_are_followed():
    terms = {"square"}

    def forward(model, x):
        y = model(x) * model.scales[-1]
        return sum(getattr(y, name)().sum() for name in sorted(terms))

    model, x = models.mlp(4, 2), torch.randn(3, 4)
    model.scales = collections.deque([1.0], maxlen=1)
    step, reference = pair(model, x, forward)
    reference.scales = model.scales
    for change in (
        lambda: model.scales.append(2.0),
        lambda: terms.add("abs"),
        lambda: terms.symmetric_difference_update({"abs", "tanh"}),
    ):
        change()
        oracle.assert_same_backward(step, reference, x, forward=forward)


def test_state_that_forward_does_not_read_costs_no_plan():
    model, x, log = models.mlp(4, 8, 2), torch.randn(3, 4), types.SimpleNamespace(scale=2, step=0)
    step = snugfit.compile(model, (x,), forward=lambda model, x: log.scale * model(x), backend="eager")
    for index in range(3):
        model.global_step = log.step = index
        step(x)
    assert len(step.plans) == 1


def test_a_loss_kept_under_the_name_that_forward_uses_costs_no_plan(monkeypatch):
    class Trainer:
        def forward(self, model, x):
            output = types.SimpleNamespace(loss=total(model, x))
            return output.loss

    trainer, x = Trainer(), torch.randn(3, 4)
    trainer.loss = 0.0
    monkeypatch.setitem(globals(), "loss", 0.0)
    step = snugfit.compile(models.mlp(4, 8, 2), (x,), forward=trainer.forward, backend="eager")
    for _ in range(3):
        trainer.loss = globals()["loss"] = step(torch.randn(3, 4)).item()
    assert len(step.plans) == 1


def test_a_branch_on_a_size_or_a_flag_gets_a_plan_for_each_side():
    def forward(model, x, negate=False):
        y = model(x) if x.shape[1] > 5 else model(x).tanh()
        return (-y if negate else y).sum() / x.shape[1] ** 0.5

    step, reference = pair(models.mlp(4, 8, 2), torch.randn(4, 9, 4), forward)
    for shape, plans in (((3, 6, 4), 1), ((2, 5, 4), 2), ((2, 3, 4), 2), ((1, 7, 4), 3)):
        oracle.assert_same_backward(step, reference, torch.randn(shape), forward=forward)
        assert len(step.plans) == plans
    oracle.assert_same_backward(step, reference, torch.randn(4, 9, 4), forward=forward, negate=True)


def test_inputs_may_be_sliced_transposed_or_expanded():
    def forward(model, x):
        return model(x).sum() + x.as_strided((2,), (1,), x.storage_offset()).sum()

    data = torch.randn(8, 8)
    step, reference = pair(models.mlp(4, 8, 2), data[:4, :4].contiguous())
    for x in (data[:4, 2:6], data[:4, :4].t(), data[0, :4].expand(4, 4), data.view(16, 4)[5:9]):
        oracle.assert_same_backward(step, reference, x, forward=total)
    step, reference = pair(models.mlp(4, 8, 2), data.view(16, 4)[:4], forward)
    oracle.assert_same_backward(step, reference, data.view(16, 4)[5:9], forward=forward)


class Helped(nn.Linear):
    def forward(self, x):
        return self.scaled(super().forward(x)) * settings.TABLE[0] * settings.by_name(self.key)

    def scaled(self, x):
        return x * OFFSET


OFFSET = 1.0


def test_variables_are_followed_through_hooks_methods_other_modules_and_arrays(monkeypatch):
    model, x, strength = Helped(4, 2), torch.randn(3, 4), [1.0]
    model.key = "a"
    model.register_forward_hook(lambda _module, _args, output: output + strength[0])
    step, reference = pair(model, x)
    monkeypatch.setattr(settings, "TABLE", np.ones(2))
    for change in (
        lambda: None,
        lambda: strength.__setitem__(0, 2.0),
        lambda: monkeypatch.setitem(globals(), "OFFSET", 3.0),
        lambda: settings.TABLE.fill(0.5),
        lambda: monkeypatch.setitem(settings.WEIGHTS, "a", 4.0),
    ):
        change()
        oracle.assert_same_backward(step, reference, x, forward=total)


@dataclasses.dataclass(slots=True)
class Slotted:
    weight: float = 1.0


SLOTTED, RETURNED, DEFAULT = Slotted(), types.SimpleNamespace(factor=1.0), types.SimpleNamespace(shift=0.0)


def returned():
    return RETURNED


def test_variables_are_followed_through_slots_results_and_keyword_defaults(monkeypatch):
    def forward(model, x, *, options=DEFAULT):
        return total(model, x + options.shift) * SLOTTED.weight * returned().factor * model.own.weight

    model, x = models.mlp(4, 2), torch.randn(3, 4)
    model.own = Slotted()
    step, reference = pair(model, x, forward)
    reference.own = model.own
    for owner, name in ((SLOTTED, "weight"), (RETURNED, "factor"), (DEFAULT, "shift"), (model.own, "weight")):
        monkeypatch.setattr(owner, name, 2.0)
        oracle.assert_same_backward(step, reference, x, forward=forward)
