import copy

import pytest
import torch
from torch import nn

from snugfit.lazy import LazyInitContext, is_lazy, lazy_tensors
from tests.lazy.support import (
    assert_same_bits,
    assert_same_model,
    assert_shards_match,
    description,
    eagerly,
    lazily,
    tensors_of,
)
from tests.support.zoo import ZOO


def constructor(name):
    return lambda: ZOO[name].build(False)


@pytest.mark.parametrize("name", ZOO)
def test_a_zoo_model_has_eagers_bits_whole_and_in_shards(name):
    model, reference = lazily(constructor(name)), eagerly(constructor(name))
    for (key, tensor), expected in zip(tensors_of(model).items(), tensors_of(reference).values(), strict=True):
        assert is_lazy(tensor) and not tensor.is_meta, key
        assert description(tensor) == description(expected), key
    assert_shards_match(model, reference, ranks=3)

    objects = list(tensors_of(model).values())
    assert LazyInitContext.materialize(model) is model
    assert all(before is after for before, after in zip(objects, tensors_of(model).values(), strict=True))
    assert lazy_tensors(model) == []
    assert_same_model(model, reference)

    batch = ZOO[name].test_data()
    for each in (model, reference):
        torch.manual_seed(1)
        ZOO[name].loss(each, **batch).backward()
    for (key, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert_same_bits(ours.grad, theirs.grad, key)


@pytest.mark.parametrize("name", ["gpt2", "vit", "whisper", "mixtral", "lstm", "transformer-encoder"])
def test_per_tensor_weights_do_not_depend_on_the_sharding(name):
    whole = LazyInitContext.materialize(lazily(constructor(name), rng="per_tensor"))
    for ranks in (2, 5):
        assert_shards_match(lazily(constructor(name), rng="per_tensor"), whole, ranks)


@pytest.mark.parametrize("copy_first", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "resnet", "lstm"])
def test_a_deep_copy_gets_equal_weights_in_separate_storage(name, copy_first):
    model, reference = lazily(constructor(name)), eagerly(constructor(name))
    twin = copy.deepcopy(model)
    first, second = (twin, model) if copy_first else (model, twin)
    assert_same_model(LazyInitContext.materialize(first), reference)
    assert all(map(is_lazy, tensors_of(second).values()))
    for tensor in tensors_of(first).values():
        tensor.data.fill_(7)
    assert_same_model(LazyInitContext.materialize(second), reference)


def test_a_model_can_be_changed_after_the_context():
    def change(model):
        model.model.norm.weight.data.normal_()
        nn.init.xavier_uniform_(model.lm_head.weight)
        return model.to(torch.bfloat16)

    model = change(lazily(constructor("llama")))
    assert all(map(is_lazy, model.parameters()))
    assert_same_model(LazyInitContext.materialize(model), change(eagerly(constructor("llama"))))


def test_modules_can_be_built_in_any_order_and_inside_the_context():
    reference = eagerly(constructor("bert"))
    torch.manual_seed(0)
    with LazyInitContext():
        model = constructor("bert")()
        for module in reversed(list(model.modules())):
            LazyInitContext.materialize(module)
    assert_same_model(model, reference)


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.hidden, self.head = nn.Embedding(11, 6, padding_idx=3), nn.Linear(6, 6), nn.Linear(6, 11)
        self.embed.weight.data.normal_(0, 0.02)
        self.embed.weight.data[3].zero_()
        self.hidden.weight.data = torch.randn(6, 6) * self.hidden.weight.data.std()
        self.hidden.bias.data[::2] += 1
        self.head.weight = self.embed.weight

    def forward(self, words):
        return nn.functional.cross_entropy(self.head(self.hidden(self.embed(words))), words)


def test_a_parent_can_initialise_its_children_again_through_data():
    assert_shards_match(lazily(Parent), eagerly(Parent), ranks=2)


def test_a_tied_weight_trains_as_one_parameter_with_an_optimizer_made_while_lazy():
    model, reference = lazily(Parent), eagerly(Parent)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference)]
    LazyInitContext.materialize(model)
    for each, optimizer in zip((model, reference), optimizers, strict=True):
        for _ in range(3):
            each(torch.arange(11)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert model.head.weight is model.embed.weight
    assert_same_model(model, reference)


class Tagged(nn.Parameter):
    def __init__(self, *_):
        self.tag = "no decay"


class Holder:
    def __init__(self, table):
        self.table = table


class Cluttered(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.gain = nn.Parameter(torch.randn(4, 3)), Tagged(torch.rand(3))
        self.weight.scale = torch.rand(())
        self.transposed, self.doubled = self.weight.t(), self.weight * 2
        self.register_buffer("table", torch.rand(5, 2))
        self.column = self.table[:, 1]
        self.nested = {"pair": (torch.rand(2), [Holder(torch.rand(2))])}
        offset = torch.rand(2)
        self.shift = lambda: offset


def test_views_attributes_subclasses_and_hooks_survive():
    model, reference, calls = lazily(Cluttered), eagerly(Cluttered), []
    assert isinstance(model.gain, Tagged) and is_lazy(model.gain)
    model.weight.register_hook(calls.append)
    assert_same_model(LazyInitContext.materialize(model), reference)
    for each in (model, reference):
        each.table.mul_(2)
        (each.transposed * torch.arange(4)).sum().backward()
    for read in (
        lambda m: m.column,
        lambda m: m.doubled,
        lambda m: m.weight.grad,
        lambda m: m.weight.scale,
        lambda m: m.nested["pair"][0],
        lambda m: m.nested["pair"][1][0].table,
        lambda m: m.shift(),
    ):
        assert_same_bits(read(model), read(reference))
    assert len(calls) == 1
    assert vars(model.gain) == {"tag": "no decay"} and list(vars(model.weight)) == ["scale"]


def test_a_gradient_cannot_be_lost_through_a_value_computed_while_lazy():
    model = LazyInitContext.materialize(lazily(Cluttered))
    with pytest.raises(Exception, match="computed from parameters while they were lazy"):
        model.doubled.sum().backward()
