"""Finds the races between CUDA's streams that a mock cannot show, by what each stream has been told to wait for."""

import contextlib
from collections import Counter, defaultdict
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from snugfit._torch.arguments import find, written_tensors
from snugfit.ir.spec import Spec


class _Accesses(TorchDispatchMode):
    """Each stream has a vector clock. Two accesses race if they overlap, one writes, and neither comes first."""

    def __init__(self):
        super().__init__()
        self.clocks, self.by_stream, self.races = defaultdict(Counter), defaultdict(list), []

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not (op.is_view or "empty" in op.__name__ or "set_" in op.__name__):
            written = {id(each) for each in (*written_tensors(op, args, kwargs or {}), *find(torch.Tensor, [result]))}
            for tensor in find(torch.Tensor, (args, kwargs, result)):
                if type(tensor) in (torch.Tensor, torch.nn.Parameter) and (tensor.is_cuda or "copy_" in op.__name__):
                    self._note(op, tensor.data_ptr(), Spec.of(tensor).nbytes({}), id(tensor) in written)
        return result

    def _note(self, op, start, nbytes, writes):
        stream = torch.cuda.current_stream().cuda_stream
        clock = self.clocks[stream]
        clock[stream] += 1
        for other in self.by_stream.keys() - {stream}:
            for time, their_start, their_stop, they_write, their_op in reversed(self.by_stream[other]):
                if time <= clock[other]:
                    break
                if (writes or they_write) and max(start, their_start) < min(start + nbytes, their_stop):
                    self.races.append((their_op, op))
        self.by_stream[stream].append((clock[stream], start, start + nbytes, writes, op))


@contextlib.contextmanager
def watching_streams():
    """Gives what it has seen: `races` has pairs of ops, and `by_stream` each stream's accesses."""
    seen, stamps = _Accesses(), {}
    record_event, wait_event = torch.cuda.Stream.record_event, torch.cuda.Stream.wait_event

    def record(stream):
        event = record_event(stream)
        stamps[id(event)] = event, seen.clocks[stream.cuda_stream].copy()
        return event

    def wait(stream, event):
        seen.clocks[stream.cuda_stream] |= stamps[id(event)][1]
        wait_event(stream, event)

    with mock.patch.multiple(torch.cuda.Stream, record_event=record, wait_event=wait), seen:
        yield seen
