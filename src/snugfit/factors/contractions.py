"""Matrix products, convolutions and attention."""

from snugfit.factors.rule import Op, Rule, broadcast, factors, rule
from snugfit.graph.nodes import aten

PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
ATTENTION = (
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
)
ATTENTION_BACKWARD = tuple(getattr(aten, f"{op.__name__}_backward") for op in ATTENTION)


@rule(aten.mm.default)
def mm(_: Op) -> Rule:
    return factors("mn", self="mk", mat2="kn")


@rule(aten.bmm.default)
def bmm(_: Op) -> Rule:
    return factors("bmn", self="bmk", mat2="bkn")


@rule(aten.addmm.default)
def addmm(op: Op) -> Rule:
    """The summed factor is left whole here and below, since every piece would add the bias again."""
    return factors("mn", self=broadcast(op.self, op.result.shape, "mn"), mat1="m_", mat2="_n")


@rule(aten.baddbmm.default)
def baddbmm(op: Op) -> Rule:
    return factors("bmn", self=broadcast(op.self, op.result.shape, "bmn"), batch1="bm_", batch2="b_n")


@rule(aten.convolution)
def convolution(op: Op) -> Rule:
    image = "n" + "_" * (op.input.ndim - 1)
    return factors(image, input=image)


@rule(aten.convolution_backward)
def convolution_backward(op: Op) -> Rule:
    image = "n" + "_" * (op.input.ndim - 1)
    return factors(image, "_" * op.weight.ndim, "_", grad_output=image, input=image)


def _batched_attention_arguments(op: Op) -> dict[str, str]:
    """All lead with the batch, apart from seeds and from masks that broadcast over it."""
    batched = {name: value for name, value in op.tensors_by_name().items() if value.ndim == 4 or name == "logsumexp"}
    return {
        name: "b" + "_" * (value.ndim - 1) for name, value in batched.items() if value.shape[0] == op.query.shape[0]
    }


@rule(*ATTENTION)
def attention(op: Op) -> Rule:
    return factors("b___", "b__", **_batched_attention_arguments(op))


@rule(*ATTENTION_BACKWARD)
def attention_backward(op: Op) -> Rule:
    arguments = _batched_attention_arguments(op)
    return factors("b___", "b___", "b___", arguments.get("attn_bias", "____"), **arguments)
