"""What a whole training step does beside the plain update, and what it refuses."""

import contextlib
import copy
import functools
import itertools
import os
import signal

import pytest
import torch
from torch import nn

import snugfit
from snugfit.cost import meter
from snugfit.distributed import checkpoints
from tests.support import oracle
from tests.support.forcing import data_parallel, only_tier, small_weights_in_pieces
from tests.support.models import TinyWords, mlp, next_word_loss, word_batches

SGD = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
ADAMW = functools.partial(torch.optim.AdamW, lr=0.01, eps=0.01)


class Pair:
    """A planned step, and an eager twin."""

    def __init__(self, model=None, forward=next_word_loss, tier="mixed weights", make=SGD, batches=None, **options):
        self.model, self.batches, self.forward = model or TinyWords(), batches or word_batches(), forward
        self.reference, self.mesh, self.max_norm = (
            copy.deepcopy(self.model),
            options.get("mesh"),
            options.get("max_grad_norm"),
        )
        self.ours, self.theirs = make(self.model.parameters()), make(self.reference.parameters())
        example = oracle.own_rows(self.batches[0], self.mesh)
        with only_tier(tier) if tier else contextlib.nullcontext(), small_weights_in_pieces():
            self.train = snugfit.train_step(
                self.model, self.ours, (), example, forward=forward, backend="eager", **options
            )

    def assert_same_steps(self, tolerance=1e-4):
        given = self.train, self.model, self.reference, self.theirs, self.batches, self.forward
        oracle.assert_same_steps(*given, self.max_norm, self.mesh, tolerance)


# Clipping.


@pytest.mark.parametrize("max_norm", [0.05, 1e3])
@pytest.mark.parametrize("policy", ["", ", keeping 60%", ", keeping 0%"])
def test_clipping_is_exact_whatever_is_kept(policy, max_norm):
    pair = Pair(TinyWords(is_tied=True, dropout=0.3), tier=f"mixed weights{policy}", max_grad_norm=max_norm)
    pair.assert_same_steps()
    assert ("kept until" in pair.train.plan.details["gradients"]) == ("keeping 0%" not in policy)
    assert ("second_pass" in pair.train.plan.code) == bool(policy)


def test_a_norm_that_is_only_logged_keeps_no_gradient():
    pair = Pair(TinyWords(is_tied=True), max_grad_norm=float("inf"))
    pair.assert_same_steps()
    assert "used up" in pair.train.plan.details["gradients"]


def squares(model, x):
    return model(x).square().mean()


def test_a_gradient_is_kept_as_its_factors_where_those_are_smaller():
    batches = [{"x": torch.randn(2, 32)} for _ in range(2)]
    pairs = [
        Pair(mlp(*[32] * 20), squares, tier, batches=batches, max_grad_norm=1e-3)
        for tier in ("mixed plain", "mixed weights, factors")
    ]
    pairs[1].assert_same_steps()
    assert pairs[1].train.plan.peak_memory < 0.8 * pairs[0].train.plan.peak_memory


def test_a_second_pass_changes_statistics_and_outputs_only_once():
    model = nn.Sequential(*(each for _ in range(4) for each in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())))
    x = torch.randn(16, 8)
    pair = Pair(
        model,
        lambda model, x: ((y := model(x)).square().mean(), y),
        "mixed weights, keeping 0%",
        batches=[{"x": x}],
        max_grad_norm=0.01,
    )
    oracle.seed_all(0)
    expected = pair.reference(x)
    oracle.seed_all(0)
    oracle.assert_close(pair.train(x=x)[1], expected.detach())
    torch.testing.assert_close(dict(model.named_buffers()), dict(pair.reference.named_buffers()))


def under_float16(model, **batch):
    with torch.autocast(batch["words"].device.type, torch.float16):
        return next_word_loss(model, **batch)


def scale_like_eager(device, tier, max_norm):
    scalers = [torch.amp.GradScaler(device, init_scale=2.0**23, backoff_factor=1 / 64, growth_interval=2) for _ in "ab"]
    batches = [{name: each.to(device) for name, each in batch.items()} for batch in word_batches()]
    pair = Pair(TinyWords().to(device), under_float16, tier, batches=batches, scaler=scalers[0], max_grad_norm=max_norm)
    scales = []
    for batch in 2 * batches:
        pair.train(**batch)
        scalers[1].scale(under_float16(pair.reference, **batch)).backward()
        scalers[1].unscale_(pair.theirs)
        if max_norm:
            nn.utils.clip_grad_norm_(pair.reference.parameters(), max_norm)
        scalers[1].step(pair.theirs)
        scalers[1].update()
        pair.theirs.zero_grad()
        scales.append(scalers[0].get_scale())
        assert scalers[0].state_dict() == scalers[1].state_dict()
        oracle.assert_same_state(pair.model, pair.reference, tolerance=5e-3)
    assert scales[0] < 2**23 and max(scales) > min(scales), "a step was skipped, and the scale has grown again"


@pytest.mark.parametrize(("tier", "max_norm"), [("mixed plain", None), ("mixed weights, keeping 0%", 0.1)])
def test_a_scaler_skips_and_grows_as_in_eager(tier, max_norm):
    scale_like_eager("cpu", tier, max_norm)


@pytest.mark.gpu
@pytest.mark.slow
def test_a_scaler_skips_and_grows_as_in_eager_on_a_gpu():
    scale_like_eager("cuda", "mixed weights, keeping 0%", 0.1)


# Calls.


def accumulate_like_eager(mesh):
    torch.manual_seed(0)
    pair = Pair(max_grad_norm=0.1, mesh=mesh)
    pair.assert_same_steps()
    for batch in pair.batches[:2]:
        (loss := next_word_loss(pair.reference, **batch)).backward()
        oracle.assert_close(pair.train.accumulate(**oracle.own_rows(batch, mesh)), loss.detach())
    oracle.assert_same_gradients(pair.model, pair.reference)
    pair.assert_same_steps()
    assert len(pair.train.plans) == 2


def test_accumulated_gradients_are_part_of_the_next_update():
    accumulate_like_eager(None)


def test_accumulated_gradients_are_part_of_the_next_update_on_two_ranks(two_ranks):
    two_ranks(accumulate_like_eager)


def test_at_the_smallest_budget_it_evaluates_and_says_why_it_cannot_accumulate():
    model, batch = TinyWords(layers=6), word_batches(rows=2)[0]
    options = {"forward": next_word_loss, "backend": "eager"}
    with small_weights_in_pieces():
        train = oracle.smallest_train_step(model, SGD(model.parameters()), (), batch, **options)
        oracle.assert_close(train.evaluate(**batch), next_word_loss(model, **batch).detach())
        with pytest.raises(snugfit.BudgetError, match="since they are accumulated"):
            train.accumulate(**batch)
    assert torch.isfinite(train(**batch))


def test_the_result_comes_back_detached_and_only_its_loss_is_trained_on():
    def forward(model, words, labels):
        model.last = logits = model(words)
        return {"loss": logits.square().mean(), "logits": logits, "bias": model.head.bias, "rows": len(labels)}

    pair = Pair(forward=forward, tier=None)
    expected, found = forward(pair.reference, **pair.batches[0]), pair.train(**pair.batches[0])
    expected["loss"].backward()
    pair.theirs.step()
    torch.testing.assert_close(found, expected)
    assert not any(found[key].requires_grad for key in ("loss", "logits", "bias"))
    oracle.assert_same_state(pair.model, pair.reference)


def test_an_input_gets_its_gradient():
    ours, theirs = (torch.ones(4, 8, requires_grad=True) for _ in "ab")
    pair = Pair(mlp(8, 8, 8), squares, "mixed weights, keeping 0%", batches=[{"x": ours}], max_grad_norm=1e-3)
    pair.train(x=ours)
    oracle.eager_step(pair.reference, pair.theirs, squares, {"x": theirs})
    oracle.assert_close(ours.grad, theirs.grad)


def test_an_input_that_was_computed_from_a_weight_passes_its_gradient_on():
    pair = Pair(mlp(8, 8, 8), squares, batches=[{"x": torch.ones(4, 8)}], max_grad_norm=0.1)
    pair.train(x=pair.model[0](torch.ones(4, 8)))
    oracle.eager_step(pair.reference, pair.theirs, squares, {"x": pair.reference[0](torch.ones(4, 8))}, 0.1)
    pair.assert_same_steps()


def test_gradients_may_have_a_dtype_of_their_own():
    pair = Pair(TinyWords().bfloat16(), make=functools.partial(SGD, momentum=0, foreach=False))
    for weight in (*pair.model.parameters(), *pair.reference.parameters()):
        weight.grad_dtype = torch.float32
    pair.assert_same_steps(tolerance=2e-2)


def test_a_weight_that_is_also_read_through_an_alias_is_not_changed_early():
    def forward(model, x):
        return squares(model, model[0](x) @ model.alias)

    model, x = mlp(8, 8, 8), torch.randn(4, 8)
    reference = copy.deepcopy(model)
    for each in (model, reference):
        each.alias = each[-1].weight.detach()
    with only_tier("mixed plain"):
        train = snugfit.train_step(model, SGD(model.parameters()), (x,), forward=forward, backend="eager")
    oracle.assert_same_steps(lambda x: train(x), model, reference, SGD(reference.parameters()), [{"x": x}], forward)
    assert "shares its memory" in str(train.plan)


def test_weights_may_be_frozen_and_thawed():
    pair = Pair()
    for is_trained in (False, True):
        for model in (pair.model, pair.reference):
            model.table.requires_grad_(is_trained)
        pair.assert_same_steps()


def test_a_saved_plan_makes_the_same_code(tmp_path):
    first = Pair(tier="mixed weights, keeping 60%", max_grad_norm=0.1).train.plan
    first.save(tmp_path / "plan.json")
    assert Pair(tier=None, max_grad_norm=0.1, plan=tmp_path / "plan.json").train.plan.code == first.code


def test_on_paper_it_is_the_same_plan():
    model, options = TinyWords(), {"kwargs": word_batches()[0], "forward": next_word_loss, "max_grad_norm": 1.0}
    planned = snugfit.plan(model, optimizer=SGD, train_step=True, **options)
    assert (
        planned.details["gradients"]
        == snugfit.train_step(model, SGD(model.parameters()), **options).plan.details["gradients"]
    )


def test_a_lazy_model_trains_like_a_built_one():
    torch.manual_seed(0)
    reference = TinyWords()
    torch.manual_seed(0)
    with snugfit.LazyInitContext():
        model = TinyWords()
    optimizer, batches = ADAMW(model.parameters()), word_batches()
    train = snugfit.train_step(model, optimizer, kwargs=batches[0], forward=next_word_loss, backend="eager")
    oracle.assert_same_steps(train, model, reference, ADAMW(reference.parameters()), batches, next_word_loss)


# On a mesh.


def sums_of_each_gradient(mesh):
    torch.manual_seed(0)
    with data_parallel():
        pair = Pair(tier="mixed batch", batches=word_batches(rows=8), mesh=mesh)
    pair.assert_same_steps()
    return pair.train.plan.details["chunked"], pair.train.plan.anatomy.collectives, len(list(pair.model.parameters()))


def test_micro_batches_are_summed_over_ranks_once(two_ranks):
    (chunked, collectives, weights), _ = two_ranks(sums_of_each_gradient)
    assert "the whole step" in chunked
    assert sum(row.count for row in collectives if row.kind != "all_gather") <= weights + 3  # and the loss's own


def resume(mesh, folder):
    def start():
        torch.manual_seed(0)
        return Pair(
            TinyWords(is_tied=True), tier="mixed weights, keeping 60%", make=ADAMW, mesh=mesh, max_grad_norm=0.1
        )

    def losses(pair):
        return [pair.train(**oracle.own_rows(batch, mesh)).item() for batch in pair.batches]

    unbroken, resumed = start(), start()
    losses(unbroken)
    checkpoints.save_model(folder / "model", unbroken.model)
    checkpoints.save_optimizer(folder / "optimizer", unbroken.model, unbroken.ours)
    checkpoints.load_model(folder / "model", resumed.model)
    checkpoints.load_optimizer(folder / "optimizer", resumed.model, resumed.ours)
    assert losses(resumed) == losses(unbroken)


def test_a_run_resumes_from_a_distributed_checkpoint(two_ranks, tmp_path):
    two_ranks(resume, tmp_path)


def test_state_for_a_checkpoint_is_created_without_all_gradients():
    pair = Pair(TinyWords(words=1024), make=functools.partial(ADAMW, fused=True))
    assert meter.rise(pair.train.create_optimizer_state) < 2.6 * oracle.resident_bytes(pair.model, {})
    oracle.assert_same_state(pair.model, pair.reference, tolerance=0)
    assert len(pair.ours.state) == len(list(pair.model.parameters()))
    assert pair.ours.param_groups[0]["lr"] == pair.theirs.param_groups[0]["lr"]


def hook_on_one_rank(mesh):
    torch.manual_seed(0)
    pair, seen = Pair(mesh=mesh), []
    if mesh.get_rank():
        pair.ours.register_step_pre_hook(lambda *_: seen.append(pair.model.head.bias.grad is not None))
    pair.assert_same_steps()
    return seen


def test_one_ranks_hook_makes_all_ranks_hold_gradients(two_ranks):
    assert two_ranks(hook_on_one_rank) == [[], [True] * 3]


# Interruptions.


def before_the_third_call(optimizer, action):
    """Of the optimizer's own code."""
    calls, initialise = itertools.count(), optimizer._init_group
    optimizer._init_group = lambda *args: (next(calls) == 2 and action(), initialise(*args))[1]


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@pytest.fixture
def ctrl_c_raises():
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler


def test_ctrl_c_waits_for_the_end_of_the_update(ctrl_c_raises):
    pair = Pair()
    before_the_third_call(pair.ours, press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        pair.train(**pair.batches[0])
    oracle.eager_step(pair.reference, pair.theirs, next_word_loss, pair.batches[0])
    pair.assert_same_steps()


@pytest.mark.parametrize(
    ("action", "error"),
    [(lambda: 1 / 0, ZeroDivisionError), (lambda: (press_ctrl_c(), press_ctrl_c()), KeyboardInterrupt)],
)
def test_after_half_an_update_steps_and_saves_refuse(action, error, ctrl_c_raises):
    pair = Pair()
    before_the_third_call(pair.ours, action)
    with pytest.raises(error, match="only some weights"):
        pair.train(**pair.batches[0])
    steps = [functools.partial(each, **pair.batches[0]) for each in (pair.train, pair.train.accumulate)]
    for refused in (
        *steps,
        pair.model.state_dict,
        pair.model.head.state_dict,
        pair.ours.state_dict,
        pair.train.full_state_dict,
    ):
        with pytest.raises(snugfit.PartialUpdateError, match=error.__name__):
            refused()
    with pytest.raises(RuntimeError, match="size mismatch"):
        pair.model.load_state_dict(pair.reference.state_dict() | {"head.bias": torch.ones(1)})
    with pytest.raises(snugfit.PartialUpdateError):
        pair.model.state_dict()
    pair.model.load_state_dict(pair.reference.state_dict())
    pair.ours.load_state_dict(pair.theirs.state_dict())
    pair.assert_same_steps()


def test_half_an_update_can_be_accepted():
    pair = Pair()
    before_the_third_call(pair.ours, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pair.train(**pair.batches[0])
    pair.train.accept_partial_update()
    assert pair.model.state_dict().keys() == pair.reference.state_dict().keys()


def test_an_error_in_forward_changes_nothing():
    pair = Pair()
    with pytest.raises(IndexError):
        pair.train(**{name: each + 64 for name, each in pair.batches[0].items()})
    pair.assert_same_steps()


# Bad input.


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda model, words, labels: model(words), r"shape \[4, 12, 64\], not one float"),
        (lambda model, words, labels: None, "it returned None"),
        (lambda model, words, labels: {"logits": model(words)}, "begins with 'logits'"),
        (
            lambda model, **batch: {"aux": model(batch["words"]).sum(), "loss": next_word_loss(model, **batch)},
            "in front of 'loss'",
        ),
        (lambda model, **batch: next_word_loss(model, **batch).detach(), "depends on no trainable weight"),
    ],
)
def test_a_forward_without_a_loss_is_refused(forward, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Pair(forward=forward)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"make": lambda weights: SGD(list(weights)[1:])}, "lacks 1 .* table.weight"),
        ({"make": lambda weights: SGD([*weights, nn.Parameter(torch.ones(7))])}, r"not the model's.*\[7\]"),
        ({"make": lambda weights: torch.optim.AdamW}, "must be an optimizer.*not AdamW"),
        ({"max_grad_norm": 0}, "above 0"),
        ({"max_grad_norm": "1"}, "a number or None"),
        ({"scaler": 65536}, "GradScaler"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Pair(**options)


def test_gradients_from_outside_are_refused_and_kept():
    pair = Pair()
    pair.train.accumulate(**pair.batches[0])
    pair.ours.zero_grad()
    pair.assert_same_steps()
    next_word_loss(pair.model, **pair.batches[0]).backward()
    with pytest.raises(snugfit.PlanError, match=r"table\.weight already has a gradient"):
        pair.train(**pair.batches[0])
    assert pair.model.table.weight.grad is not None
    pair.ours.zero_grad()
    pair.assert_same_steps()
