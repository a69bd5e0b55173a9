"""Compiles the mock into one library, which is preloaded in front of CUDA's own. It needs gcc and nm."""

import hashlib
import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from tests.mockgpu import FOLDER

SOURCES = Path(__file__).parent / "driver"
PACKAGES = Path(sysconfig.get_path("purelib"))
NVIDIA = PACKAGES / "nvidia"
HEADERS = [
    *(NVIDIA / name / "include" for name in ("cu13", "cudnn", "nccl")),
    PACKAGES / "triton/backends/nvidia/include",
]
LIBRARIES = [
    NVIDIA / "cu13/lib/libcudart.so.13",
    NVIDIA / "cu13/lib/libcublas.so.13",
    NVIDIA / "cu13/lib/libcublasLt.so.13",
    NVIDIA / "cudnn/lib/libcudnn.so.9",
    NVIDIA / "nccl/lib/libnccl.so.2",
]

# These need no device, so the real libraries answer them.
LEFT_REAL = re.compile(r".*Get(Error|Status)(String|Name)|ncclGet(Version|LastError)|cublas(Lt)?Get(Version|Property)")
# An entry that `driver/` does not define becomes the first of these functions whose pattern it matches.
DEFAULTS = {
    "make_handle": re.compile(
        r"cuda(Stream|Event)Create(With\w+)?|cuDevicePrimaryCtxRetain|cuModule(Load(Data(Ex)?)?|GetFunction)"
        r"|cublasCreate_v2|cublasLt(MatmulDesc|MatrixLayout|MatmulPreference)?Create|cudnnCreate(\w+Descriptor)?"
    ),
    "count_launch": re.compile(
        r"(__cuda|cuda|cu)Launch(Cooperative)?Kernel(ExC?)?|cublas(\wgemm|Gemm)\w*|cublasLtMatmul|cudnnBackendExecute"
    ),
    "count_sync": re.compile(r"cuda(Stream|Device|Event)Synchronize"),
    "succeed": re.compile(".*"),
}


def build():
    """The library's path. It is compiled again when its sources or the environment change."""
    if not all(map(Path.exists, LIBRARIES)):
        raise SystemExit(f"the mock GPU needs torch's CUDA 13 build, and {PACKAGES} does not have it")
    sources = [Path(__file__), *sorted(SOURCES.iterdir())]
    digest = hashlib.sha256(b"".join([bytes(PACKAGES), *map(Path.read_bytes, sources)])).hexdigest()
    built = FOLDER / f"driver-{digest[:12]}"
    if not built.exists():
        FOLDER.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            _compile(Path(scratch, "driver")).rename(built)
    return built / "libcuda.so.1"


def _compile(folder):
    (folder / "nv").mkdir(parents=True)
    (folder / "nv/target").touch()  # CUDA's headers include it, though only device code needs it and no package has it
    defaults = folder / "defaults.c"
    defaults.write_text("\n".join(['#include "defaults.h"', *map(_default, _entries())]))
    options = ["-O1", "-Wall", "-Wno-attribute-alias", "-Wno-deprecated-declarations", "-shared", "-fPIC"]
    options += ["-Wl,-soname,libcuda.so.1", f"-I{SOURCES}", f"-I{folder}", *(f"-isystem{each}" for each in HEADERS)]
    subprocess.run(["gcc", *options, *SOURCES.glob("*.c"), defaults, "-o", folder / "libcuda.so.1", "-ldl"], check=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")  # Triton links its launchers against this name
    _announce_to_torch(folder)
    return folder


def _entries():
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", *LIBRARIES], text=True)
    names = set(re.findall(r" [TW] ((?:__cuda|cuda|cublas|cudnn|nccl)[A-Z]\w*)", symbols))
    # The driver is no package, so its entries are read from its header.
    for name in re.findall(r"\bcu[A-Z]\w+", (NVIDIA / "cu13/include/cuda.h").read_text()):
        names |= {name, f"{name}_v2"}
    return sorted(name for name in names if not LEFT_REAL.fullmatch(name))


def _default(entry):
    function = next(function for function, pattern in DEFAULTS.items() if pattern.fullmatch(entry))
    return f'int {entry}() __attribute__((weak, alias("{function}")));'


def _announce_to_torch(folder):
    """With `folder` on its path, torch finds the mock as it would any device that is not built in."""
    metadata = folder / "mockgpu-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: mockgpu\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\nmockgpu = tests.mockgpu:autoload\n")
