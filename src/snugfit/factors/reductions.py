"""Ops that combine the elements along some dims: sums, softmax, norms and pooling."""

from typing import Any

from snugfit.factors.rule import Op, Rule, factors, leading, named, rule
from snugfit.graph.nodes import aten

SOFTMAXES = (aten._softmax, aten._safe_softmax, aten._log_softmax)
SOFTMAX_BACKWARDS = (aten._softmax_backward_data, aten._log_softmax_backward_data)
LAYER_NORMS = (aten.native_layer_norm, aten._fused_rms_norm)
LAYER_NORM_BACKWARDS = (aten.native_layer_norm_backward, aten._fused_rms_norm_backward)


def _reduced_dims(op: Op) -> set[int]:
    given: Any = getattr(op, "dim", None)
    dims = [given] if isinstance(given, int) else given or range(op.self.ndim)
    return {dim % max(op.self.ndim, 1) for dim in dims}


def _after_reduction(op: Op) -> str:
    dims = named(op.self.ndim, but=_reduced_dims(op))
    return dims if getattr(op, "keepdim", False) else dims.replace("_", "")


@rule(aten.sum)
def sum_(op: Op) -> Rule:
    return factors(_after_reduction(op), self=named(op.self.ndim))


@rule(
    *(aten.amax, aten.amin, aten.argmax, aten.argmin, aten.max.dim, aten.min.dim, aten.any, aten.all, aten.prod),
    *(aten.logsumexp, aten.linalg_vector_norm, aten.var, aten.std, aten.var_mean),
)
def reduction(op: Op) -> Rule:
    """The pieces of any reduction but a sum do not add up, so only the other dims can be split."""
    return factors(*[_after_reduction(op)] * len(op.results), self=named(op.self.ndim, but=_reduced_dims(op)))


@rule(*SOFTMAXES, *SOFTMAX_BACKWARDS, aten.cumsum, aten.cumprod, aten.sort, aten.topk)
def along_one_dim(op: Op) -> Rule:
    dims = named(op.result.ndim, but=[op.dim])
    return factors(*[dims] * len(op.results), **dict.fromkeys(op.tensors_by_name(), dims))


@rule(*LAYER_NORMS)
def layer_norm(op: Op) -> Rule:
    rows = leading(op.input.ndim, op.input.ndim - len(op.normalized_shape))
    return factors(*[rows] * len(op.results), input=rows)


@rule(*LAYER_NORM_BACKWARDS)
def layer_norm_backward(op: Op) -> Rule:
    rows, weight = leading(op.input.ndim, op.input.ndim - len(op.normalized_shape)), "_" * len(op.normalized_shape)
    return factors(rows, weight, weight, grad_out=rows, input=rows, mean=rows, rstd=rows)


@rule(aten.native_group_norm)
def group_norm(op: Op) -> Rule:
    image = leading(op.input.ndim, 1)
    return factors(image, "a_", "a_", input=image, N="a")


@rule(aten.native_group_norm_backward)
def group_norm_backward(op: Op) -> Rule:
    image = leading(op.input.ndim, 1)
    return factors(image, "_", "_", grad_out=image, input=image, mean="a_", rstd="a_", N="a")


@rule(
    *(aten.max_pool2d_with_indices, aten.max_pool2d_with_indices_backward, aten.avg_pool2d, aten.avg_pool2d_backward),
    *(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool2d_backward),
)
def image_by_image(op: Op) -> Rule:
    dims = leading(op.result.ndim, op.result.ndim - 2)
    return factors(*[dims] * len(op.results), **dict.fromkeys(op.tensors_by_name(), dims))
