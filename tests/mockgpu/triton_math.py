"""Triton's interpreter has no libdevice, which Inductor's kernels call. NumPy stands in for it."""

import numpy as np
import scipy.special
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.interpreter import TensorHandle

SAME_NAMES = ("exp", "exp2", "expm1", "log", "log1p", "sqrt", "tanh", "sin", "cos", "isnan", "isinf", "floor")
FUNCTIONS = {name: getattr(np, name) for name in SAME_NAMES}
FUNCTIONS |= {"rsqrt": lambda x: x**-0.5, "erf": scipy.special.erf, "pow": np.power}


def install():
    for name, function in FUNCTIONS.items():
        setattr(libdevice, name, _interpreted(function))


def _interpreted(function):
    def call(x, *others):
        result = function(*(each.handle.data if isinstance(each, tl.tensor) else each for each in (x, *others)))
        if result.dtype != bool:
            return tl.tensor(TensorHandle(result.astype(x.handle.data.dtype), x.dtype), x.type)
        return tl.tensor(
            TensorHandle(result, tl.int1), tl.block_type(tl.int1, x.shape) if x.type.is_block() else tl.int1
        )

    return call
