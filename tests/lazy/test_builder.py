import weakref

import pytest
import torch
from torch import nn

from snugfit.cost import meter
from snugfit.lazy import LazyInitContext, build, is_lazy, settle
from tests.lazy.support import assert_same_bits, eagerly, lazily, share

WIDTH, LAYERS = 512, 8
TENSOR = WIDTH * WIDTH * 4
SLACK = 32 << 10  # generator states


def initialised_in_passes():
    """Running this in the order that it was written would hold every weight whole."""
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    for weight in reversed(list(model.parameters())):
        nn.init.normal_(weight)
    for weight in model.parameters():
        weight.data.mul_(0.5)
        weight.data[7].zero_()
    return model


def test_construction_allocates_nothing():
    assert meter.rise(lambda: lazily(lambda: nn.Linear(1 << 20, 1 << 20).bfloat16())) < SLACK


def test_materialising_peaks_at_the_model():
    model = lazily(initialised_in_passes)
    assert meter.rise(lambda: LazyInitContext.materialize(model)) <= LAYERS * TENSOR + SLACK


@pytest.mark.parametrize(("rng", "extra"), [("eager", TENSOR), ("per_tensor", TENSOR // 2)])
def test_building_shards_peaks_at_the_shards_and_at_most_one_tensor(rng, extra):
    model = lazily(initialised_in_passes, rng=rng)
    peak = meter.rise(lambda: list(build(model.parameters(), share(1, 8))))
    assert LAYERS * TENSOR // 8 <= peak <= LAYERS * TENSOR // 8 + extra + SLACK


def test_a_value_is_let_go_once_it_is_yielded():
    model = lazily(lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 3))
    pairs = build(model.parameters())
    for _ in model.parameters():
        storage = weakref.ref(next(pairs)[1].untyped_storage())
        assert storage() is None
    assert all(map(is_lazy, model.parameters()))


def test_the_order_depends_on_neither_the_seed_nor_the_rows():
    def order(seed, rows):
        model = lazily(initialised_in_passes, seed)
        names = {id(tensor): name for name, tensor in model.named_parameters()}
        return [names[id(tensor)] for tensor, _ in build(model.parameters(), rows)]

    assert order(0, None) == order(1, share(0, 2)) == order(2, lambda _: slice(0, 0))


def test_whole_values_share_storage_as_their_tensors_did():
    base = lazily(lambda: torch.zeros(4, 2))
    middle, view = base[1:3], base.t()
    values = [value for _, value in build([base, middle, view], lambda t: slice(0, 1) if t is middle else None)]
    values[0].add_(1)
    assert_same_bits(values, [torch.ones(4, 2), torch.zeros(1, 2), torch.ones(2, 4)])


def test_columns_are_the_rows_of_a_transpose():
    weight = lazily(lambda: nn.Linear(7, 5)).weight.t()
    columns = [value for rank in range(2) for _, value in build([weight], share(rank, 2))]
    assert_same_bits(torch.cat(columns).t(), eagerly(lambda: nn.Linear(7, 5)).weight)


def test_settling_gives_one_object_a_value_of_the_callers_choice():
    layer = lazily(lambda: nn.Linear(2, 2))
    settle(layer.weight, torch.ones(1, 2))
    assert type(layer.weight) is nn.Parameter and layer.weight.requires_grad and not vars(layer.weight)
    assert_same_bits(layer.weight, torch.ones(1, 2))


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="plain Tensor"):
        build([torch.ones(2)])
    with pytest.raises(TypeError, match="slice or None"):
        build([lazily(lambda: torch.ones(2))], lambda _: 1)
    with pytest.raises(ValueError, match=r"shape \(\)"):
        build([lazily(lambda: torch.ones(()))], lambda _: slice(1))
