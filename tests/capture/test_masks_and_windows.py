"""Writes through boolean masks, and `as_strided` windows, have sizes that a plan can know."""

import copy

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import snugfit
from snugfit.capture.strided_views import as_strided
from tests.support import oracle, zoo
from tests.support.forcing import at_random, chunking
from tests.support.matrix import cases

IMAGE_TOKENS = 3  # in each row


def assigned(x, index, values):
    x = x.clone()
    x[index] = values
    return x


def assigned_through_a_view(x, mask, values):
    x = x.clone()
    x[..., :2][mask] = values
    return x


def windows(x, step, size):
    """As Longformer takes them, for attention within each."""
    rows, length, width = x.shape
    shape = (rows, (length - size) // step + 1, size, width)
    chunks = x.as_strided(shape, (length * width, step * width, width, 1))
    return (chunks @ chunks.mT).softmax(-1) @ chunks


def written_with_gaps(x):
    x = x.clone()
    x.as_strided((x.shape[0], 2, 3), (x.stride(0), 2 * x.shape[2], 1)).mul_(3)
    return x


# Each takes hidden states (rows, length, width), a mask (rows, length), and features (rows, IMAGE_TOKENS, width).
OPS = {
    "scatter, broadcast mask": lambda x, mask, new: x.masked_scatter(mask[..., None], new),
    "scatter, expanded mask": lambda x, mask, new: x.masked_scatter(mask[..., None].expand_as(x), new),
    "scatter, mask of elements": lambda x, mask, new: x.masked_scatter(mask[..., None] & (x[:1, :1] < 99), new),
    "scatter, in place": lambda x, mask, new: x.clone().masked_scatter_(mask[..., None], new),
    "scatter, values left over": lambda x, mask, new: x.masked_scatter(mask[..., None], F.pad(new, (0, 1))),
    "put rows": lambda x, mask, new: assigned(x, mask, new.flatten(0, 1)),
    "put one row": lambda x, mask, new: assigned(x, mask, new.sum((0, 1))),
    "put a number": lambda x, mask, new: assigned(x, mask, 0.5) + new.sum(1, keepdim=True),
    "put a column": lambda x, mask, new: assigned(x, mask, new.flatten(0, 1)[:, :1]),
    "put behind a dim": lambda x, mask, new: assigned(x.movedim(2, 0), (slice(None), mask), new.flatten(0, 1).t()),
    "put through a view": lambda x, mask, new: assigned_through_a_view(x, mask, new.flatten(0, 1)[:, :2]),
    "put twice": lambda x, mask, new: assigned(assigned(x, mask, new.flatten(0, 1)), ~mask, new.mean((0, 1))),
    "put and add": lambda x, mask, new: x.index_put((mask,), new.flatten(0, 1), accumulate=True),
    "overlapping windows": lambda x, mask, new: windows(x + new[:, :1], step=2, size=4),
    "windows that leave a rest": lambda x, mask, new: windows(x + new[:, :1], step=3, size=4),
    "windows with gaps": lambda x, mask, new: windows(x + new[:, :1], step=4, size=3),
    "write with gaps": lambda x, mask, new: written_with_gaps(x + new[:, :1]),
}
COMMON = ["scatter, expanded mask", "put rows", "overlapping windows"]


class Mixer(nn.Module):
    def __init__(self, name, width=6):
        super().__init__()
        self.name, self.text, self.vision = name, nn.Linear(4, width), nn.Linear(4, width)

    def forward(self, x, mask, images):
        mixed = OPS[self.name](self.text(x), mask, self.vision(images))
        return mixed.cumsum(1).sin().mean()


def batch(rows, length):
    mask = torch.rand(rows, length).argsort(1) < IMAGE_TOKENS
    return {"x": torch.randn(rows, length, 4), "mask": mask, "images": torch.randn(rows, IMAGE_TOKENS, 4)}


def train_against_eager(mesh, name, backend="eager", width=6, length=12):
    model, batches = Mixer(name, width), [batch(4, length), batch(4, length), batch(3, length - 4)]
    reference, example = copy.deepcopy(model), oracle.own_rows(batches[0], mesh)
    with oracle.capturing_once():
        step = oracle.compile_tight(model, (), example, optimizer=zoo.SGD, backend=backend, mesh=mesh)
    oracle.assert_same_training(step, reference, batches, None, zoo.SGD, mesh)
    assert oracle.measured_peak(step, zoo.SGD, example, micro_batches=2) <= step.plan.peak_memory
    return len(step.plans)


def train_at_random(mesh, name):
    for seed in range(2):
        with at_random(seed):
            train_against_eager(mesh, name)


@pytest.mark.parametrize("name", cases(OPS, quick=[*COMMON, "put a number", "write with gaps"]))
def test_trains_like_eager_at_the_smallest_budget(name):
    plans = train_against_eager(None, name)
    assert plans <= (1 if name.startswith(("scatter", "put")) else 2)  # as_strided's backward fixes the sizes


@pytest.mark.parametrize("name", cases(COMMON, quick=["scatter, expanded mask"]))
def test_trains_like_eager_on_inductor(name):
    train_against_eager(None, name, "inductor", width=128, length=32)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*COMMON, "put a number"])
def test_trains_like_eager_on_a_gpu(name):
    reference, example = Mixer(name), batch(4, 12)
    model, on_gpu = copy.deepcopy(reference).cuda(), {key: value.cuda() for key, value in example.items()}
    reference(**example).backward()
    oracle.compile_tight(model, (), on_gpu, backend="eager")(**on_gpu).backward()
    oracle.assert_same_gradients(model.cpu(), reference)


@pytest.mark.parametrize("name", COMMON)
def test_trains_like_eager_in_chunks_of_the_batch(name):
    with chunking("batch"):
        train_against_eager(None, name)


@pytest.mark.parametrize("name", cases(COMMON, quick=["put rows"]))
@pytest.mark.slow
def test_trains_like_eager_on_two_ranks(name, two_ranks):
    two_ranks(train_against_eager, name)
    two_ranks(train_at_random, name)


@pytest.mark.parametrize("name", [*COMMON, "scatter, broadcast mask"])
def test_no_index_is_made_for_each_element(name):
    example, width = batch(4, 64), 256
    step = snugfit.compile(Mixer(name, width), (), example, backend="eager")

    class Indices(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
            assert op.overloadpacket not in (torch.ops.aten.masked_scatter, torch.ops.aten.masked_scatter_backward)
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                largest[result.dtype] = max(largest.get(result.dtype, 0), result.numel())
            return result

    largest = {}
    with Indices():
        step(**example).backward()
    assert largest[torch.float32] >= example["mask"].numel() * width
    assert largest.get(torch.int64, 0) <= example["mask"].numel()


@pytest.mark.parametrize(("name", "change"), [("scatter, expanded mask", 1), ("put rows", 1), ("put rows", -1)])
def test_a_mask_that_does_not_match_the_values_raises_as_in_eager(name, change):
    model, example = Mixer(name), batch(4, 12)
    step = snugfit.compile(model, (), example, backend="eager")
    example["mask"][0] = torch.arange(12) < IMAGE_TOKENS + change
    for run in (model, step):
        with pytest.raises((RuntimeError, IndexError)):
            run(**example)


def test_a_mask_may_be_empty():
    model, example = Mixer("scatter, expanded mask"), batch(4, 12)
    reference, step = copy.deepcopy(model), snugfit.compile(model, (), example, backend="eager")
    example["mask"].zero_()
    oracle.assert_same_backward(step, reference, **example)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(dims=st.lists(st.tuples(st.integers(1, 4), st.integers(0, 13)), max_size=3), offset=st.integers(0, 5))
def test_the_views_that_replace_as_strided_show_the_same_elements(dims, offset):
    x, size, stride = torch.arange(48).view(4, 2, 6).transpose(0, 2), [n for n, _ in dims], [s for _, s in dims]
    view = as_strided(x, size, stride, offset)
    assume(view is not NotImplemented)
    assert torch.equal(view, x.as_strided(size, stride, offset))
