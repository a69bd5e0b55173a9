"""Every model of the zoo trains as it does in eager, within its promise."""

import contextlib

import pytest
import torch

import snugfit
from tests.support import oracle
from tests.support.forcing import at_random, chunking, frugal, fusing_small_segments
from tests.support.matrix import cases
from tests.support.ranks import arranged
from tests.support.zoo import ZOO

FORCED = {
    "random": lambda: at_random(0),
    "frugal": frugal,
    "chunked batch": lambda: chunking("batch"),
    "chunked stages": lambda: chunking("stages"),
}


def train_against_eager(mesh, name, checkpoint, plans, shape=(2,), backend="eager"):
    entry, mesh = ZOO[name], mesh and arranged(mesh, *shape)
    dropout = mesh is None and backend == "eager"  # only then are the masks eager's
    batches = entry.training_data(rows=mesh.size() + 2 if mesh else 4)
    example = oracle.own_rows(batches[0], mesh)
    options = {"forward": entry.loss, "optimizer": entry.optimizer, "backend": backend, "mesh": mesh}
    # The oracle does without checkpoints, under which eager updates batch norm's statistics twice.
    model, reference = entry.model(checkpoint, dropout), entry.model(False, dropout)
    start = {key: value.clone() for key, value in reference.state_dict().items()}
    with oracle.capturing_once(), fusing_small_segments():
        for plan in plans:
            with FORCED.get(plan, contextlib.nullcontext)():
                memory = oracle.minimum(model, (), example, **options) if plan == "smallest" else oracle.AMPLE
                step = snugfit.compile(model, (), example, memory=memory, **options)
                oracle.assert_same_training(step, reference, batches, entry.loss, entry.optimizer, mesh)
            assert oracle.measured_peak(step, entry.optimizer, example, micro_batches=2) <= step.plan.peak_memory
            assert step.plan.peak_memory <= step.plan.budget
            assert len(step.plans) == (2 if name == "lstm" else 1)  # an LSTM is unrolled, for each length
            for each in (model, reference):
                oracle.load_whole(each, start)


def evaluate_against_eager(mesh, name):
    entry = ZOO[name]
    model, reference, batch = entry.model().eval(), entry.model().eval(), entry.test_data()
    with torch.no_grad():
        step = snugfit.compile(model, (), oracle.own_rows(batch, mesh), forward=entry.loss, backend="eager", mesh=mesh)
        oracle.assert_close(step(**oracle.own_rows(batch, mesh)), entry.loss(reference, **batch))


@pytest.mark.parametrize("name", cases(ZOO, quick=["llama", "u-net"]))
def test_trains_like_eager_on_inductor(name):
    train_against_eager(None, name, False, ["chunked stages"], backend="inductor")


@pytest.mark.parametrize("name", cases(ZOO, quick=["in-place"]))
def test_trains_like_eager_on_inductor_on_two_ranks(name, two_ranks):
    two_ranks(train_against_eager, name, False, ["fastest"], (2,), "inductor")


@pytest.mark.parametrize("name", cases(ZOO, quick=["resnet", "weight-passed-in"]))
def test_trains_like_eager(name):
    train_against_eager(None, name, False, ["fastest", "smallest", "chunked stages"])


@pytest.mark.parametrize("name", cases(ZOO, quick=["bert", "called-twice"]))
def test_trains_like_eager_with_checkpoints(name):
    train_against_eager(None, name, True, ["fastest", "smallest", "chunked batch"])


@pytest.mark.parametrize("name", cases(ZOO, quick=["gpt2", "unused-parameters"]))
def test_trains_like_eager_on_two_ranks(name, two_ranks):
    two_ranks(train_against_eager, name, False, ["fastest", "frugal"])


@pytest.mark.parametrize("name", cases(ZOO, quick=["vit", "experts", "parameter-on-parent"]))
def test_trains_like_eager_with_checkpoints_on_two_ranks(name, two_ranks):
    two_ranks(train_against_eager, name, True, ["random"])


@pytest.mark.parametrize("name", cases(ZOO, quick=[]))
def test_trains_like_eager_on_two_by_two_ranks(name, four_ranks):
    four_ranks(train_against_eager, name, False, ["fastest", "random"], (2, 2))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", cases(ZOO, quick=["llama"]))
def test_evaluates_like_eager(name, ranks, two_ranks):
    evaluate_against_eager(None, name) if ranks == 1 else two_ranks(evaluate_against_eager, name)
