"""Step hooks run once for each step, and see what they would in eager."""

import copy

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import snugfit
from tests.support import oracle
from tests.support.forcing import only_tier
from tests.support.models import TinyWords, next_word_loss, word_batches


def compare(add_hooks):
    """Returns the step. The hooks, which come after planning, must log the same as in eager."""
    model, batches, logs = TinyWords(), word_batches(), ([], [])
    reference = copy.deepcopy(model)
    ours, theirs = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference))
    with only_tier("mixed plain"):
        train = snugfit.train_step(model, ours, kwargs=batches[0], forward=next_word_loss, backend="eager")
    for hooked in zip((model, reference), (ours, theirs), logs, strict=True):
        add_hooks(*hooked)
    oracle.assert_same_steps(train, model, reference, theirs, batches, next_word_loss)
    assert logs[0] == pytest.approx(logs[1], rel=1e-4) != []
    return train


def total(tensors):
    return sum(each.abs().sum().item() for each in tensors)


def test_hooks_that_leave_gradients_alone_cost_no_memory():
    def add_hooks(model, optimizer, log):
        def before(optimizer, *_):
            optimizer.param_groups[0]["lr"] *= 0.5
            log.append(total(optimizer.param_groups[0]["params"]))

        optimizer.register_step_pre_hook(before)
        optimizer.register_step_post_hook(lambda *_: log.append(total(model.parameters())))

    assert len(compare(add_hooks).plans) == 1


def test_a_global_hook_runs_once():
    stepped = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: stepped.append(optimizer)):
        compare(lambda _model, _optimizer, log: log.append(0))
    assert len(stepped) == 2 * len(word_batches())


class Logger:
    def __init__(self, model, log):
        self.model, self.log = model, log

    def note(self):
        self.log.append(total(each.grad for each in self.model.parameters()))


def reading_after(model, optimizer, log):
    logger = Logger(model, log)
    optimizer.register_step_post_hook(lambda *_: logger.note())


def decaying_before(model, optimizer, log):
    optimizer.register_step_pre_hook(torch.no_grad()(lambda *_: log.append(model.table.weight.mul_(0.5).sum().item())))


def masking_a_gradient(model, _optimizer, log):
    model.table.weight.register_hook(lambda gradient: log.append(total([gradient])) or gradient.tril())


def zeroing_after(_model, optimizer, log):
    optimizer.register_step_post_hook(lambda optimizer, *_: (log.append(0), optimizer.zero_grad()))


def replacing_step(model, optimizer, log):
    step = optimizer.step
    optimizer.step = lambda: (Logger(model, log).note(), step())


@pytest.mark.parametrize(
    "add_hooks", [reading_after, decaying_before, masking_a_gradient, zeroing_after, replacing_step]
)
def test_whatever_needs_gradients_gets_them(add_hooks):
    assert "all are held" in compare(add_hooks).plans[-1].details["gradients"]


def test_a_hook_that_reads_gradients_unforeseen_is_stopped_and_then_served():
    model, batch, log = TinyWords(), word_batches()[0], []
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), copy.deepcopy(model)
    train = snugfit.train_step(model, optimizer, kwargs=batch, forward=next_word_loss, backend="eager")
    optimizer.register_step_pre_hook(lambda *_: log.append(getattr(model.table.weight, "GRAD".lower())))
    with pytest.raises(snugfit.PlanError, match="reads gradients"):
        train(**batch)
    oracle.assert_same_state(model, before, tolerance=0)
    train(**batch)
    assert [type(each) for each in log] == [torch.Tensor]
