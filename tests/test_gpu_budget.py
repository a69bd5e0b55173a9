"""On CUDA the budget is kept."""

import functools

import pytest
import torch
import transformers as hf

import snugfit
from tests.support import oracle
from tests.support.zoo import own_loss

pytestmark = pytest.mark.gpu


def keep_the_promise(backend, tight):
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


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("tight", [False, True])
def test_the_allocator_stays_within_the_promise(backend, tight, at_full_size):
    at_full_size(keep_the_promise, backend, tight)
