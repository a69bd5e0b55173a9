"""What the ranks tell each other about a call before its Python runs."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from snugfit.capture.call import BatchDims, Call, Shapes
from snugfit.capture.calling import OneDevice
from snugfit.capture.tape.log import World
from snugfit.distributed.gather_cache import GatherCache
from snugfit.distributed.ranks import Occasion, Ranks
from snugfit.ir.update import ACCUMULATED, UpdateSpec
from snugfit.runtime.batch import LocalBatch
from snugfit.runtime.joining import OnMesh
from snugfit.runtime.waiting import Held

_ONE_DEVICE = OneDevice()


class Situation(NamedTuple):
    """All but the call's own tensors is the same on every rank."""

    call: Call
    shapes: Shapes  # of the global batch
    dims: tuple[int | None, ...] | None  # on a mesh, each input's batch dim
    rows: tuple[int, ...]  # on a mesh, each rank's
    world: World
    has_gradients: bool
    held: Held  # by earlier calls that wait for their backward
    spec: UpdateSpec | None  # of a whole training step

    def without_empty_ranks(self) -> "Situation":
        """For an example, whose plan must serve a row on each rank."""
        if 0 not in self.rows:
            return self
        rows = tuple(max(count, 1) for count in self.rows)
        return self._replace(shapes=LocalBatch(self.shapes, self.dims or ()).with_rows(sum(rows)), rows=rows)


def any_has_gradient(parameters: Mapping[str, Tensor]) -> bool:
    return any([parameter.grad is not None for parameter in parameters.values()])  # noqa: C419


def alone(call: Call, parameters: Mapping[str, Tensor], held: Held, spec: UpdateSpec | None) -> Situation:
    has_gradients = any_has_gradient(parameters)
    spec = spec.holding(ACCUMULATED) if spec and has_gradients else spec
    return Situation(call, call.shapes, None, (), _ONE_DEVICE, has_gradients, held, spec)


def on_mesh(
    call: Call,
    parameters: Mapping[str, Tensor],
    held: Held,
    spec: UpdateSpec | None,
    ranks: Ranks,
    batch_dims: BatchDims,
    kept: GatherCache,
) -> Situation:
    """The ranks also settle whether their kept weights still hold, and whether any are wanted."""
    batch, layout = LocalBatch.of(call, batch_dims), zlib.crc32(repr(_layouts(call)).encode())
    own = [batch.rows, batch.digest, layout, kept.count_current(parameters)]
    own += [int(kept.is_wanted), int(any_has_gradient(parameters)), int(bool(spec and spec.holds_gradients)), *held]
    rows, digests, layouts, counts, *rest = map(list, zip(*ranks.exchange(own, Occasion.FORWARD), strict=True))
    batch.check(ranks, rows, digests)
    wants_kept, has_gradients, holds_gradients, *most_held = map(max, rest)
    if spec and (has_gradients or holds_gradients):
        spec = spec.holding(ACCUMULATED if has_gradients else "another rank needs them")
    kept.is_wanted = bool(wants_kept or has_gradients)
    if len(set(counts)) > 1:
        kept.tensors.clear()
    if len(set(layouts)) > 1:
        call = _laid_out_alike(call, ranks, leader=rows.index(max(rows)))
    shapes, world = batch.with_rows(sum(rows)), OnMesh(ranks, rows)
    return Situation(call, shapes, batch.dims, tuple(rows), world, bool(has_gradients), Held(*most_held), spec)


def _layouts(call: Call) -> list[tuple[tuple[int, ...], bool]]:
    return [(form.order, form.dense) for form in call.form.inputs]


def _laid_out_alike(call: Call, ranks: Ranks, leader: int) -> Call:
    """Where an input's layouts differ, the step takes a copy in the leader's. One row, or none, shows no layout."""
    by_input = zip(*ranks.gather(_layouts(call)), strict=True)
    inputs = [
        form if len(set(by_rank)) == 1 else form._replace(order=by_rank[leader][0], dense=False)
        for form, by_rank in zip(call.form.inputs, by_input, strict=True)
    ]
    return call._replace(form=call.form._replace(inputs=tuple(inputs)))
