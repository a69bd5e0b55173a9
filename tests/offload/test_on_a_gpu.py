"""Offloading from a GPU: its streams, its defaults, and the real allocator."""

import copy
import functools
from unittest import mock

import pytest
import torch
import transformers

import snugfit
from snugfit import offload_options
from snugfit.spaces import host
from snugfit.spaces.home import is_offloaded
from tests.support import oracle
from tests.support.cards import MIB, card_of
from tests.support.models import TinyWords, word_batches
from tests.support.offloading import ADAMW, SGD, Pair, assert_within_its_spaces, under_autocast
from tests.support.races import watching_streams
from tests.support.zoo import own_loss

pytestmark = pytest.mark.gpu

FUSED = functools.partial(torch.optim.AdamW, fused=True)


def on_the_gpu(folder, **options):
    batches = [{key: value.cuda() for key, value in batch.items()} for batch in word_batches()]
    return Pair(folder, TinyWords().cuda(), batches=batches, **{"make": ADAMW} | options)


def races_in_two_steps(pair):
    with watching_streams() as seen:
        for batch in pair.batches[:2]:
            pair.train(**batch)
    assert len(seen.by_stream) == 3  # one computes, one loads and one stores
    return seen.races


def test_every_use_of_a_transfer_waits_for_its_event():
    with on_the_gpu(None, forward=under_autocast, max_grad_norm=0.1) as pair:
        assert races_in_two_steps(pair) == []
        with mock.patch.object(host, "_wait_for", lambda *_: None):
            assert races_in_two_steps(pair)


@pytest.mark.parametrize(
    ("make", "max_norm"), [(functools.partial(ADAMW, fused=True), 0.1), pytest.param(SGD, None, marks=pytest.mark.slow)]
)
def test_updates_on_the_host_are_eagers(make, max_norm):
    options = {"make": make, "max_grad_norm": max_norm, "forward": under_autocast}
    with on_the_gpu(None, tier="offloading usual weights, on the host", **options) as pair:
        assert "updated on the host" in pair.train.plan.details["gradients"]
        pair.assert_same_steps(tolerance=3e-2)
        pair.train.accumulate(**pair.batches[0])  # after which the update is on the device, with the same state
        under_autocast(pair.reference, **pair.batches[0]).backward()
        pair.assert_same_steps(tolerance=3e-2)


def test_what_the_host_cannot_take_goes_to_files(folder):
    free = 2 * offload_options.STAGING_BYTES["cuda"] + 100_000
    with mock.patch.object(offload_options, "usable_host_memory", lambda _: free), on_the_gpu(folder) as pair:
        assert pair.train.plan.disk_bytes and 0 < pair.train.plan.host_memory <= free
        pair.assert_same_steps(tolerance=1e-3)
        assert_within_its_spaces(pair.train.plan, folder)
        for name, value in pair.train.full_state_dict(folder).items():
            oracle.assert_close(value, pair.reference.state_dict()[name].cpu(), name, 1e-3)


def llama(layers, width, hidden, words, length, dtype=torch.float32):
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers, "vocab_size": words}
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": width // 512}
    with snugfit.LazyInitContext("per_tensor"), torch.device("cuda"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads, use_cache=False)).to(dtype)
    return model, dict.fromkeys(("input_ids", "labels"), torch.randint(words, (1, length), device="cuda"))


def mixed_precision(model, **batch):
    with torch.autocast("cuda", torch.bfloat16):
        return model(**batch).loss


def train_on_a_small_card(layers, width, hidden, words, mib, backend):
    model, batch = llama(layers, width, hidden, words, length=2048)
    with card_of(mib * MIB):
        options = {"forward": mixed_precision, "max_grad_norm": 1.0, "backend": backend}
        train = snugfit.train_step(model, FUSED(model.parameters()), (), batch, **options)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with card_of(train.plan.budget):
        for _ in range(3):
            train(**batch)
    assert torch.cuda.max_memory_allocated() <= train.plan.peak_memory
    assert torch.cuda.max_memory_reserved() <= train.plan.budget < 4 * sum(each.nbytes for each in model.parameters())
    assert_within_its_spaces(train.plan, None)
    return str(train.plan), torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


@pytest.mark.slow
def test_a_model_trains_on_a_card_that_its_weights_would_fill(at_full_size):
    at_full_size(train_on_a_small_card, 3, 2048, 5632, 32000, 1024, "eager")


@pytest.mark.slow
def test_layers_of_llama_3_8b_train_on_a_card_of_12_gib(at_full_size):
    """Four of them, with the embedding and the head, need about 20 GiB of the host's memory."""
    at_full_size(train_on_a_small_card, 4, 4096, 14336, 128256, 12 * 1024, None)


def weights_leave_last():
    def weights_away(share_of_weights, **options):
        model, batch = llama(2, 1024, 2816, 1000, length=128)
        memory = int(share_of_weights * sum(each.nbytes for each in model.parameters())) + 160 * MIB
        snugfit.train_step(
            model, FUSED(model.parameters()), (), batch, forward=own_loss, memory=memory, backend="eager", **options
        )
        return any(map(is_offloaded, model.parameters()))

    assert not weights_away(1.8)
    assert weights_away(0.8)
    with pytest.raises(snugfit.BudgetError, match="offloading would bring it down"):
        weights_away(1.8, offload=False)


@pytest.mark.slow
def test_by_default_weights_leave_only_when_nothing_else_fits(at_full_size):
    at_full_size(weights_leave_last)


@pytest.mark.real_gpu
@pytest.mark.parametrize("to_files", [False, True])
def test_large_transfers_overlap_with_kernels_and_change_nothing(to_files, folder):
    model, batch = llama(4, 1024, 2816, 32000, length=2048)
    reference = snugfit.LazyInitContext.materialize(copy.deepcopy(model))
    ours, theirs = ADAMW(model.parameters()), ADAMW(reference.parameters())
    with mock.patch.object(offload_options, "usable_host_memory", lambda _: 0 if to_files else 1 << 34):
        options = {"forward": own_loss, "memory": "600MiB", "offload": folder, "backend": "eager"}
        train = snugfit.train_step(model, ours, (), batch, **options)
    assert any(map(is_offloaded, model.parameters())) and bool(train.plan.disk_bytes) == to_files
    oracle.assert_same_steps(train, model, reference, theirs, [batch] * 3, own_loss, tolerance=1e-3)
