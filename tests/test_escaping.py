import pytest
import torch
from torch import nn

import snugfit
from snugfit.escaping import printable
from tests.support import models

NAME, SHOWN = "\x1b[2J\r\x9b\u202e[bold]", r"\x1b[2J\r\x9b\u202e[bold]"


def named(module):
    return nn.ModuleDict({NAME: module})


def forward(model, x):
    return model[NAME](x).square().mean()


def is_safe(text):
    return text.replace("\n", "").isprintable()


def test_text_in_any_script_is_left_alone():
    assert printable(text := "café\u00a0模型 می\u200cشود 👩\u200d🎨 C:\\models") == text


def test_a_modules_name_is_shown_as_text_in_a_refusal_a_plan_and_its_report(tmp_path):
    model, x = named(models.mlp(8, 256, 8)), torch.empty(4096, 8)
    with pytest.raises(snugfit.BudgetError) as refusal:
        snugfit.plan(model, (x,), forward=forward, memory=1)
    plan = snugfit.plan(model, (x,), forward=forward, memory=refusal.value.minimum)
    plan.report(tmp_path / "plan.html")
    for text in (str(refusal.value), str(plan), (tmp_path / "plan.html").read_text()):
        assert SHOWN in text and is_safe(text)
    assert is_safe(plan.code)


def test_so_it_is_in_other_errors(tmp_path):
    with pytest.raises(ValueError) as without_values:
        snugfit.plan(named(nn.LazyLinear(8)), (torch.empty(2, 8),), forward=forward)
    with pytest.raises(snugfit.PlanError) as missing:
        snugfit.Plan.load(tmp_path / NAME)
    for error in (without_values, missing):
        assert SHOWN in str(error.value) and is_safe(str(error.value))
