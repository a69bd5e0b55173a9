import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import transformers as hf
from torch import nn

from snugfit.cost import meter
from snugfit.errors import SnugfitError
from snugfit.lazy import LazyInitContext, build, is_lazy, random_origin, sources
from tests.lazy.support import (
    assert_same_bits,
    assert_same_model,
    assert_shards_match,
    eagerly,
    lazily,
    share,
    tensors_of,
)
from tests.support.zoo import ZOO


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read = [], sources.Stored.__call__
    monkeypatch.setattr(sources.Stored, "__call__", lambda self: sizes.append(self.stop - self.start) or read(self))
    return sizes


def saved(name, folder, **options):
    model = ZOO[name].model()
    model.save_pretrained(folder, **options)
    return type(model)


@pytest.mark.parametrize(("shard_size", "dtype"), [("1GB", torch.float32), ("20KB", torch.bfloat16)])
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5", "resnet", "whisper", "mixtral"])
def test_from_pretrained_reads_only_the_rows_that_are_wanted(name, shard_size, dtype, tmp_path, bytes_read):
    architecture = saved(name, tmp_path, max_shard_size=shard_size)
    reference = architecture.from_pretrained(tmp_path, dtype=dtype)
    model = lazily(lambda: architecture.from_pretrained(tmp_path, dtype=dtype))
    assert not bytes_read and all(map(is_lazy, tensors_of(model).values()))

    assert_shards_match(model, reference, ranks=2)
    stored = [safetensors.torch.load_file(file) for file in tmp_path.glob("*.safetensors")]
    once = sum(tensor.nbytes * (1 if tensor.ndim else 2) for file in stored for tensor in file.values())
    assert once <= sum(bytes_read) < once * 1.01  # BERT pads its last bias, so both ranks read all of that
    assert_same_model(LazyInitContext.materialize(model), reference)


def test_a_new_head_gets_eagers_random_weights(tmp_path):
    saved("bert", tmp_path)

    def load():
        return hf.AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3)

    assert_same_model(LazyInitContext.materialize(lazily(load)), eagerly(load))


class Rotary(nn.Module):
    def __init__(self, width=6, layers=1):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width, dtype=torch.bfloat16) for _ in range(layers))
        self.register_buffer("frequencies", 1 / 10000 ** (torch.arange(0, 6, 2) / 6), persistent=False)

    def loaded(self, path):
        self.load_state_dict(safetensors.torch.load_file(path))
        return self


def test_a_computed_buffer_survives_loading_weights(tmp_path):
    path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file(Rotary().float().state_dict(), path)
    assert_shards_match(lazily(lambda: Rotary().loaded(path)), Rotary().loaded(path), ranks=2)


def test_loading_peaks_at_a_ranks_shards(tmp_path):
    path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file(Rotary(512, 8).state_dict(), path)
    model = lazily(lambda: Rotary(512, 8).loaded(path))
    shards = sum(parameter.nbytes for parameter in model.parameters()) // 2
    assert meter.rise(lambda: list(build(model.parameters(), share(1, 2)))) == shards


def test_every_dtype_is_read_as_the_library_reads_it(tmp_path):
    names = "bool uint16 int64 bfloat16 float64 complex64 float8_e4m3fnuz float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"
    data = torch.randint(2, (3, 16), dtype=torch.uint8)
    path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file({name: data.clone().view(getattr(torch, name)) for name in names.split()}, path)
    ours = lazily(lambda: safetensors.torch.load_file(path))
    for name, theirs in safetensors.torch.load_file(path).items():
        assert (ours[name].dtype, ours[name].shape) == (theirs.dtype, theirs.shape)
        assert_same_bits(ours[name].materialize().view(torch.uint8), data)


@pytest.fixture
def checkpoint(tmp_path):
    path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file({"weight": torch.arange(600.0)}, path)
    return path


def load(path):
    return lazily(lambda: safetensors.torch.load_file(path))["weight"]


@pytest.mark.parametrize("size", [0, 5, 20, 500])
def test_a_truncated_checkpoint_is_named_when_it_is_opened(checkpoint, size):
    os.truncate(checkpoint, size)
    with pytest.raises(SnugfitError, match=r"weights\.safetensors is truncated"):
        load(checkpoint)


def test_a_missing_shard_is_named(tmp_path):
    architecture = saved("llama", tmp_path, max_shard_size="20KB")
    shard = max(tmp_path.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(OSError, match=shard.name):
        lazily(lambda: architecture.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    "damage", [os.unlink, lambda path: os.truncate(path, 500), lambda path: os.utime(path, (1, 1))]
)
def test_a_checkpoint_that_changes_before_it_is_read_is_named(checkpoint, damage):
    weight = load(checkpoint)
    damage(checkpoint)
    with pytest.raises(SnugfitError, match=r"cannot read weight.*weights\.safetensors"):
        weight.materialize()
    assert is_lazy(weight)


def test_a_recipe_tells_checkpoints_apart_by_their_contents(checkpoint, tmp_path):
    paths = [checkpoint, tmp_path / "same.safetensors", tmp_path / "other.safetensors"]
    for path, start in zip(paths[1:], (0, 1), strict=True):
        safetensors.torch.save_file({"weight": torch.arange(600.0) + start}, path)
    first, same, other = (random_origin([load(path)]).recipe for path in paths)
    assert first == same != other


def test_another_thread_reads_checkpoints_as_usual(checkpoint):
    with ThreadPoolExecutor(1) as other, LazyInitContext():
        weights = other.submit(safetensors.torch.load_file, checkpoint).result()
    assert_same_bits(weights["weight"], torch.arange(600.0))
