"""NumPy arrays share memory with tensors, and Python may change them unseen, long before the plan reads the tensor."""

import numpy as np
from torch import Tensor

from snugfit._torch.tape import untraced
from snugfit.capture.tape.log import Log
from snugfit.capture.tape.origins import user_line
from snugfit.errors import CaptureError


class SharedArrays:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._borrowed: dict[int, Tensor] = {}  # by id, the tensors that this call has made of arrays
        self._copied: dict[int, Tensor] = {}  # those that are sources, by their refs
        self._lent: list[tuple[np.ndarray, bytes, int, slice, str]] = []

    def borrowed(self, tensor: Tensor) -> Tensor:
        self._borrowed[id(tensor)] = tensor
        return tensor

    def as_it_is_now(self, tensor: Tensor) -> Tensor:
        """For the next source, since a loop may fill one array again and again."""
        if id(tensor) not in self._borrowed:
            return tensor
        self._copied[~len(self._log.tensors)] = tensor
        with untraced():
            return tensor.clone()

    def lent(self, array: np.ndarray, ref: int, is_the_memory: bool) -> np.ndarray:
        """A change to a copy would miss the later steps. A change to the memory itself would reach the earlier ones."""
        now = len(self._log.steps)
        misled = slice(now) if is_the_memory else slice(now, None)
        self._lent.append((array, array.tobytes(), self._log.base(ref), misled, user_line()))
        return array

    def finish(self) -> None:
        log = self._log
        for ref, tensor in self._copied.items():
            if ref in log.written:  # the change must reach the array
                log.tensors[~ref] = tensor
        for array, then, base, misled, line in self._lent:
            used = (log.base(ref) for step in log.steps[misled] for ref in step.operands)
            if array.tobytes() != then and base in used:
                raise CaptureError(
                    f"{line}: the array made here is changed while its tensor is in use, which a compiled step "
                    "cannot follow. Change a copy, and make a new tensor of that"
                )
