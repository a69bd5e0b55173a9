"""Tensors that record how to build themselves."""

from snugfit.lazy.builder import build, lazy_tensors, materialize
from snugfit.lazy.context import LazyInitContext
from snugfit.lazy.origin import Origin, random_origin
from snugfit.lazy.tensor import is_lazy, settle

__all__ = ["LazyInitContext", "Origin", "build", "is_lazy", "lazy_tensors", "materialize", "random_origin", "settle"]
