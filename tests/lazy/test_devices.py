import copy

import pytest
import torch
from torch import nn

from snugfit.errors import SnugfitError
from snugfit.lazy import LazyInitContext, is_lazy, random_origin
from tests.lazy.support import assert_same_bits, assert_same_model, assert_shards_match, eagerly, lazily, tensors_of
from tests.support.zoo import ZOO

ABSENT = torch.device("cuda", torch.cuda.device_count())


def under_default_device():
    with ABSENT:
        return ZOO["llama"].build(False).lm_head.weight


def test_cuda_needs_no_gpu():
    with LazyInitContext():
        x = torch.rand(3).cuda()
        assert x.device == torch.device("cuda:0") and x.is_cuda and not x.is_cpu and x.get_device() == 0
        assert x.cuda() is x and x.to("cuda") is x and x.cpu().device == torch.device("cpu")


@pytest.mark.parametrize(
    "program",
    [
        lambda: torch.rand(3).cuda(ABSENT.index),
        lambda: (torch.rand(3, 2, device=ABSENT) * 2).t()[0],
        lambda: torch.tensor([1.0], device=str(ABSENT)),
        lambda: torch.rand(3).to(torch.ones(2, device=ABSENT)),
        lambda: torch.ones(2, device=ABSENT).new_tensor([1]),
        lambda: copy.deepcopy(nn.LSTM(2, 2).to(ABSENT, torch.float16)).weight_hh_l0,
        under_default_device,
    ],
)
def test_an_absent_device_is_recorded_and_named_when_it_is_needed(program):
    tensor = lazily(program)
    assert tensor.device == ABSENT
    with pytest.raises(SnugfitError, match=str(ABSENT)):
        tensor.materialize()
    assert is_lazy(tensor)


def test_an_absent_device_is_found_before_anything_is_built():
    model = lazily(lambda: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    model[1].cuda(ABSENT.index)
    with pytest.raises(SnugfitError, match=str(ABSENT)):
        LazyInitContext.materialize(model)
    assert all(map(is_lazy, model.parameters()))


def on_gpu(name):
    def construct():
        with torch.device("cuda"):
            return ZOO[name].build(False)

    return construct


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "vit", "resnet", pytest.param("lstm", marks=pytest.mark.real_gpu)])
def test_a_model_drawn_on_the_gpu_has_eagers_bits(name):
    assert_same_model(LazyInitContext.materialize(lazily(on_gpu(name))), eagerly(on_gpu(name)))


@pytest.mark.gpu
@pytest.mark.parametrize("copy_first", [False, True])
def test_a_model_moved_to_the_gpu_takes_no_memory_and_can_be_copied(copy_first):
    reference = eagerly(lambda: ZOO["gpt2"].build(False)).cuda()
    before = torch.cuda.memory_allocated()
    model = lazily(lambda: ZOO["gpt2"].build(False)).cuda()
    twin = copy.deepcopy(model)
    assert torch.cuda.memory_allocated() <= before
    for each in (twin, model) if copy_first else (model, twin):
        assert_same_model(LazyInitContext.materialize(each), reference)
    assert model.lm_head.weight.data_ptr() != twin.lm_head.weight.data_ptr()


@pytest.mark.gpu
@pytest.mark.parametrize("rng", ["eager", "per_tensor"])
def test_gpu_shards_follow_an_origin_and_leave_the_generator_alone(rng):
    def construct():
        return nn.Sequential(nn.Linear(3001, 3001, device="cuda"), nn.Embedding(11, 7, device="cuda"))

    leader, follower = lazily(construct, 0, rng), lazily(construct, 1, rng)
    origin, state = random_origin(tensors_of(leader).values()), torch.cuda.get_rng_state()
    assert_shards_match(follower, LazyInitContext.materialize(leader), 3, origin)
    assert_same_bits(torch.cuda.get_rng_state(), state)


@pytest.mark.gpu
def test_a_checkpoint_loads_onto_the_gpu(tmp_path):
    reference = ZOO["llama"].model()
    reference.save_pretrained(tmp_path)
    model = lazily(lambda: type(reference).from_pretrained(tmp_path, device_map="cuda"))
    assert_shards_match(model, reference.cuda(), ranks=2)
