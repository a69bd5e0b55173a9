import sys

import pytest
import torch

import snugfit
from snugfit.capture.tape import tracer


@pytest.mark.parametrize(
    ("is_terminal", "rank", "speaks"), [(True, "0", True), (True, "1", False), (False, "0", False)]
)
def test_only_rank_0_speaks_and_only_on_a_terminal(is_terminal, rank, speaks, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("TERM", "xterm")
    snugfit.compile(torch.nn.Linear(4, 4), (torch.ones(2, 4),), backend="eager")
    output, errors = capsys.readouterr()
    assert (output, "capturing the step" in errors, bool(errors)) == ("", speaks, speaks)


def test_a_step_past_the_limit_is_refused_as_soon_as_it_gets_there(monkeypatch):
    def endless(model, x):
        while True:
            x = model(x)

    monkeypatch.setattr(tracer, "MOST_OPS", 100)
    with pytest.raises(snugfit.CaptureError, match="more than 100 ops"):
        snugfit.plan(torch.nn.Linear(4, 4), (torch.ones(2, 4),), forward=endless)
