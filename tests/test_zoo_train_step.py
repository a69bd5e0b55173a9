"""Every model of the zoo trains through `train_step` as it does in eager, within its promise."""

import contextlib
import copy
import functools

import pytest
import torch

import snugfit
from tests import mockgpu
from tests.support import oracle
from tests.support.forcing import at_random, fusing_small_segments, only_tier, small_weights_in_pieces
from tests.support.matrix import cases
from tests.support.zoo import ZOO

SGD = functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9)
ADAMW = functools.partial(torch.optim.AdamW, lr=1e-2, eps=1e-2)  # with a smaller one it would amplify rounding errors
CLIPPED = 0.1
# The optimizer, the greatest norm, and the tier that is forced.
RUNS = [
    (SGD, None, "mixed weights"),
    (ADAMW, None, "mixed batch"),
    (SGD, CLIPPED, "mixed {}, keeping 60%"),
    (ADAMW, CLIPPED, "nested {}, keeping 0%"),
]
UNFORCED = [(SGD, CLIPPED, None), (ADAMW, None, None)]


def train_against_eager(mesh, name, runs, backend="eager", device="cpu", sharding=contextlib.nullcontext):
    entry = ZOO[name]
    dropout = mesh is None and backend == "eager"  # only then are the masks eager's
    batches = entry.training_data(rows=mesh.size() + 2 if mesh else 4)
    batches = [{key: value.to(device) for key, value in batch.items()} for batch in batches]
    example = oracle.own_rows(batches[0], mesh)
    for make_optimizer, max_norm, tier in runs:
        model = entry.model(dropout=dropout).to(device)
        reference, optimizer = copy.deepcopy(model), make_optimizer(model.parameters())
        options = {"forward": entry.loss, "backend": backend, "mesh": mesh, "max_grad_norm": max_norm}
        forced = only_tier(tier.format("weights" if "mixed" in tier else "weights+stages")) if tier else None
        with forced or contextlib.nullcontext(), small_weights_in_pieces(), fusing_small_segments(), sharding():
            train = snugfit.train_step(model, optimizer, (), example, memory=oracle.AMPLE, **options)
            theirs, tolerance = make_optimizer(reference.parameters()), 1e-4 if device == "cpu" else 1e-3
            oracle.assert_same_steps(train, model, reference, theirs, batches, entry.loss, max_norm, mesh, tolerance)
        assert oracle.measured_peak_of_steps(train, model, optimizer, example) <= train.plan.peak_memory
        assert len(train.plans) == (2 if name == "lstm" else 1)  # an LSTM is unrolled, for each length


def on_random_shardings(mesh, name):
    train_against_eager(mesh, name, RUNS[::3], sharding=lambda: at_random(0))


def on_the_gpu(mesh, name, runs, backend="eager"):
    with torch.backends.cudnn.flags(enabled=not (name == "lstm" and mockgpu.is_running()), allow_tf32=False):
        train_against_eager(mesh, name, runs, backend, "cuda")


@pytest.mark.parametrize("name", cases(ZOO, quick=["in-place", "called-twice"]))
def test_trains_like_eager(name):
    train_against_eager(None, name, RUNS + UNFORCED)


@pytest.mark.parametrize("name", cases(ZOO, quick=["weight-passed-in"]))
def test_trains_like_eager_on_inductor(name):
    train_against_eager(None, name, RUNS[2:3], "inductor")


@pytest.mark.parametrize("name", cases(ZOO, quick=[]))
def test_trains_like_eager_on_two_ranks(name, two_ranks):
    two_ranks(train_against_eager, name, RUNS + UNFORCED)


@pytest.mark.parametrize("name", cases(ZOO, quick=["in-place"]))
def test_trains_like_eager_on_random_shardings(name, two_ranks):
    two_ranks(on_random_shardings, name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", cases(ZOO, quick=["parameter-on-parent"]))
def test_trains_like_eager_on_a_gpu(name):
    on_the_gpu(None, name, RUNS)


@pytest.mark.gpu
@pytest.mark.real_gpu
@pytest.mark.parametrize("name", ["llama", "gpt2", "resnet"])
def test_trains_like_eager_on_a_gpu_with_triton(name):
    on_the_gpu(None, name, RUNS[::2], "inductor")


@pytest.mark.gpu
@pytest.mark.parametrize("name", cases(["llama", "resnet", "experts"], quick=[]))
def test_trains_like_eager_on_two_gpus(name, two_gpus):
    two_gpus(on_the_gpu, name, RUNS[::3])
