"""Every model of the zoo trains like eager, within its promises, with each kind of tensor forced off the device."""

import contextlib
import copy
import tempfile

import pytest
import torch

import snugfit
from tests import mockgpu
from tests.support import oracle
from tests.support.forcing import fusing_small_segments, offloading, small_weights_in_pieces
from tests.support.matrix import cases
from tests.support.offloading import ADAMW, ALL, DISK, SGD, assert_within_its_spaces
from tests.support.zoo import ZOO

# What leaves, the optimizer, the greatest norm, the tier, and the words that the summary must then have.
RUNS = [
    (["activation"], SGD, None, "offloading usual", "activations"),
    (["gradient"], SGD, 0.1, "offloading usual", "gradients"),
    (["state"], ADAMW, None, "offloading usual weights", "optimizer state"),
    (["weight"], SGD, None, "offloading usual weights", "weights"),
    (ALL, ADAMW, 0.1, "offloading leanest weights+stages", "weights"),
    (ALL, SGD, 0.1, "offloading leanest weights, keeping 0%", "weights"),
]


def train_against_eager(mesh, name, runs, backend="eager", device="cpu", to_files=True):
    entry = ZOO[name]
    dropout = mesh is None and backend == "eager"  # only then are the masks eager's
    batches = entry.training_data(rows=mesh.size() + 2 if mesh else 4)
    batches = [{key: value.to(device) for key, value in batch.items()} for batch in batches]
    example = oracle.own_rows(batches[0], mesh)
    for kinds, make_optimizer, max_norm, tier, words in runs:
        model = entry.model(dropout=dropout).to(device)
        reference, optimizer = copy.deepcopy(model), make_optimizer(model.parameters())
        options = {"forward": entry.loss, "backend": backend, "mesh": mesh, "max_grad_norm": max_norm}
        with (
            tempfile.TemporaryDirectory(dir=DISK) as folder,
            offloading(*kinds, tier=tier),
            small_weights_in_pieces() if "weights" in tier else contextlib.nullcontext(),
            fusing_small_segments(),
        ):
            train = snugfit.train_step(
                model, optimizer, (), example, memory=oracle.AMPLE, offload=folder if to_files else None, **options
            )
            assert words in train.plan.details["offloaded"]
            theirs, tolerance = make_optimizer(reference.parameters()), 1e-4 if device == "cpu" else 1e-3
            oracle.assert_same_steps(train, model, reference, theirs, batches, entry.loss, max_norm, mesh, tolerance)
            if len(train.plans) == 1:  # an LSTM is unrolled, for each length
                assert_within_its_spaces(train.plan, folder)
            assert oracle.measured_peak_of_steps(train, model, optimizer, example) <= train.plan.peak_memory


def on_the_gpu(mesh, name, runs, backend="eager"):
    with torch.backends.cudnn.flags(enabled=not (name == "lstm" and mockgpu.is_running()), allow_tf32=False):
        train_against_eager(mesh, name, runs, backend, "cuda", to_files=False)


@pytest.mark.parametrize("name", cases(ZOO, quick=["called-twice"]))
def test_trains_like_eager(name):
    train_against_eager(None, name, RUNS)


@pytest.mark.parametrize("name", cases(ZOO, quick=[]))
def test_trains_like_eager_on_inductor(name):
    train_against_eager(None, name, RUNS[4:5], "inductor")


@pytest.mark.parametrize("name", cases(ZOO, quick=["unused-parameters"]))
def test_trains_like_eager_on_two_ranks(name, two_ranks):
    two_ranks(train_against_eager, name, RUNS if name == "llama" else RUNS[4:5])


@pytest.mark.gpu
@pytest.mark.parametrize("name", cases(ZOO, quick=["parameter-on-parent"]))
def test_trains_like_eager_on_a_gpu(name):
    on_the_gpu(None, name, RUNS if name == "llama" else RUNS[4:5])


@pytest.mark.gpu
@pytest.mark.real_gpu
@pytest.mark.parametrize("name", ["llama", "gpt2", "resnet"])
def test_trains_like_eager_on_a_gpu_with_triton(name):
    on_the_gpu(None, name, RUNS[4:5], "inductor")


@pytest.mark.gpu
@pytest.mark.parametrize("name", cases(["llama", "resnet", "experts"], quick=[]))
def test_trains_like_eager_on_two_gpus(name, two_gpus):
    two_gpus(on_the_gpu, name, RUNS[4:])
