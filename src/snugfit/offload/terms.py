"""What the planner is told, beside a schedule."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from snugfit.cost.spaces import Room
from snugfit.ir.offload import Homes, Space


class WeightTerms(NamedTuple):
    may_leave: bool
    state: tuple[int, ...]  # the bytes of each tensor of its optimizer state that may leave
    is_in_checkpoint: bool  # so on the disk it takes no more room
    is_built_whole: bool  # it is lazy, and cannot be built in pieces
    is_stepped_afterwards: bool  # so it is loaded for that, with its state, when the schedule has ended
    steps_on_host: bool  # whether the optimizer can update it there


@dataclass(frozen=True)
class Terms:
    device: torch.device
    rooms: Mapping[Space, Room]  # in the order in which they are filled
    weights: Mapping[str, WeightTerms]
    fixed: Homes  # what earlier plans have offloaded, and is not worth bringing back
    keeps_casts: bool = True  # beside offloaded weights, so that only those travel
