"""Float32 matmuls on a CPU, by oneDNN, for the machines on which that is faster.

ATen calls MKL, which on AMD processors runs at under half the speed of oneDNN. Each function has its op's arguments.
"""

import torch
from torch import Tensor

from snugfit._torch import one_dnn_linear
from snugfit.cost.kernels import MATMUL_BLOCK, WIDE_MATMUL
from snugfit.spaces.home import is_offloaded


def mm(left: Tensor, right: Tensor) -> Tensor:
    weight = right.t()
    if not _suits_one_dnn(left, right, weight):
        return torch.mm(left, right)
    if left.is_contiguous() or left.shape[0] <= MATMUL_BLOCK:
        return one_dnn_linear(left, weight, None)
    return addmm_(left.new_zeros(len(left), right.shape[1]), left, right)


def addmm(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    weight = right.t()
    is_one_row = bias.shape == (right.shape[1],) and bias.is_contiguous()
    if is_one_row and left.is_contiguous() and _suits_one_dnn(left, right, weight):
        return one_dnn_linear(left, weight, bias)
    return torch.addmm(bias, left, right)


def addmm_(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    weight = right.t()
    if not _suits_one_dnn(left, right, weight):
        return total.addmm_(left, right)
    for part, rows in zip(total.split(MATMUL_BLOCK), left.split(MATMUL_BLOCK), strict=True):
        part += one_dnn_linear(rows, weight, None)
    return total


def _suits_one_dnn(left: Tensor, right: Tensor, transposed_right: Tensor) -> bool:
    is_dense = right.is_contiguous() or transposed_right.is_contiguous()
    return is_dense and not is_offloaded(right) and (left.is_contiguous() or right.shape[1] >= WIDE_MATMUL)
