"""What a job may offload, and for which of its shardings that is sought."""

from collections.abc import Mapping, Sequence

from snugfit.cost.resident import parameter_specs
from snugfit.cost.spaces import UNLIMITED, USUAL_DISK, Room
from snugfit.ir.offload import Homes, Space
from snugfit.job import Job
from snugfit.offload.terms import Terms, WeightTerms
from snugfit.search import offloading
from snugfit.search.selection import Selection, ShardingCandidate
from snugfit.sharding.partition import Sharded


def whether_weights_move(job: Job) -> list[bool]:
    """In each round of the search. Unless the user has asked for offloading, they do only if no other plan fits."""
    spaces = job.options.spaces
    has_choice = spaces.rooms and not spaces.is_asked_for and any(_may_leave(job, has_backward=True).values())
    return [False, True] if has_choice else [True]


def with_offloading(job: Job, candidates: Sequence[ShardingCandidate], moves_weights: bool) -> list[ShardingCandidate]:
    """For the fastest sharding and for that with the smallest weights, or for all if some are offloaded already."""
    if not job.options.spaces.rooms:
        return list(candidates)
    chosen = candidates if job.homes else [candidates[0], min(candidates, key=lambda each: each.weight_bytes)]
    may_leave = job.homes.weights or (moves_weights and any(_may_leave(job, has_backward=True).values()))
    return [
        each._replace(offloads=True, weight_bytes=0 if may_leave else each.weight_bytes) if each in chosen else each
        for each in candidates
    ]


def terms(job: Job, sharded: Sharded, moves_weights: bool, rooms: Mapping[Space, Room] | None = None) -> Terms | None:
    """None if there is nowhere to go."""
    if not (rooms := rooms or job.options.spaces.rooms):
        return None
    update, has_backward = job.request.update, sharded.step.has_backward
    may_leave = _may_leave(job, has_backward)
    state = job.optimizer.own_state(parameter_specs(sharded.step)) if update and update.by_weight else {}
    # As with sharding, other plans rely on where things are. Only compiling anew, to train, may move them back.
    held = Homes() if job.is_first and has_backward else job.homes
    fixed = Homes(
        {name: space for name, space in held.weights.items() if may_leave[name] and space in rooms},
        {name: space for name, space in held.state.items() if state.get(name) and space in rooms},
    )
    is_stepped_afterwards = bool(update and update.holds_gradients and has_backward)
    portable = job.update.elementwise if job.update and job.optimizer.whole.runs_on_any_device else ()
    weights = {
        name: WeightTerms(
            may_leave[name] and (moves_weights or name in fixed.weights),
            state.get(name, ()),
            facts.is_in_checkpoint,
            facts.is_built_whole,
            is_stepped_afterwards and name in job.trained,
            may_leave[name] and moves_weights and name in portable and job.optimizer.wholes[name].is_contiguous,
        )
        for name, facts in job.weight_facts.items()
    }
    return Terms(job.device, rooms, weights, fixed)


def floor_with_a_disk(job: Job, selected: Selection) -> int | None:
    """For a refusal: about what its smallest plan would come down to, if a disk could take all that may leave."""
    smallest, spaces = selected.choices.accumulating, job.options.spaces
    unlimited = terms(job, selected.sharded, True, {Space.DISK: Room(UNLIMITED, *USUAL_DISK)})
    assert unlimited
    could_be_full = any(
        2 * selected.resident.always + selected.no_remat_bytes > each.capacity for each in spaces.rooms.values()
    )
    if spaces.rooms and not could_be_full:
        return None
    scheduler, decisions = smallest.candidate.scheduler, smallest.candidate.decide()
    return offloading.planner(scheduler, decisions, selected.resident, unlimited).floor


def _may_leave(job: Job, has_backward: bool) -> dict[str, bool]:
    """A trained weight must be on the device for the optimizer, unless snugfit steps that one weight at a time."""
    update = job.request.update

    def is_stepped_elsewhere(name: str) -> bool:
        is_trained = job.request.state.parameters[name].requires_grad and (
            has_backward or name not in job.homes.weights
        )
        return is_trained and not (update and update.by_weight)

    return {name: facts.can_move and not is_stepped_elsewhere(name) for name, facts in job.weight_facts.items()}
