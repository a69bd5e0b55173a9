import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import snugfit
from tests.support import oracle


def shifted_labels(y, _):
    rows = y.shape[0]
    return functional.cross_entropy(y @ y.T, (torch.arange(rows) + rows // 2) % rows)


def written_half(y, _):
    y = y.clone()
    y[: y.shape[0] // 2] *= 2
    return y


BY_POSITION = {
    "chunk": lambda y, _: torch.sub(*y.chunk(2)),
    "halves by len": lambda y, _: y[: len(y) // 2] - y[len(y) // 2 :],
    "a fixed count": lambda y, _: y[:2],
    "the last rows": lambda y, _: y[1:],
    "view": lambda y, _: torch.sub(*y.view(2, -1, 4)),
    "unflatten after a transpose": lambda y, _: y.t().unflatten(1, (2, -1)).diff(dim=1),
    "flattened tokens": lambda y, _: torch.sub(*y.flatten().chunk(2)),
    "after an op without a rule": lambda y, _: torch.sub(*y.cummax(1).values.chunk(2)),
    "one row": lambda y, _: y - y[0],
    "flip": lambda y, _: y - y.flip(0),
    "roll": lambda y, _: y - y.roll(1, 0),
    "diagonal": lambda y, _: (y @ y.T).diagonal(2),
    "the caller's indices": lambda y, index: y - y[index],
    "index_select": lambda y, index: y - y.index_select(0, index + 0),
    "a list": lambda y, _: y[[0, 1]],
    "arange": lambda y, _: y[torch.arange(2)],
    "shifted labels": shifted_labels,
    "a write": written_half,
    "joined labels": lambda y, _: y[:, 0] * torch.cat([torch.ones(y.shape[0] // 2), torch.zeros(y.shape[0] // 2)]),
    "repeated labels": lambda y, _: y[:, 0] * torch.arange(y.shape[0] // 2).repeat(2),
    "a mask of half": lambda y, _: y[:, 0] * (torch.arange(y.shape[0]) < y.shape[0] / 2),
    "real and fake": lambda y, _: sum(
        (1 + sign * part).relu().mean() for sign, part in zip((1, -1), y.chunk(2), strict=True)
    ),
    "swapped halves": lambda y, _: y - torch.cat(y.chunk(2)[::-1]),
    "added halves": lambda y, _: torch.add(*y.chunk(2)),
}
ALIKE_FOR_ALL_ROWS = {
    "interleaved pairs": lambda y, _: y[::2] - y[1::2],
    "grouped neighbours": lambda y, _: y.view(-1, 2, 4).diff(dim=1),
    "a column of each row": lambda y, index: y[torch.arange(y.shape[0]), index],
    "joined and cut again": lambda y, _: torch.sub(*torch.cat([y, y.sin()]).tanh().chunk(2)),
    "features": lambda y, _: torch.sub(*y.t().flatten().chunk(2)),
    "sorted": lambda y, _: y[y.sum(1).argsort()],
    "contrastive": lambda y, _: functional.cross_entropy(y @ y.T, torch.arange(y.shape[0])) + (y @ y.T).diagonal(),
    "in chunks": lambda y, _: torch.cat([part.logsumexp(1) for part in y.chunk(2)]),
    "a chunked loss": lambda y, index: sum(
        functional.cross_entropy(*pair, reduction="sum") for pair in zip(y.split(3), index.split(3), strict=True)
    ),
    "labels of pairs": lambda y, _: (y[::2] @ y[1::2].T) * torch.eye(y.shape[0] // 2),
    "an offset that equals half the rows": lambda y, _: y * (torch.arange(4).expand(len(y), -1) + 4),
    "a loop over rows": lambda y, _: torch.stack([row.sin() for row in y]),
}


def batch_and_forward(pick):
    batch = {"x": torch.randn(8, 4), "index": torch.arange(8) % 4}
    return batch, lambda model, x, index: pick(model(x), index).square().mean()


def refuse_each(mesh):
    model = nn.Linear(4, 4)
    for name, pick in BY_POSITION.items():
        batch, forward = batch_and_forward(pick)
        with pytest.raises(snugfit.CaptureError, match=r'positions.py:\d+: .*batch="global".*batch="local"'):
            snugfit.compile(model, (), oracle.own_rows(batch, mesh), forward=forward, mesh=mesh, backend="eager")
            pytest.fail(f"{name} was not refused")


def train_each(mesh):
    cases = [*((pick, None) for pick in ALIKE_FOR_ALL_ROWS.values()), (BY_POSITION["chunk"], "global")]
    for pick, meaning in cases:
        model, (batch, forward) = nn.Linear(4, 4), batch_and_forward(pick)
        reference, options = copy.deepcopy(model), {"forward": forward, "mesh": mesh}
        step = snugfit.compile(model, (), oracle.own_rows(batch, mesh), batch=meaning, backend="eager", **options)
        oracle.assert_same_backward(step, reference, **options, **batch)


def test_taking_the_batch_apart_by_position_is_refused_on_a_mesh(two_ranks):
    two_ranks(refuse_each)


@pytest.mark.slow
def test_what_treats_all_rows_alike_or_asks_for_the_global_batch_trains(two_ranks):
    two_ranks(train_each)


def test_one_device_has_only_one_meaning_of_the_batch():
    model, (batch, forward) = nn.Linear(4, 4), batch_and_forward(BY_POSITION["chunk"])
    reference = copy.deepcopy(model)
    step = snugfit.compile(model, (), batch, forward=forward, backend="eager")
    oracle.assert_same_backward(step, reference, forward=forward, **batch)
    for meaning, error, message in (("local", ValueError, "not available yet"), (batch, TypeError, "goes in kwargs")):
        with pytest.raises(error, match=message):
            snugfit.compile(model, (), batch, forward=forward, batch=meaning)
