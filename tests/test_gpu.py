"""The promises on CUDA, where the meter is `max_memory_allocated`."""

import copy
import functools
import gc

import pytest
import torch
import transformers as hf

import snugfit
from tests.support import oracle
from tests.support.ranks import RankPool
from tests.support.zoo import ZOO, own_loss

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def exact_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def on_gpu(batch):
    return {name: value.cuda() for name, value in batch.items()}


def train_like_eager(mesh, name, backend):
    entry = ZOO[name]
    model = entry.model(dropout=backend == "eager" and mesh is None).cuda()
    reference, batches = (
        copy.deepcopy(model),
        [on_gpu(entry.batch(rows, length)) for rows, length in ((16, 48), (6, 19))],
    )
    step = oracle.compile_tight(
        model, (), oracle.own_rows(batches[0], mesh), forward=entry.loss, backend=backend, mesh=mesh
    )
    for batch in batches:
        oracle.assert_same_backward(step, reference, forward=entry.loss, mesh=mesh, tolerance=1e-3, **batch)
    oracle.assert_same_state(step, reference, tolerance=1e-3)


@pytest.mark.parametrize("name", ZOO)
def test_the_zoo_trains_like_eager(name):
    train_like_eager(None, name, "eager")


@pytest.mark.parametrize("name", ["llama", "gpt2", "resnet"])
def test_inductor_trains_like_eager(name):
    train_like_eager(None, name, "inductor")


def test_nccl_trains_like_eager():
    with RankPool(min(torch.cuda.device_count(), 2), "cuda") as pool:
        pool.run(train_like_eager, "llama", "eager")


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("tight", [False, True])
def test_the_allocator_stays_within_the_promise(backend, tight):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 4, "num_attention_heads": 16}
    with torch.device("cuda"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, use_cache=False)).bfloat16()
        batch = dict.fromkeys(("input_ids", "labels"), torch.randint(32000, (4, 2048)))
    make = functools.partial(torch.optim.AdamW, fused=True)
    options = {"forward": own_loss, "optimizer": make, "backend": backend}
    step = (oracle.compile_tight if tight else snugfit.compile)(model, (), batch, **options)
    optimizer = make(model.parameters())
    for micro_batches in (1, 1, 2):
        for _ in range(micro_batches):
            step(**batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert 0.95 * step.plan.peak_memory <= torch.cuda.max_memory_allocated() <= step.plan.peak_memory
