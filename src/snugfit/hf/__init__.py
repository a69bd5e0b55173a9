"""A transformers `Trainer` whose steps snugfit plans. Nothing else in the core imports this package."""

from snugfit.hf.trainer import Trainer

__all__ = ["Trainer"]
