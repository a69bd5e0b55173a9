"""The private torch APIs behind process groups, each with the reason. Checked on torch 2.11 to 2.14."""

import contextlib
import ctypes
import functools
import socket
import struct
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
from torch.distributed import distributed_c10d

from snugfit import _torch

# A TCPStore's client first sends VALIDATE with a magic number, and its PING is answered with the same four bytes.
_PING = struct.pack("=BIB4s", 0, 0x3C85F7CE, 13, b"ping")
_PICKLING = ("_object_to_tensor", "_tensor_to_object")


def process_groups() -> list[Any]:
    """All that this rank belongs to, whoever made them."""
    return list(distributed_c10d._world.pg_map)


def collectives_begun() -> int:
    """A number that changes with each collective of any group."""
    count = 0
    for group in process_groups():
        with contextlib.suppress(RuntimeError):  # not every backend counts
            count += group._get_sequence_number_for_group()
    return count


def timeout(group: Any, device: torch.device) -> timedelta | None:
    """Only setting it is public."""
    try:
        return group._get_backend(device).options._timeout  # type: ignore[no-any-return]
    except (AttributeError, RuntimeError):
        return None


@functools.cache
def show_waits() -> None:
    """`Work.wait` is C++, so a thread in it would look as if it were busy in the caller's line."""
    wait = distributed_c10d.Work.wait

    @functools.wraps(wait)
    def waiting(*args: Any, **kwargs: Any) -> bool:
        return wait(*args, **kwargs)

    distributed_c10d.Work.wait = waiting  # type: ignore[method-assign]


def collective_at(innermost: FrameType) -> str:
    """The name of the collective that a thread is in, or nothing. Torch has no hook that tells."""
    if innermost.f_globals is globals() and innermost.f_code.co_name == "waiting":
        return (innermost.f_back and collective_at(innermost.f_back)) or "an asynchronous collective"
    frame: FrameType | None = innermost
    if innermost.f_globals is vars(distributed_c10d):
        return "" if innermost.f_code.co_name in _PICKLING else f"torch.distributed.{innermost.f_code.co_name}"
    while frame and frame.f_globals.get("__name__", "").startswith("torch."):
        if frame.f_globals["__name__"] == "torch.distributed._functional_collectives":
            return "a collective of a DTensor"
        frame = frame.f_back
    return ""


def store_answers(address: tuple[str, int], seconds: float) -> bool:
    """Whether a TCPStore's server is running. Torch's own client would retry, and fill the log with stack traces."""
    with contextlib.suppress(OSError), socket.create_connection(address, seconds) as connection:
        connection.sendall(_PING)
        return connection.recv(4) == _PING[-4:]
    return False


def never_destroy(group: Any) -> None:
    """Gloo's destructor joins its threads, and one in the middle of a message stays there until the timeout."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


def accumulates_into(weight: torch.Tensor) -> bool:
    """Whether the running backward adds to a leaf's `.grad`, as `autograd.grad` does not."""
    try:
        return _torch.will_run(torch.autograd.graph.get_gradient_edge(weight).node)
    except RuntimeError:
        return False


def wants_gradient(node: Any) -> bool:
    """Whether the running backward needs what flows to an autograd node, as one that was given `inputs` may not."""
    try:
        return node is not None and _torch.will_run(node)
    except RuntimeError:  # which is its answer for a leaf whose gradient `autograd.grad` returns
        return True
