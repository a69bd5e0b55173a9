"""A GPU, real or mock, in the state that a test of memory needs."""

import contextlib
import gc
import os
from unittest import mock

import torch

from snugfit._torch import cuda
from snugfit.runtime import blas
from tests import mockgpu

MIB = 1 << 20


def on_an_empty_card(_mesh, function, *args):
    """Call the function as a new process would, whatever earlier tests have left with the allocator."""
    gc.unfreeze()
    gc.collect()
    cuda.free_blas_workspaces()
    torch.cuda.empty_cache()
    cuda.set_allocator_settings("expandable_segments:False")
    cuda.set_allocator_settings("")  # as if nobody had chosen that
    blas._owners.clear()
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.memory_allocated() == 0, "an earlier test still holds tensors"
    return function(*args)


@contextlib.contextmanager
def card_of(nbytes):
    """The mock card has just that much memory, and of a real one the allocator gets no more."""
    if mockgpu.is_running():
        with mock.patch.dict(os.environ, MOCK_GPU_MIB=str(nbytes // MIB)):
            yield
        return
    torch.cuda.set_per_process_memory_fraction(nbytes / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
