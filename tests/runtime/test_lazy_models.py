"""`compile` builds a lazy model, and on a mesh gives each rank only its shards."""

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf
from torch import nn
from torch.distributed.tensor import Shard

import snugfit
from snugfit import lazy
from snugfit.cost import meter
from tests.support import models, oracle
from tests.support.zoo import SGD, ZOO


def total(model, x):
    return model(x).square().mean()


def built(mesh, build, x, rng="eager", **options):
    """The compiled lazy model. Only rank 0 has the seed that the oracle is given."""
    torch.manual_seed(mesh.get_local_rank() if mesh else 0)
    with snugfit.LazyInitContext(rng=rng):
        model = build()
    step = snugfit.compile(
        model, (), oracle.own_rows({"x": x}, mesh), mesh=mesh, **{"forward": total, "backend": "eager"} | options
    )
    assert not lazy.lazy_tensors(model)
    return step


def eagerly(build):
    torch.manual_seed(0)
    return build()


def zoo_model(mesh, name):
    entry = ZOO[name]
    with snugfit.LazyInitContext():
        model = entry.model(dropout=False)
    optimizer, batch = SGD(model.parameters()), entry.test_data()
    step = snugfit.compile(model, (), oracle.own_rows(batch, mesh), forward=entry.loss, backend="eager", mesh=mesh)
    reference = entry.model(dropout=False)
    assert all(map(torch.equal, map(oracle.whole, step.state_dict().values()), reference.state_dict().values()))
    oracle.assert_same_backward(step, reference, forward=entry.loss, mesh=mesh, **batch)
    optimizer.step(), SGD(reference.parameters()).step()
    oracle.assert_same_state(step, reference)


@pytest.mark.parametrize(
    "name",
    ["llama", pytest.param("lora", marks=pytest.mark.slow), pytest.param("resnet", marks=pytest.mark.slow), "lstm"],
)
def test_a_lazy_model_trains_like_an_eager_one(name, two_ranks):
    zoo_model(None, name)
    two_ranks(zoo_model, name)


class Reinitialising(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 3))
        for child in (self[0], self[2]):
            child.weight.data.normal_(std=0.3)
            child.bias.data = child.weight.data.sum(1)
        self.offset = torch.randn(3)

    def forward(self, x):
        return super().forward(x) + self.offset


class SeededByNumpy(nn.Linear):
    def __init__(self):
        super().__init__(4, 5)
        noise = np.random.default_rng(torch.initial_seed()).random((5, 4), dtype="float32")
        self.weight.data.add_(torch.from_numpy(noise))


def same_as_rank_0_built_eagerly(mesh, build):
    x = torch.randn(6, 4)
    step, reference = built(mesh, build, x), eagerly(build)
    assert all(map(torch.equal, map(oracle.whole, step.parameters()), reference.parameters()))
    oracle.assert_same_backward(step, reference, forward=total, mesh=mesh, x=x)


@pytest.mark.parametrize("build", [Reinitialising, SeededByNumpy])
def test_gathered_weights_are_those_of_rank_0_in_eager(two_ranks, build):
    two_ranks(same_as_rank_0_built_eagerly, build)


def tied():
    model = nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 11, bias=False))
    model[1].weight = model[0].weight
    return model


def tied_weights_train(mesh):
    ids = torch.randint(11, (4, 5))
    step, reference = built(mesh, tied, ids), eagerly(tied)
    optimizers = SGD(step.parameters()), SGD(reference.parameters())
    for _ in range(3):
        oracle.assert_same_backward(step, reference, forward=total, mesh=mesh, x=ids)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    oracle.assert_same_state(step, reference)
    assert step.get_submodule("1").weight is step.get_submodule("0").weight


def test_a_tied_embedding_stays_one_parameter(two_ranks):
    two_ranks(tied_weights_train)


def loaded_llama(mesh, folder):
    with snugfit.LazyInitContext():
        model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    entry, reference = ZOO["llama"], hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    snugfit.compile(model, (), entry.test_data(), forward=entry.loss, backend="eager", mesh=mesh)
    for ours, theirs in zip(
        [*model.parameters(), *model.buffers()], [*reference.parameters(), *reference.buffers()], strict=True
    ):
        torch.testing.assert_close(oracle.whole(ours), theirs, rtol=0, atol=0)
    return model.model.rotary_emb.inv_freq.dtype


def test_a_buffer_computed_in_the_constructor_survives_loading(two_ranks, tmp_path):
    ZOO["llama"].model().save_pretrained(tmp_path)
    assert two_ranks(loaded_llama, tmp_path) == [torch.float32] * 2


def gathered_weights(mesh, rng, dim=None):
    pin = mesh and {"*.weight": Shard(dim), "*.bias": Shard(0)}
    step = built(mesh, lambda: models.mlp(4, 33, 9, 2), torch.ones(4, 4), rng, pin=pin)
    if mesh:
        for name, parameter in step.named_parameters():
            assert parameter.placements == (Shard(dim if name.endswith("weight") else 0),)
            assert parameter.to_local().numel() < parameter.numel()
    return [oracle.whole(parameter).tolist() for parameter in step.parameters()]


@pytest.mark.parametrize("rng", ["eager", "per_tensor"])
def test_weights_are_the_same_whole_and_in_shards_of_rows_or_columns(two_ranks, rng):
    by_rows, by_columns = (two_ranks(gathered_weights, rng, dim) for dim in (0, 1))
    assert by_rows == by_columns == [gathered_weights(None, rng)] * 2


WIDTHS = [2048] * 13  # 200 MB


def peak_while_loading(mesh, path):
    def build():
        model = models.mlp(*WIDTHS)
        model.load_state_dict(safetensors.torch.load_file(path))
        return model.requires_grad_(False)

    steps = []
    rise = meter.rise(lambda: steps.append(built(mesh, build, torch.ones(2, WIDTHS[0]))))
    assert oracle.whole(steps[0].get_parameter("4.weight"))[1500, 7] == 1500
    assert rise <= steps[0].plan.peak_memory
    return rise - oracle.resident_bytes(steps[0], {}), oracle.resident_bytes(steps[0], {})


def test_loading_peaks_near_a_ranks_shards_and_one_tensor(two_ranks, tmp_path):
    with torch.device("meta"):
        shapes = {name: value.shape for name, value in models.mlp(*WIDTHS).state_dict().items()}
    weights = {
        name: torch.arange(2048.0).view(-1, *[1] * (len(shape) - 1)).expand(shape).contiguous()
        for name, shape in shapes.items()
    }
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    sizes = [weight.nbytes for weight in weights.values()]
    for beyond_its_shards, shards in two_ranks(peak_while_loading, tmp_path / "model.safetensors"):
        assert shards <= 0.501 * sum(sizes)
        assert beyond_its_shards <= 1.001 * max(sizes)


def test_plan_needs_no_weights_and_no_machine_to_hold_them():
    with snugfit.LazyInitContext():
        model = models.mlp(*[1 << 17] * 4)
    state = 4 * sum(parameter.nbytes for parameter in model.parameters())
    plans, x = [], torch.ones(2, 1 << 17)
    with pytest.raises(snugfit.BudgetError):  # first, since a process's first plan times two small products
        snugfit.plan(model, (x,), memory=state, forward=total)
    assert meter.rise(lambda: plans.append(snugfit.plan(model, (x,), memory="2TiB", forward=total))) < 1 << 20
    assert state < plans[0].peak_memory <= 2 << 40
    assert all(map(lazy.is_lazy, model.parameters()))


def test_a_refusal_builds_nothing():
    with snugfit.LazyInitContext():
        model = nn.Linear(1 << 19, 1 << 19)  # a terabyte
        with pytest.raises(ValueError, match="not inside"):
            snugfit.compile(model, ())
    with pytest.raises(snugfit.BudgetError) as refusal:
        snugfit.compile(model, (torch.ones(1, 1 << 19),), backend="eager")
    assert refusal.value.minimum > 4 << 40
    assert lazy.is_lazy(model.weight)
