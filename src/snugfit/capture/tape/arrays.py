"""NumPy arrays share memory with tensors, and Python may change them unseen, long before the plan reads the tensor."""

from typing import Any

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
        self._lent: list[tuple[np.ndarray, bytes, int, int, str]] = []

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

    def lent(self, array: np.ndarray, stand_in: Any) -> np.ndarray:
        """The array is a copy of a stand-in's values, where in eager it would be their memory."""
        self._lent.append((array, array.tobytes(), self._log.base(stand_in._ref), len(self._log.steps), user_line()))
        return array

    def finish(self) -> None:
        log = self._log
        for ref, tensor in self._copied.items():
            if ref in log.written:  # the change must reach the array
                log.tensors[~ref] = tensor
        for array, then, base, start, line in self._lent:
            later = (log.base(ref) for step in log.steps[start:] for ref in step.operands)
            if array.tobytes() != then and base in later:
                raise CaptureError(
                    f"{line}: the array made here is changed, and then its tensor is used again, which a compiled step "
                    "cannot follow. Change a copy, and make a new tensor of that"
                )
