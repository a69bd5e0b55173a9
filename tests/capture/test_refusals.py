"""What a graph cannot reproduce is refused, at the user's line, and the model is left as it was."""

import pytest
import torch
from torch import nn

import snugfit

OUTSIDE = torch.ones(4, requires_grad=True)


def refusal(forward, model=None):
    model, x = model or nn.Linear(4, 4), torch.randn(3, 4)
    attributes, parameters = dict(vars(model)), list(model.parameters())
    with pytest.raises(snugfit.CaptureError) as error:
        snugfit.compile(model, (x,), forward=forward, backend="eager")
    assert vars(model) == attributes
    assert [id(parameter) for parameter in model.parameters()] == list(map(id, parameters))
    return str(error.value)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda model, x: model(x) if model(x).sum() > 0 else x, "needs the values"),
        (lambda model, x: model(x) * len(model(x).tolist()), "needs the values"),
        (lambda model, x: torch.from_numpy(model(x).detach().numpy()), "needs the values"),
        (lambda model, x: model(x.t()), "without values"),
        (lambda model, x: model(x).sum().backward(), "calls backward"),
        (lambda model, x: setattr(model.weight, "data", x), "assignment to .data"),
        (lambda model, x: model(x).as_strided((2, 2), (9, 2)).sum(), "as_strided view with gaps"),
        (lambda model, x: model(x) * OUTSIDE, "would get no gradient"),
    ],
)
def test_names_the_line_and_the_cause(forward, cause):
    message = refusal(forward)
    assert message.startswith(f"{__file__}:{forward.__code__.co_firstlineno}: ")
    assert cause in message


def test_a_sparse_gradient_is_refused():
    with pytest.raises(snugfit.CaptureError, match="sparse"):
        snugfit.compile(nn.Embedding(5, 2, sparse=True), (torch.arange(3),), backend="eager")


def test_a_kernel_that_takes_pointers_is_refused_by_name():
    class JITFunction:  # as Triton's, which needs a GPU
        __name__ = "fused_swish"

        def run(self, tensor):
            return tensor.data_ptr()

    assert "the Triton kernel fused_swish" in refusal(lambda model, x: JITFunction().run(model(x)))
    assert "torch.library.custom_op" in refusal(lambda model, x: model(x).data_ptr())
