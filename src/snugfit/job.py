"""All that the compiler is given."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from snugfit import _torch
from snugfit.capture.decompositions import Table, decompositions
from snugfit.capture.step_graph import Request, source_specs
from snugfit.cost.optimizer import OptimizerProfile
from snugfit.ir.offload import Homes
from snugfit.ir.placements import WeightDims
from snugfit.ir.update import UpdateSpec
from snugfit.options import Options, device_of
from snugfit.report.record import Record
from snugfit.spaces.facts import WeightFacts, weight_facts


class WeightLayout(NamedTuple):
    mesh_shape: tuple[int, ...]
    dims: Mapping[str, WeightDims]


@dataclass(frozen=True)
class Job:
    request: Request
    options: Options
    rows: int  # on a mesh, the most that any rank has
    trained: frozenset[str]  # the weights that have optimizer state, even if they have been frozen since
    held: WeightLayout | None = None  # of weights that are sharded already
    homes: Homes = field(default_factory=Homes)  # of what is offloaded already
    is_first: bool = True  # for its compiled module
    is_world: bool = True  # whether the mesh has all processes, without which it cannot be arranged otherwise

    @property
    def device(self) -> torch.device:
        return device_of(self.request.state.parameters.values(), self.request.form)

    @property
    def saved(self) -> Record | None:
        """A saved plan stands for the example's call only."""
        return self.options.record if self.is_first else None

    @property
    def update(self) -> UpdateSpec | None:
        """If the update is a part of the graph."""
        update = self.request.update
        return update if update and not update.holds_gradients else None

    @property
    def piecewise(self) -> frozenset[str]:
        """The weights whose gradients need never exist whole. A hook must be shown all of one."""
        if self.update:
            return self.update.elementwise
        parameters = self.request.state.parameters.items()
        return frozenset(name for name, each in parameters if not _torch.hooks_see_gradient(each))

    @functools.cached_property
    def weight_facts(self) -> dict[str, WeightFacts]:
        """What offloading must know of each weight."""
        state, is_on_mesh = self.request.state, self.request.batch_dims is not None
        return weight_facts(state.parameters, state.buffers.values(), self.device, is_on_mesh)

    @functools.cached_property
    def decompositions(self) -> Table:
        return decompositions(on_mesh=self.request.batch_dims is not None, eager_draws=not self.options.fusing)

    @functools.cached_property
    def optimizer(self) -> OptimizerProfile:
        model, parameters = self.request.model, self.request.state.parameters
        wholes = {slot.name: spec for slot, spec in source_specs(self.request).items() if slot.kind == "parameter"}
        on_gpu = self.options.cluster.device.type == "cuda"
        trained, is_in_graph = parameters.keys() & self.trained, self.update is not None
        return OptimizerProfile(self.options.optimizer, model, parameters, wholes, trained, on_gpu, is_in_graph)
