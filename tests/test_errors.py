import pickle

import pytest
import torch
from accelerate.utils import find_executable_batch_size
from torch import nn

import snugfit


def test_a_refusal_is_an_out_of_memory_error_and_survives_pickling():
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory") as refusal:
        snugfit.compile(nn.Linear(4, 4), (torch.ones(4),), memory=1, backend="eager")
    copy = pickle.loads(pickle.dumps(refusal.value))
    assert (copy.args, copy.minimum) == (refusal.value.args, refusal.value.minimum)


def test_accelerate_finds_a_batch_that_fits():
    @find_executable_batch_size(starting_batch_size=1000)
    def fitted(rows):
        snugfit.compile(nn.Linear(4, 256), (torch.ones(rows, 4),), memory=2_000_000, backend="eager")
        return rows

    assert 500 < fitted() < 1000
