"""A call with new sizes, or a new number, gets its signatures from the plan's templates and not from fake tensors."""

import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import snugfit
from benchmarks.tiny_models import TASK_OF, build
from snugfit.capture.tape.signatures import Inference
from snugfit.capture.tape.take import Take
from snugfit.capture.tape.templates import Templates
from tests.support import oracle
from tests.support.scenarios import Scenario, assert_trains_like_eager, mean_sine


@pytest.fixture
def inferred(monkeypatch):
    """The calls that were run on fake tensors."""
    calls, usual = [], Inference.signature
    monkeypatch.setattr(Inference, "signature", lambda self, call: calls.append(call) or usual(self, call))
    return calls


@pytest.fixture
def foreseen(monkeypatch):
    """The signatures that templates gave. Afterwards each must be what fake tensors give."""
    signatures, usual, infer = [], Templates.signature, Inference.signature

    def noted(self, call, shapes):
        if signature := usual(self, call, shapes):
            signatures.append(signature)
        return signature

    monkeypatch.setattr(Templates, "signature", noted)
    yield signatures
    for signature in signatures:
        expected = infer(Inference(), signature.call)
        for name in ("results", "reads", "writes", "draws", "has_effect"):
            assert getattr(signature, name) == getattr(expected, name), signature.call


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_new_length_runs_nothing_on_fake_tensors(architecture, inferred, foreseen):
    task, model, reference = TASK_OF[architecture], build(architecture), build(architecture)
    step = snugfit.compile(model, (), task.batch(4, 12), forward=task.loss, memory=oracle.AMPLE, backend="eager")
    inferred.clear()
    for rows, length in ((4, 11), (3, 7), (3, 3)):
        oracle.assert_same_backward(step, reference, forward=task.loss, **task.batch(rows, length))
    assert foreseen and not inferred


# Each takes the model's output, of shape (rows, length, 4).
LAYOUTS = {
    "a slice that may be the whole": lambda y: y[:, :5].contiguous().mul_(2) + y[:, :5],
    "a reshape that may be a view": lambda y: y[:, :5].reshape(-1, 4).mul_(2).sum() + y,
    "an offset": lambda y: y[:, -2:] * y[:, 1:3].storage_offset(),
    "a squeeze": lambda y: y[:, 1:].squeeze().cumsum(1),
    "a transpose in place": lambda y: y.clone().transpose_(0, 1).cumsum(0),
    "as many results as positions": lambda y: sum(y.unbind(1)[1:]),
    "draws before one that is read": lambda y: F.dropout(y) * torch.randn(y.shape) * torch.rand(()).item(),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_sizes_at_which_torch_takes_another_path_train_like_eager(name, foreseen):
    def set_up():
        batches = [{"x": torch.randn(*sizes, 4)} for sizes in ((3, 8), (2, 8), (3, 7), (3, 5), (3, 3), (1, 4))]
        return Scenario(lambda model, x: LAYOUTS[name](model(x).clone()).sin().mean(), batches=batches)

    assert_trains_like_eager(set_up)
    assert foreseen


def test_an_annealed_number_needs_neither_fake_tensors_nor_a_tape(inferred, foreseen, monkeypatch):
    model, x = nn.Linear(4, 4), torch.randn(6, 4)

    def forward(model, x, weight):
        return mean_sine(model, x) * weight

    step = snugfit.compile(model, (x, 0.9), forward=forward, memory=oracle.AMPLE, backend="eager")
    step(x, 0.8).backward()
    inferred.clear()
    monkeypatch.delattr(Take, "tape")
    for weight in (0.7, 0.6):
        oracle.assert_close(step(x, weight), forward(model, x, weight))
    assert len(foreseen) == 2 and not inferred


def test_a_rehearsal_does_not_watch_inference(monkeypatch):
    profiles, usual = [], Inference.signature
    monkeypatch.setattr(Inference, "signature", lambda *args: profiles.append(sys.getprofile()) or usual(*args))
    snugfit.compile(nn.Linear(4, 4), (torch.randn(6, 4),), forward=mean_sine, memory=oracle.AMPLE, backend="eager")
    assert set(profiles) == {None}
