"""Torch's indexing makes a plain int of a symbolic position, which would cost a plan for each. `select` does not."""

from typing import Any

import torch
from torch import Tensor


def with_positions_selected(tensor: Tensor, index: Any) -> tuple[Tensor, Any]:
    """A view and an index into it that mean the same, without symbolic positions."""
    parts = index if isinstance(index, tuple) else (index,)
    if not any(isinstance(part, torch.SymInt) for part in parts):
        return tensor, index
    skipped = tensor.ndim - sum(map(_dims_taken, parts))  # by an ellipsis
    dim, rest = 0, []
    for part in parts:
        if isinstance(part, torch.SymInt):
            tensor = tensor.select(dim, part)
        else:
            rest.append(part)
            dim += skipped if part is ... else _dims_taken(part)
    return tensor, tuple(rest)


def _dims_taken(part: Any) -> int:
    if part is None or part is ... or isinstance(part, bool):
        return 0
    is_mask = isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8)
    return int(part.ndim) if is_mask else 1
