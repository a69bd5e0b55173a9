"""What the compiler returns. It is plain data, which the runtime loads and the disk cache keeps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from snugfit.capture.formulas import Formulas
from snugfit.capture.step_graph import Interface
from snugfit.codegen.kernel import Kernel
from snugfit.cost.resident import Resident
from snugfit.ir.attributes import GatherKey, Slot
from snugfit.ir.offload import Footprint
from snugfit.ir.placements import Share
from snugfit.ops.division import Split
from snugfit.report.plan import Plan

Owned: TypeAlias = Slot | int  # a tensor that the caller can change: a placeholder, or an output by its index
OutputSplits: TypeAlias = tuple[Formulas, Sequence[Split | None]]  # one for each output, in the formulas' symbols


@dataclass(frozen=True)
class Routine:
    """One generator in the plan's code, with what autograd must know about it."""

    name: str
    stages: tuple[tuple[Slot, ...], ...]  # whose gradients it yields, each time that it is resumed
    stage_reads: tuple[tuple[Owned, ...], ...]  # what each stage reads, and so must not change before it
    reread: tuple[Owned, ...]  # all of those
    recomputed_from: tuple[Owned, ...]  # what is read on the other side of the pause than in eager
    watched_outputs: tuple[int, ...]  # the outputs among either
    changed: tuple[Slot, ...]  # the inputs and constants that it writes to
    waiting: int  # the bytes that it holds between forward and backward
    accumulating_peak: int
    gradient_bytes: int
    updates: bool  # whether it also steps the optimizer


@dataclass(frozen=True)
class Executable:
    plan: Plan  # which has the code
    interface: Interface
    segments: Mapping[str, Kernel]  # the functions in the code that Inductor replaces
    fresh: Routine  # for a call that finds no gradients, and may use their room
    accumulating: Routine
    resident: Resident  # if nothing were offloaded
    on_device: Resident
    footprint: Footprint
    needs: int  # the least room for tensors that it fits in
    no_remat_bytes: int  # the peak of the fastest plan with its sharding
    input_orders: tuple[tuple[Slot, tuple[int, ...]], ...]  # of the dims in memory, for inputs that may need a copy
    added_in_place: tuple[Slot, ...]  # the weights whose gradients go into `.grad` in pieces

    # On a mesh.
    rows: int  # the most that a rank may have
    shares: tuple[Share, ...]
    output_splits: tuple[Split | None, ...]  # where each output, and then each late one, carries the batch
    cached_gathers: frozenset[GatherKey]  # those whose results may stay for the next micro-batch
