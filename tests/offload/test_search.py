"""What the search offloads, and what it says of that. All of it is on paper."""

import functools

import pytest
import torch
import transformers

import snugfit
from tests.support.zoo import own_loss

FUSED = functools.partial(torch.optim.AdamW, fused=True)


def llama(layers, width=256, words=8192, length=128):
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=words, num_attention_heads=width // 64, use_cache=False, **sizes)
    with snugfit.LazyInitContext("per_tensor"):
        model = transformers.LlamaForCausalLM(config)
    return model, (), dict.fromkeys(("input_ids", "labels"), torch.zeros(1, length, dtype=torch.int64))


def plan(job, **options):
    return snugfit.plan(*job, forward=own_loss, optimizer=FUSED, train_step=True, **options)


def refusal(job, **options):
    with pytest.raises(snugfit.BudgetError) as raised:
        plan(job, memory=1, **options)
    return raised.value


@pytest.mark.slow
def test_the_floor_does_not_grow_with_depth(folder):
    shallow, deep = (refusal(llama(layers), offload=folder, max_grad_norm=1.0).minimum for layers in (2, 8))
    assert deep <= 1.02 * shallow


@pytest.mark.slow
def test_more_memory_offloads_less_and_is_no_slower(folder):
    job = llama(2)
    least, ample = refusal(job, offload=folder).minimum, plan(job, offload=folder)
    plans = [plan(job, offload=folder, memory=least + (ample.peak_memory - least) * step // 6) for step in range(4)]
    assert all(each.peak_memory <= each.budget for each in plans) and not ample.disk_bytes
    assert [each.step_time for each in plans] == sorted((each.step_time for each in plans), reverse=True)
    assert plans[0].disk_bytes > plans[-1].disk_bytes > 0


def test_a_refusal_says_what_offloading_would_reach_and_that_then_fits(folder):
    job = llama(1, width=128)
    message = refusal(job).message
    reached = message.partition("offloading would bring it down to about ")[2].partition("B.")[0] + "B"
    found = plan(job, memory=reached, offload=folder)
    assert "on the disk: weights" in str(found) and found.disk_bytes > found.peak_memory and not found.host_memory


@pytest.mark.slow
def test_a_plan_stays_within_the_hosts_memory():
    job, card = llama(1, width=2048, words=512), snugfit.Device.named("L4")
    small = snugfit.Cluster((), snugfit.Device(**vars(card) | {"host_memory": 150 << 20}))
    error = refusal(job, cluster=small)
    assert "Offloading has only 118.0 MiB in the host's memory" in error.message
    assert 0 < plan(job, cluster=small, memory=error.minimum).host_memory <= 150 << 20


@pytest.mark.slow
@pytest.mark.parametrize(("to_host", "is_on_host"), [(1e9, True), (400e9, False)])
def test_the_update_runs_where_it_is_faster(to_host, is_on_host):
    card = snugfit.Device.from_datasheet("24GiB", 80e12, 160e12, 1e12, 32e9, 1e9, to_host=to_host)
    found = plan(llama(4, width=2048, words=512), cluster=snugfit.Cluster((), card), memory="500MiB", offload="folder")
    assert ("updated on the host" in str(found)) == is_on_host


@pytest.mark.parametrize(("offload", "error"), [(True, TypeError), (3, TypeError), ("", ValueError)])
def test_offload_must_be_a_folder(offload, error):
    with pytest.raises(error, match="offload must"):
        snugfit.plan(torch.nn.Linear(2, 2), (torch.ones(2),), offload=offload)
