"""On CUDA it is the same training as eager's."""

import copy
import re

import pytest
import torch

import snugfit
from tests import mockgpu
from tests.support import oracle
from tests.support.forcing import chunking
from tests.support.matrix import cases
from tests.support.ranks import RankPool
from tests.support.zoo import ZOO

pytestmark = pytest.mark.gpu


def on_gpu(batch):
    return {name: value.cuda() for name, value in batch.items()}


def train_like_eager(mesh, name, backend):
    with torch.backends.cudnn.flags(enabled=not (name == "lstm" and mockgpu.is_running()), allow_tf32=False):
        compare(mesh, ZOO[name], backend)


def compare(mesh, entry, backend):
    model = entry.model(dropout=backend == "eager" and mesh is None).cuda()
    reference = copy.deepcopy(model)
    batches = [on_gpu(entry.batch(rows, length)) for rows, length in ((16, 48), (6, 19))]
    step = oracle.compile_tight(
        model, (), oracle.own_rows(batches[0], mesh), forward=entry.loss, backend=backend, mesh=mesh
    )
    for batch in batches:
        oracle.assert_same_backward(step, reference, forward=entry.loss, mesh=mesh, tolerance=1e-3, **batch)
    oracle.assert_same_state(step, reference, tolerance=1e-3)


@pytest.mark.parametrize("name", cases(ZOO, quick=("gpt2", "in-place")))
def test_the_zoo_trains_like_eager(name):
    train_like_eager(None, name, "eager")


def test_attention_in_a_chunked_stage_gives_eagers_gradients():
    entry = ZOO["transformer-encoder"]
    model, batch = entry.model(dropout=False).cuda(), on_gpu(entry.batch(8, 32))
    with chunking("stages"):
        step = snugfit.compile(model, (), batch, forward=entry.loss, backend="eager")
    assert re.search(r"^ {8}.*_attention_backward", step.plan.code, re.M)  # inside a loop
    oracle.assert_same_backward(step, copy.deepcopy(model), forward=entry.loss, tolerance=1e-3, **batch)


@pytest.mark.parametrize("name", cases(["llama", "gpt2", "resnet"], quick=()))
def test_inductor_trains_like_eager(name):
    train_like_eager(None, name, "inductor")


@pytest.mark.parametrize("name", cases(ZOO, quick=("llama",)))
def test_two_nccl_ranks_train_like_eager(name, two_gpus):
    two_gpus(train_like_eager, name, "eager")


@pytest.mark.real_gpu
def test_one_nccl_rank_trains_like_eager():
    """All that a machine with one GPU can show of NCCL."""
    with RankPool(1, "cuda") as pool:
        pool.run(train_like_eager, "llama", "eager")
