"""Runs Python, with these arguments, on the mock GPU.

MOCK_GPU_VALUES=0   compute no values, so that a model of any size runs
MOCK_GPU_MIB        the card's memory, by default an H100's
MOCK_GPU_ARCH       its compute capability, by default 90
MOCK_GPU_COUNT      how many cards there are, by default 2
"""

import os
import subprocess
import sys
import tempfile

from tests import mockgpu
from tests.mockgpu.build import build


def prepended(variable, *paths):
    return {variable: os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))}


def main():
    library = build()
    with tempfile.TemporaryDirectory(prefix="mockgpu-") as mail:
        environment = {
            **os.environ,
            **mockgpu.mode(values=os.environ.get("MOCK_GPU_VALUES") != "0"),
            **prepended("LD_PRELOAD", library),
            **prepended("LD_LIBRARY_PATH", library.parent),
            **prepended("PYTHONPATH", library.parent, mockgpu.FOLDER.parent),
            "MOCK_GPU_MAIL": mail,
            "TRITON_LIBCUDA_PATH": str(library.parent),
            "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",  # the mock's memory has no file descriptor to share
            "NCCL_SOCKET_IFNAME": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
            "SNUGFIT_CALIBRATE": "0",  # its timings mean nothing
        }
        return subprocess.call([sys.executable, *sys.argv[1:]], env=environment)


sys.exit(main())
