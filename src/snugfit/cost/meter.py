"""Measures how far tensor memory rises while some work runs."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from snugfit import _torch


def rise(work: Callable[[], object]) -> int:
    """The most bytes that `work` holds at once, counting kernels' workspace. It sees the calling thread's tensors."""
    if _torch.profiler_is_running():
        with ThreadPoolExecutor(1) as unprofiled:
            return unprofiled.submit(rise, work).result()
    with _torch.allocation_log() as log:
        work()
    return max(itertools.accumulate(log, initial=0))
