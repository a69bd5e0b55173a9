"""A schedule: the order in which a graph's ops run, some of them twice, and when each storage is freed."""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from torch import fx

from snugfit.ir.nodes import Primitive, is_backward, is_op, results, storage
from snugfit.ir.offload import Traffic, Transfer
from snugfit.ir.sizes import Sizes, evaluate


class Dataflow:
    """A graph's ops, with the storages that each reads and writes. Views cost nothing and are looked through."""

    def __init__(self, graph: fx.Graph) -> None:
        self.ops = [node for node in graph.nodes if is_op(node)]
        self.forward = [op for op in self.ops if not is_backward(op)]
        self.index = {op: index for index, op in enumerate(self.ops)}
        self.reads = {op: tuple(dict.fromkeys(map(storage, op.all_input_nodes))) for op in self.ops}
        self.writes = {op: tuple(value for value in results(op) if value is not None) for op in self.ops}
        self.writer = {value: op for op in self.ops for value in self.writes[op]}
        self.readers: dict[fx.Node, list[fx.Node]] = {value: [] for value in self.writer}
        for op in self.ops:
            for value in self.reads[op]:
                self.readers.setdefault(value, []).append(op)

    def producers(self, op: fx.Node) -> Iterator[fx.Node]:
        return (self.writer[value] for value in self.reads[op] if value in self.writer)

    def consumers(self, op: fx.Node) -> Iterator[fx.Node]:
        return (reader for value in self.writes[op] for reader in self.readers[value])

    def forward_users(self, value: fx.Node) -> list[fx.Node]:
        """The op that writes the value, and the ops of forward that read it."""
        return [self.writer[value], *(reader for reader in self.readers[value] if not is_backward(reader))]


Role: TypeAlias = Literal["", "param_comm", "nested_remat", "second_pass", "update"]  # why it is apart from its layer


class Place(NamedTuple):
    """Where in a schedule a step runs. No segment is fused across two places, so equal layers get equal code."""

    backward: bool
    block: int  # the unit of recomputation
    layer: str  # the path of the repeated layer, if any
    region: tuple[int, ...]  # in backward, the user's checkpoint, if it lies inside another
    role: Role = ""


class Phase(enum.Enum):
    NOW = "now"
    START = "start"  # a transfer or a bucket of collectives is sent off, and its results are allocated
    WAIT = "wait"  # they have arrived, and its arguments may be freed
    MEASURE = "measure"  # an update only adds its gradient to the total norm. It runs again once that is known
    ON_HOST = "on host"  # an update runs there, on a gradient that has been sent there


class Call(NamedTuple):
    """A step before liveness analysis."""

    ops: list[fx.Node]
    place: Place
    phase: Phase = Phase.NOW


@dataclass(frozen=True)
class Step:
    """One call in the generated code: an op, a fused segment, a loop, a transfer, or a bucket of like ops."""

    ops: tuple[fx.Node, ...]
    place: Place
    reads: tuple[fx.Node, ...]
    writes: tuple[fx.Node, ...]  # the storages that it allocates
    frees: tuple[fx.Node, ...]  # those that are dead after it
    fused: bool = False
    in_place: bool = False  # it allocates nothing, as when it overwrites its first argument, which is dead after it
    body: "Schedule | None" = None  # a loop's steps
    chunk: int = 0  # and the largest size of its chunks
    phase: Phase = Phase.NOW
    traffic: Traffic | None = None

    @property
    def transfer(self) -> Transfer | None:
        return self.traffic and self.traffic.transfer  # type: ignore[return-value]

    @property
    def target(self) -> Any:
        return self.ops[0].target

    @property
    def backward(self) -> bool:
        return self.place.backward

    def chunks(self, sizes: Sizes) -> int:
        """How often a loop runs its body."""
        return -(-int(evaluate(self.target.extent, sizes)) // self.chunk)


@dataclass
class LiveRange:
    """One life of a storage, in indices of steps. A recomputed value has several."""

    value: fx.Node
    start: int  # the step that allocates it
    stop: int  # the step after which it is freed, or the number of steps if it outlives them
    reads: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Schedule:
    steps: tuple[Step, ...]
    recomputed: frozenset[fx.Node] = frozenset()

    @property
    def pause_index(self) -> int:
        return next(index for index, step in enumerate(self.steps) if step.target is Primitive.PAUSE)

    def live_ranges(self) -> list[LiveRange]:
        """In the order of allocation."""
        ranges, live = [], dict[fx.Node, LiveRange]()
        for index, step in enumerate(self.steps):
            for value in live.keys() & step.reads:
                live[value].reads.append(index)
            for value in step.writes:
                live[value] = LiveRange(value, index, len(self.steps))
                ranges.append(live[value])
            for value in step.frees:
                live.pop(value).stop = index
        return ranges

    def live_values(self, index: int) -> list[fx.Node]:
        """The storages that exist while a step runs."""
        return [each.value for each in self.live_ranges() if each.start <= index <= each.stop]


def dead_after(reads: Sequence[fx.Node], writes: Sequence[fx.Node], live: set[fx.Node]) -> list[fx.Node]:
    """The values that a statement uses for the last time. Call it on the last statement first: it updates `live`."""
    dead = [value for value in (*reads, *writes) if value not in live]
    live.difference_update(writes)
    live.update(reads)
    return dead
