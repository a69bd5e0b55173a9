"""A search's decisions as plain numbers. They are the format of a saved plan: a new field needs a default."""

from dataclasses import dataclass, field

from torch import nn

from snugfit.cost.cluster import ClusterRecord
from snugfit.errors import PlanError
from snugfit.report.breakdown import Breakdown


@dataclass(frozen=True)
class ScheduleRecord:
    variant: str
    graph: str
    seconds: float
    accumulating: bool
    blocks: list[tuple[int, int]]  # runs of ops: their block, and how many
    recomputed: list[int]
    chunks: dict[int, int]
    repeating: list[int]
    reach: dict[int, int]
    depths: dict[int, int]
    drops_skips: bool
    gradients: tuple[float, bool, bool] = (0.0, False, False)
    prompt: list[int] = field(default_factory=list)
    level: int = 0  # of memory that its transfers were planned for, if it has any
    offloads_weights: bool = False
    keeps_casts: bool = False
    updates_on_host: bool = False


@dataclass(frozen=True)
class Record:
    model: str  # its class
    weights: dict[str, str]  # each one's shape and dtype
    given_shape: tuple[int, ...]  # of the mesh, before any factoring
    cluster: ClusterRecord
    layouts: dict[str, tuple[int | None, ...]]
    step: str  # the digest of the captured graph, with its sizes and options
    pinned: list[str]  # the weights whose layouts were given
    rules: str  # the digest of the ways in which its ops can be split
    ways: list[tuple[int, ...]]  # the strategy of each group of ops, on each axis
    schedules: list[ScheduleRecord]

    def check(self, model: nn.Module, shape: tuple[int, ...]) -> None:
        if shape not in (self.given_shape, self.cluster.shape):
            ours, theirs = (f"a mesh of shape {each}" if each else "one device" for each in (self.given_shape, shape))
            raise PlanError(f"the plan is for {ours}, and this is {theirs}")
        if type(model).__name__ != self.model:
            raise PlanError(f"the plan is for a {self.model}, and this model is a {type(model).__name__}")
        weights = weights_of(model)
        for name in self.weights | weights:
            ours, theirs = (each.get(name, "absent") for each in (self.weights, weights))
            if ours != theirs:
                raise PlanError(f"the plan is for another model: {name} is {ours} there, and {theirs} here")


def weights_of(model: nn.Module) -> dict[str, str]:
    return {
        name: f"{list(each.shape)} {str(each.dtype).removeprefix('torch.')}" for name, each in model.named_parameters()
    }


@dataclass(frozen=True, repr=False)
class SavedPlan:
    peak_memory: int
    """The bytes that tensors never exceed on any rank, with or without gradient accumulation."""
    peak_by_kind: dict[str, int]
    step_time: float
    """The predicted seconds of forward, backward and the optimizer's step."""
    tokens: int
    """In one step, on all ranks: the entries of the first integer input with two dims, or 0 if there is none."""
    budget: int
    backend: str
    recomputed: int
    """How many of forward's ops run again in backward, in a call that finds no gradients."""
    details: dict[str, str] = field(compare=False)
    """The further lines of the summary."""
    record: Record
    anatomy: Breakdown = field(compare=False)
    """What the report shows."""
    host_memory: int = field(default=0, kw_only=True)
    """The bytes that offloading never exceeds in the host's memory, for each rank."""
    disk_bytes: int = field(default=0, kw_only=True)
    """And in files."""
