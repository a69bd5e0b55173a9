"""Tensors that record how to build themselves."""
