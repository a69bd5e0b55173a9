"""From a schedule and a level of memory, to the fastest schedule with transfers that was found to stay below it."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import fx

from snugfit.cost.resident import Resident
from snugfit.cost.simulator import Timeline, loop_cost, simulate, total_bytes
from snugfit.cost.spaces import lane
from snugfit.ir.nodes import is_weight, slot_of, spec
from snugfit.ir.offload import Footprint, Homes, Kind, Space, Traffic, Transfer, gradient_number
from snugfit.ir.schedule import Phase, Schedule, Step
from snugfit.offload.eviction import Eviction, bytes_in, evict, send_away, stays_in_checkpoint
from snugfit.offload.host_updates import with_updates_on_host
from snugfit.offload.movables import Gap, Movable, Movables, Stay
from snugfit.offload.prefetch import Absence, overlap
from snugfit.offload.steps import with_transfers
from snugfit.offload.streaming import Stream, padding, read_streams, update_stream, updated_in_rows
from snugfit.offload.terms import Terms
from snugfit.schedule.scheduler import Decisions, Scheduler
from snugfit.spaces import home
from snugfit.spaces.extent import STAGING_BYTES

# The orders in which kinds leave. A weight is loaded twice, so it comes last.
_ORDERS: Sequence[Sequence[Kind]] = (
    ("activation", "gradient", "state", "weight"),
    ("state", "activation", "gradient", "weight"),
)
_WINDOWS = (0.5, 0.15)  # the shares of the memory above the floor that are kept for transfers under way
_LONGEST_WINDOW = 0.25  # of the step's time, which is all that a link could use
_ROOMY = 0.8  # of the level. A step that needs more leaves too little for its neighbours' transfers
_IN_PLACE_PADDING = 4  # tensors that may be on the memory of loaded ones
_MOVING_COPIES = 4  # of a piece, while a weight is built at its home or cast there
_SMALL, _SOON = 64 << 10, 1 / 16  # bytes, and a share of the steps
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Offloaded(NamedTuple):
    decisions: Decisions
    schedule: Schedule
    timeline: Timeline
    footprint: Footprint

    @property
    def seconds(self) -> float:
        return sum(self.timeline.seconds) + self.timeline.resident.optimizer.seconds

    @property
    def waiting(self) -> float:
        """The seconds that the device loses to transfers."""
        return sum(itertools.compress(self.timeline.seconds, (step.transfer for step in self.schedule.steps)))


class _Way(NamedTuple):
    """To run one step: with chunks of some size, and with some weights read in pieces."""

    step: Step
    streams: Mapping[tuple[Kind, fx.Node], Stream]  # which hold if that weight, or its state, is offloaded
    workspace: int  # of a loop
    seconds: float
    floor: int  # the step's memory, if all else is away
    cost: float  # its seconds, with those of the streams


class Planner:
    """For one schedule, whose loops it gives one of their `chunks` each."""

    def __init__(
        self,
        scheduler: Scheduler,
        decisions: Decisions,
        chunks: Mapping[fx.Node, Sequence[int]],
        resident: Resident,
        terms: Terms,
    ) -> None:
        self._costs, self._schedule = scheduler.costs, scheduler.schedule(decisions)
        if decisions.gradients.on_host:
            self._schedule, terms = with_updates_on_host(self._schedule, terms)
        self._scheduler, self._decisions, self._resident, self._terms = scheduler, decisions, resident, terms
        self._movables = Movables(self._schedule, scheduler.graph, self._costs, terms)
        self._state = {each.name: each for each in self._movables.state()}
        self._weights = {slot_of(node).name: node for node in scheduler.graph.nodes if is_weight(node)}
        steps, timeline = self._schedule.steps, simulate(self._schedule, self._costs, resident)
        self._seconds = timeline.seconds
        # This leaves out what depends on a step's way: the insides of a loop, and pieces.
        self._memory = np.array([*timeline.memory(accumulating=True), 0], dtype=np.int64)
        self._memory[:-1] -= [loop_cost(step, self._costs)[1] if step.body else 0 for step in steps]
        whole = [*self._movables.temporaries, *self._state.values(), *self._movables.weights({})]
        outside = self._resident_without([each for each in whole if each.name])
        self._memory[-1] = total_bytes(
            resident, max(outside.optimizer.temporaries + timeline.returned, outside.building)
        )
        self._floors = self._memory.copy()
        for movable in whole:
            send_away(self._floors, movable, self._beside(movable))
        self._margin = _IN_PLACE_PADDING * padding(self._costs)
        self._ways = {index: ways for index, step in enumerate(steps) if (ways := list(self._ways_of(index, chunks)))}
        self.floor = int(self._floors_with(self._chosen_ways(0)).max()) + self._margin

    def within(self, level: int) -> Offloaded:
        """It may be above the level, if the spaces cannot take enough, and it is never below the floor."""
        return min(self._attempts(level), key=lambda each: (max(each.timeline.peak(True), level), each.seconds))

    def _attempts(self, level: int) -> Iterator[Offloaded]:
        level = max(level, self.floor) - self._margin
        ways = self._chosen_ways(level)
        memory, floors, seconds = self._memory.copy(), self._floors_with(ways), list(self._seconds)
        streamed = defaultdict[fx.Node, list[int]](list)
        for index, way in ways.items():
            memory[index] += way.workspace
            seconds[index] = way.seconds
            for weight in (weight for kind, weight in way.streams if kind == "weight"):
                streamed[weight].append(index)
        at_home = [*self._state.values(), *self._movables.weights(streamed)]
        borrowed = {each: self._borrowed(each, ways) for each in at_home}
        times, room = [0.0, *itertools.accumulate(seconds)], next(iter(self._terms.rooms.values()))
        tried: set[frozenset[Movable]] = set()

        def is_brief(stay: Stay, gap: Gap) -> bool:
            return times[gap.stop] - times[gap.start] < 2 * room.seconds(stay.nbytes, is_load=True)

        for share, kinds in itertools.product(_WINDOWS, _ORDERS):
            window = share * min(level - np.median(floors), _LONGEST_WINDOW * times[-1] * room.inward.bandwidth)
            targets = level - np.minimum(window, share * (level - floors)).astype(np.int64)
            in_order = _in_order([*self._movables.temporaries, *at_home], kinds, len(seconds))
            eviction = evict(memory, targets, level, in_order, borrowed, self._terms, is_brief)
            if frozenset(eviction.spaces) not in tried:
                tried.add(frozenset(eviction.spaces))
                absences = list(self._absences(eviction))
                overlap(absences, eviction.memory, level, seconds, room.seconds(int(window), is_load=True))
                yield self._offloaded(eviction, absences, ways)

    def _ways_of(self, index: int, chunks: Mapping[fx.Node, Sequence[int]]) -> Iterator[_Way]:
        """None, if it has only the usual one."""
        usual, costs = self._schedule.steps[index], self._costs
        for step in (
            [self._scheduler.in_chunks(usual, size) for size in chunks[usual.ops[0]]] if usual.body else [usual]
        ):
            reads = {key: each for key, each in read_streams(step, costs).items() if self._movables.may_leave(key)}
            if not (reads or step.body):
                return
            seconds, workspace = loop_cost(step, costs) if step.body else (self._seconds[index], 0)
            always = {weight: each for weight, each in reads.items() if not each.is_optional}
            for chosen in [always, reads][: 1 + (always != reads)]:
                streams = self._with_update(step, {("weight", weight): each for weight, each in chosen.items()})
                spared = sum(costs.bytes(weight) + padding(costs) for weight in chosen)
                floor = self._floors[index] + workspace + sum(each.borrows for each in streams.values()) - spared
                room = next(iter(self._terms.rooms.values()))
                waiting = sum(room.seconds(costs.bytes(weight) * each.passes, True) for weight, each in chosen.items())
                yield _Way(step, streams, workspace, seconds, int(floor), seconds + waiting)

    def _with_update(
        self, step: Step, streams: dict[tuple[Kind, fx.Node], Stream]
    ) -> dict[tuple[Kind, fx.Node], Stream]:
        if not (name := updated_in_rows(step)):
            return streams
        weight, costs = self._weights[name], self._costs
        if self._movables.may_leave(weight):  # with room for its casts, and perhaps for the loop's own reading
            nbytes, reading = spec(weight).nbytes(costs.sizes), streams.get(("weight", weight), Stream(0, 0))
            borrows = sum(update_stream(step, each, costs).borrows for each in (nbytes, nbytes // 2))
            streams["weight", weight] = Stream(borrows + reading.borrows, 1 + reading.passes)
        if name in self._state:
            sizes = self._state[name].stays[0].sizes
            streams["state", weight] = Stream(sum(update_stream(step, each, costs).borrows for each in sizes), 1)
        return streams

    def _chosen_ways(self, level: int) -> dict[int, _Way]:
        """The fastest that leaves room, unless one that just fits is much faster."""

        def rank(way: _Way) -> tuple[int, float]:
            return max(way.floor, level), way.cost * (1 if way.floor <= _ROOMY * level else 1.25)

        return {index: min(ways, key=rank) for index, ways in self._ways.items()}

    def _floors_with(self, ways: Mapping[int, _Way]) -> np.ndarray:
        floors = self._floors.copy()
        floors[list(ways)] = [way.floor for way in ways.values()]
        return floors

    def _beside(self, movable: Movable) -> dict[int, int]:
        """A weight's casts are made when it is stored."""
        casts = sum(map(self._costs.device.allocated, movable.casts.values()))
        return dict.fromkeys(movable.stays[0].changes, casts) if casts else {}

    def _borrowed(self, movable: Movable, ways: Mapping[int, _Way]) -> dict[int, int]:
        key = movable.kind, movable.stays[0].value
        return self._beside(movable) | {index: ways[index].streams[key].borrows for index in movable.streamed_at}

    def _absences(self, eviction: Eviction) -> Iterator[Absence]:
        for number, (movable, space) in enumerate(eviction.spaces.items()):
            update = movable.stays[0].used_up_by
            transfer = functools.partial(
                self._transfer, gradient_number(update) if update else movable.name or number, space
            )
            beside, cast_bytes = max(self._beside(movable).values(), default=0), sum(movable.casts.values())
            for stay in movable.stays:
                changes = sorted(stay.changes if movable.name else stay.uses[:1])
                for gap in eviction.gaps[stay]:
                    is_changed, changes = changes[:1] and changes[0] < gap.start, [c for c in changes if c >= gap.start]
                    store = transfer(stay, sum(stay.sizes) + cast_bytes, is_load=False) if is_changed else None
                    load = transfer(stay, sum(stay.sizes), is_load=True) if gap.stop < stay.life.stop else None
                    stop = gap.stop - bool(update and not load)  # it must have arrived by its update
                    yield Absence(stay, gap, store, load, gap.start, stop, beside * bool(store))

    def _transfer(self, key: str | int, space: Space, stay: Stay, nbytes: int, is_load: bool) -> Transfer:
        seconds = self._terms.rooms[space].seconds(nbytes, is_load)
        return Transfer(stay.kind, stay.value, key, space, nbytes, lane(space, is_load), seconds)

    def _offloaded(self, eviction: Eviction, absences: Sequence[Absence], ways: Mapping[int, _Way]) -> Offloaded:
        steps = [
            replace(each, reads=(), frees=()) if each.phase is Phase.ON_HOST else each for each in self._schedule.steps
        ]
        at_home = {(each.kind, each.stays[0].value): each for each in eviction.spaces if each.name}
        for index, way in ways.items():
            streams = {at_home[key]: each for key, each in way.streams.items() if key in at_home}
            steps[index] = (
                replace(way.step, traffic=self._streaming(way, streams, eviction.spaces)) if streams else way.step
            )
        casts = {stay.life.start for each in at_home.values() for stay in each.stays if stay.kind == "cast"}
        schedule = replace(self._schedule, steps=tuple(with_transfers(steps, absences, casts)))
        timeline = simulate(schedule, self._costs, self._resident_without(at_home.values()))
        chunks = {way.step.ops[0]: way.step.chunk for way in ways.values() if way.step.body}
        decisions = replace(self._decisions, chunks={**self._decisions.chunks, **chunks})
        return Offloaded(decisions, schedule, timeline, self._footprint(eviction.spaces))

    def _streaming(self, way: _Way, streams: Mapping[Movable, Stream], spaces: Mapping[Movable, Space]) -> Traffic:
        """An update's pieces travel while others are stepped."""
        lanes, moved, updated = defaultdict[str, float](float), Counter[bool](), updated_in_rows(way.step)
        for movable, stream in streams.items():
            space, nbytes = spaces[movable], sum(movable.stays[0].sizes)
            for is_load, passes in ((True, stream.passes), (False, movable.name == updated)):
                lanes[lane(space, is_load)] += passes * self._terms.rooms[space].seconds(nbytes, is_load)
                moved[is_load] += passes * nbytes
        stalls = max(max(lanes.values()) - way.seconds * bool(updated), 0)
        borrows = sum(each.borrows for each in streams.values())
        return Traffic(borrows=borrows, stalls=stalls, reads=moved[True], writes=moved[False])

    def _resident_without(self, at_home: Iterable[Movable]) -> Resident:
        resident, gone, stepping, moving = self._resident, Counter[Kind](), Counter[str](), [0]
        for movable in at_home:
            terms, nbytes = self._terms.weights[movable.name], movable.stays[0].nbytes + movable.stays[0].padding
            gone[movable.kind] += movable.stays[0].nbytes
            stepping[movable.name] += nbytes * terms.is_stepped_afterwards
            if movable.kind == "weight":
                moving += [min(2 * nbytes, _MOVING_COPIES * home.PIECE_BYTES), nbytes * terms.is_built_whole]
        state, temporaries = (
            resident.optimizer.state,
            resident.optimizer.temporaries + max(stepping.values(), default=0),
        )
        optimizer = replace(resident.optimizer, state=state - gone["state"], temporaries=temporaries)
        building = max(resident.building, *moving)
        return replace(resident, weights=resident.weights - gone["weight"], optimizer=optimizer, building=building)

    def _footprint(self, spaces: Mapping[Movable, Space]) -> Footprint:
        at_home, spilled, by_kind, in_checkpoint = Counter[Space](), Counter[Space](), Counter[tuple[Space, Kind]](), 0
        for movable, space in spaces.items():
            by_kind[space, movable.kind] += (nbytes := bytes_in(space, movable, self._terms))
            (at_home if movable.name else spilled)[space] += nbytes
            in_checkpoint += movable.stays[0].sizes[0] * stays_in_checkpoint(space, movable, self._terms)
        if self._costs.device.type == "cuda" and Space.DISK in spaces.values():
            at_home[Space.HOST] += 2 * STAGING_BYTES["cuda"]
        homes = Homes(
            weights={each.name: space for each, space in spaces.items() if each.kind == "weight"},
            state={each.name: space for each, space in spaces.items() if each.kind == "state"},
            casts={each.name: tuple(each.casts) for each in spaces if each.casts},
        )
        return Footprint(homes, dict(at_home), dict(spilled), dict(by_kind), in_checkpoint)


def _in_order(movables: Sequence[Movable], kinds: Sequence[Kind], steps: int) -> list[Movable]:
    """Last come those that gain least for their transfer: small ones, and those that are soon used again.

    Weights and their state are taken from all over the model, so that their transfers are spread over the step.
    """

    def rank(numbered: tuple[int, Movable]) -> tuple[bool, int, float]:
        number, movable = numbered
        longest = max(gap.stop - gap.start for gap in movable.stays[0].gaps)
        is_poor = movable.stays[0].nbytes < _SMALL or longest < _SOON * steps
        return is_poor, kinds.index(movable.kind), number * _GOLDEN_RATIO % 1 if movable.name else -longest

    return [movable for _, movable in sorted(enumerate(movables), key=rank)]
