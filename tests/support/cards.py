"""A GPU, real or mock, in the state that a test of memory needs."""

import gc

import torch


def on_an_empty_card(_mesh, function, *args):
    """Call the function as a new process would, whatever earlier tests have left with the allocator."""
    gc.unfreeze()
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.memory_allocated() == 0, "an earlier test still holds tensors"
    return function(*args)
