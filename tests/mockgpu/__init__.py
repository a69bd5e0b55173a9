"""A mock GPU, on which torch's CUDA build runs unchanged. `docs/gpu.md` says what it shows and what it cannot.

    __main__.py     `python -m tests.mockgpu ARGUMENTS` is `python ARGUMENTS` on the mock
    build.py        compiles `driver/`, which stands in for the driver, cuBLAS, cuDNN and NCCL
    kernels.py      has the CPU compute each op's values, with `substitutes.py` for those that it lacks
    fills.py        the few values that there are without those
    triton_math.py  completes Triton's interpreter

Device memory is host memory that is mapped only when it is touched, and a launch does nothing. So without values a
model of any size runs, and Triton really compiles for the card. With values, Triton's interpreter runs its kernels.
"""

import ctypes
import os
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".mockgpu"  # for what is built and cached


def is_running():
    return "MOCK_GPU_MAIL" in os.environ


def computes_values():
    return os.environ.get("MOCK_GPU_VALUES") == "1"


def mode(values):
    """The environment of a process with or without values. Nothing that it caches reaches the user's own caches."""
    cache = FOLDER / ("interpreted" if values else "compiled")
    return {
        "MOCK_GPU_VALUES": str(int(values)),
        "TRITON_INTERPRET": str(int(values)),
        "TRITON_HOME": str(cache),
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        "SNUGFIT_CACHE_DIR": str(cache / "snugfit"),
    }


def counter(name):
    """This process's "launches", "syncs", "nccl_calls" or "nccl_bytes" so far."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), f"mock_{name}").value


def autoload():
    """Torch calls this as its import ends, so that ranks and other child processes need no set-up of their own."""
    if computes_values():
        from tests.mockgpu import kernels, triton_math

        kernels.install()
        triton_math.install()
    else:
        from tests.mockgpu import fills

        fills.install()
