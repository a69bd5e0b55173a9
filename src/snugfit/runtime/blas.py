"""Keeps cuBLAS to the two workspaces that a plan counts: one for forward's thread and one for autograd's.

Torch allocates one for each thread on each stream, and keeps them all for ever.
"""

import threading

import torch

from snugfit._torch import cuda

_COUNTED = 2

# By device, the streams and threads that are known to have one.
_owners: dict[torch.device, set[tuple[torch.cuda.Stream, int | None]]] = {}


def make_room(device: torch.device) -> None:
    """Call it before running products. When a step moves to another stream or thread, the old workspaces are freed."""
    if device.type != "cuda":
        return
    stream = torch.cuda.current_stream(device)
    if device not in _owners:  # the program itself may have run products
        _owners[device] = {(torch.cuda.default_stream(device), threading.main_thread().ident)}
    owners, owner = _owners[device], (stream, threading.get_ident())
    if owner in owners:
        return
    if len(owners) == _COUNTED or any(other != stream for other, _ in owners):
        # A CUDA graph has its workspace's address built in.
        if not any(each.is_private for each in cuda.segments(device)):
            cuda.free_blas_workspaces()
        owners.clear()
    owners.add(owner)
