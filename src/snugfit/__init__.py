"""snugfit: a training compiler for PyTorch that fits a model's step into a memory budget."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snugfit.api import compile, plan, trace, train_step
    from snugfit.checkpoint_module import CheckpointModule
    from snugfit.cost.cluster import Cluster
    from snugfit.cost.device import Device
    from snugfit.distributed.padding import pad_to_longest
    from snugfit.errors import (
        BudgetError,
        CaptureError,
        OffloadError,
        PartialUpdateError,
        PlanError,
        RankLostError,
        RankMismatchError,
        SnugfitError,
    )
    from snugfit.ir.aliases import recompute_param_aliases
    from snugfit.lazy import LazyInitContext
    from snugfit.ops.rule import register_rule
    from snugfit.report.plan import Plan
    from snugfit.runtime.train_step import TrainStep
    from snugfit.sharding.inspection import Strategy, strategies

__all__ = [
    "BudgetError",
    "CaptureError",
    "CheckpointModule",
    "Cluster",
    "Device",
    "LazyInitContext",
    "OffloadError",
    "PartialUpdateError",
    "Plan",
    "PlanError",
    "RankLostError",
    "RankMismatchError",
    "SnugfitError",
    "Strategy",
    "TrainStep",
    "compile",
    "pad_to_longest",
    "plan",
    "recompute_param_aliases",
    "register_rule",
    "strategies",
    "trace",
    "train_step",
]

# Imported on first use, so that `snugfit --help` need not wait for torch.
_HOMES = {
    "CheckpointModule": "snugfit.checkpoint_module",
    "compile": "snugfit.api",
    "plan": "snugfit.api",
    "trace": "snugfit.api",
    "train_step": "snugfit.api",
    "TrainStep": "snugfit.runtime.train_step",
    "LazyInitContext": "snugfit.lazy",
    "pad_to_longest": "snugfit.distributed.padding",
    "Plan": "snugfit.report.plan",
    "Cluster": "snugfit.cost.cluster",
    "Device": "snugfit.cost.device",
    "recompute_param_aliases": "snugfit.ir.aliases",
    "register_rule": "snugfit.ops.rule",
    "Strategy": "snugfit.sharding.inspection",
    "strategies": "snugfit.sharding.inspection",
    **{name: "snugfit.errors" for name in __all__ if name.endswith("Error")},
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'snugfit' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
