"""The values of the ops that only CUDA has."""

import torch
from torch._decomp import decomposition_table

from tests.mockgpu import attention

aten = torch.ops.aten


def _batch_norm(given):
    return aten.native_batch_norm(*given.values())


def _batch_norm_backward(given):
    names = ("grad_output", "input", "weight", "running_mean", "running_var", "save_mean", "save_var")
    return aten.native_batch_norm_backward(*map(given.get, names), True, given["epsilon"], [True] * 3)


def _lstm_cell(given):
    terms = (given[name] for name in ("input_gates", "hidden_gates", "input_bias", "hidden_bias"))
    admit, forget, new, show = sum(term for term in terms if term is not None).chunk(4, 1)
    admit, forget, new, show = admit.sigmoid(), forget.sigmoid(), new.tanh(), show.sigmoid()
    cell = forget * given["cx"] + admit * new
    return show * cell.tanh(), cell, torch.cat([admit, forget, new, show], 1)


def _lstm_cell_backward(given):
    (admit, forget, new, show), squashed = given["workspace"].chunk(4, 1), given["cy"].tanh()
    of_hidden, of_cell = (0 if given[name] is None else given[name] for name in ("grad_hy", "grad_cy"))
    of_cell = of_cell + of_hidden * show * (1 - squashed**2)
    of_gates = [
        aten.sigmoid_backward(of_cell * new, admit),
        aten.sigmoid_backward(of_cell * given["cx"], forget),
        aten.tanh_backward(of_cell * admit, new),
        aten.sigmoid_backward(of_hidden * squashed, show),
    ]
    return torch.cat(of_gates, 1), of_cell * forget, torch.cat(of_gates, 1).sum(0)


def _decomposed(op):
    return lambda given: decomposition_table[op](*given.values())


# Each takes the arguments by name, and gives the results or a function that writes them.
SUBSTITUTES = {
    **{f"_scaled_dot_product_{kind}_attention": attention.forward for kind in ("flash", "efficient", "cudnn")},
    **{
        f"_scaled_dot_product_{kind}_attention_backward": attention.backward for kind in ("flash", "efficient", "cudnn")
    },
    "_fused_rms_norm": _decomposed(aten._fused_rms_norm.default),
    "_fused_rms_norm_backward": _decomposed(aten._fused_rms_norm_backward.default),
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "cudnn_batch_norm": _batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "histc": lambda given: torch.histc(given["self"].float(), given["bins"], given["min"], given["max"]),
}
