"""Tensors that record how to build themselves."""

from snugfit.lazy.builder import build, can_build_rows, lazy_tensors, materialize, stored
from snugfit.lazy.context import LazyInitContext
from snugfit.lazy.origin import Origin, random_origin
from snugfit.lazy.tensor import forget_history, is_alone, is_lazy, settle, storage_of

__all__ = [
    "LazyInitContext",
    "Origin",
    "build",
    "can_build_rows",
    "forget_history",
    "is_alone",
    "is_lazy",
    "lazy_tensors",
    "materialize",
    "random_origin",
    "settle",
    "storage_of",
    "stored",
]
