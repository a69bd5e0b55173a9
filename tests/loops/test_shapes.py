"""Batches that change in rows and length."""

import copy
import random

import pytest
import torch
from torch import nn

import snugfit
from tests.support import models, oracle, zoo

LLAMA = zoo.ZOO["llama"]


@pytest.mark.slow
def test_two_hundred_steps_of_random_lengths_need_few_plans():
    model, reference, rng = LLAMA.model(), LLAMA.model(), random.Random(0)
    step = oracle.compile_tight(model, (), zoo.padded_tokens(4, 40), forward=LLAMA.loss, backend="eager")
    for number in range(200):
        batch = zoo.padded_tokens((1, 3)[number % 20 // 10] if number % 10 == 9 else 4, rng.randint(4, 40))
        if number % 10 in (0, 9):
            oracle.assert_same_backward(step, reference, forward=LLAMA.loss, **batch)
            reference.zero_grad()
        else:
            step(**batch).backward()
        step.zero_grad()
    assert len(step.plans) == 2  # one row has its own, for every length


def test_lengths_that_keep_growing_do_not_each_need_a_plan():
    def forward(model, x):
        return model(x).square().mean()

    model = models.mlp(4, 8, 2)
    reference = copy.deepcopy(model)
    step = snugfit.compile(model, (torch.randn(4, 10, 4),), forward=forward, backend="eager")
    for length in range(10, 64):
        oracle.assert_same_backward(step, reference, torch.randn(2 + length % 3, length, 4), forward=forward)
    assert len(step.plans) <= 5


def last_batches(mesh):
    model = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 5))
    reference = copy.deepcopy(model)

    def forward(model, x, y):
        return nn.functional.cross_entropy(logits := model(x), y), logits

    batches = [zoo.classes(6)(rows, 0) for rows in (4, 3, 1, 4)]
    step = snugfit.compile(model, (), oracle.own_rows(batches[0], mesh), forward=forward, mesh=mesh, backend="eager")
    for batch in batches:
        own = oracle.own_rows(batch, mesh)
        (loss, logits), (expected, all_logits) = (
            step(own["x"].requires_grad_(), own["y"]),
            forward(reference, batch["x"].requires_grad_(), batch["y"]),
        )
        (loss + logits.sum()).backward()
        (expected + all_logits.sum() / mesh.size()).backward()
        oracle.assert_close(loss, expected)
        oracle.assert_close(logits, oracle.own_rows({"": all_logits}, mesh)[""])
        oracle.assert_close(own["x"].grad, oracle.own_rows({"": batch["x"].grad}, mesh)[""])
        oracle.assert_same_gradients(step, reference)


def test_a_last_batch_of_three_rows_and_then_of_one(two_ranks):
    two_ranks(last_batches)


def dynamic_padding(mesh):
    model, reference, whole = LLAMA.model(), LLAMA.model(), zoo.padded_tokens(4, 12)
    whole["attention_mask"][2:, 7:], whole["labels"][2:, 7:] = 0, -100
    options = {"forward": LLAMA.loss, "mesh": mesh, "backend": "eager"}
    step = snugfit.compile(model, (), oracle.own_rows(whole, mesh), **options)
    own = {name: value[:, : (12, 7)[mesh.get_rank()]].clone() for name, value in oracle.own_rows(whole, mesh).items()}
    with pytest.raises(snugfit.RankMismatchError, match="pad_to_longest"):
        step(**own)
    step(**snugfit.pad_to_longest(own, mesh)).backward()
    LLAMA.loss(reference, **whole).backward()
    oracle.assert_same_gradients(step, reference)


def test_ranks_with_different_lengths_are_refused_and_the_remedy_works(two_ranks):
    two_ranks(dynamic_padding)
