"""snugfit: a training compiler for PyTorch that fits a model's step into a memory budget."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snugfit.api import compile, plan, trace
    from snugfit.checkpoint_module import CheckpointModule
    from snugfit.cost.cluster import Cluster
    from snugfit.cost.device import Device
    from snugfit.errors import BudgetError, CaptureError, PlanError, RankLostError, RankMismatchError, SnugfitError
    from snugfit.factors.rule import register_rule
    from snugfit.graph.aliases import recompute_param_aliases
    from snugfit.lazy import LazyInitContext
    from snugfit.report.plan import Plan
    from snugfit.report.strategies import Strategy, strategies
    from snugfit.runtime.padding import pad_to_longest

__all__ = [
    "BudgetError",
    "CaptureError",
    "CheckpointModule",
    "Cluster",
    "Device",
    "LazyInitContext",
    "Plan",
    "PlanError",
    "RankLostError",
    "RankMismatchError",
    "SnugfitError",
    "Strategy",
    "compile",
    "pad_to_longest",
    "plan",
    "recompute_param_aliases",
    "register_rule",
    "strategies",
    "trace",
]

# Imported on first use, so that `snugfit --help` need not wait for torch.
_HOMES = {
    "CheckpointModule": "snugfit.checkpoint_module",
    "compile": "snugfit.api",
    "plan": "snugfit.api",
    "trace": "snugfit.api",
    "LazyInitContext": "snugfit.lazy",
    "pad_to_longest": "snugfit.runtime.padding",
    "Plan": "snugfit.report.plan",
    "Cluster": "snugfit.cost.cluster",
    "Device": "snugfit.cost.device",
    "recompute_param_aliases": "snugfit.graph.aliases",
    "register_rule": "snugfit.factors.rule",
    "Strategy": "snugfit.report.strategies",
    "strategies": "snugfit.report.strategies",
    **{name: "snugfit.errors" for name in __all__ if name.endswith("Error")},
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'snugfit' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
