"""The main job: a pretrained model is fine-tuned on real text, with the default budget, on a card that it fills."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download

from snugfit.units import parse_bytes
from tests import mockgpu

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

MODEL, TEXT = "distilbert/distilgpt2", Path(__file__).parents[2] / "LICENSE"
CARD_MIB = 6000  # the logits alone, and their gradient, would take more


def launcher(processes):
    if processes == 1:
        return [sys.executable]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--nproc-per-node {processes} --master-addr 127.0.0.1 --master-port {port}"
    return [sys.executable, "-m", "torch.distributed.run", *options.split()]


def small_card():
    if mockgpu.is_running():
        return mockgpu.mode(values=False) | {"MOCK_GPU_MIB": str(CARD_MIB)}
    share = (CARD_MIB << 20) / torch.cuda.mem_get_info()[1]
    return {"PYTORCH_CUDA_ALLOC_CONF": f"per_process_memory_fraction:{share}"}


@pytest.mark.parametrize("processes", [1, 2])
def test_distilgpt2_trains_on_a_full_card(processes):
    if torch.cuda.device_count() < processes:
        pytest.skip(f"needs {processes} GPUs")
    try:
        snapshot_download(MODEL, allow_patterns="config.json")
    except OSError:
        pytest.skip(f"cannot download {MODEL}")
    job = f"-m snugfit run {MODEL} --batch 32 --seq 512 --steps 20 --text".split()
    env = {name: value for name, value in os.environ.items() if name != "USE_HUB_KERNELS"} | small_card()

    result = subprocess.run([*launcher(processes), *job, TEXT], env=env, capture_output=True, text=True, timeout=900)

    assert result.returncode == 0, result.stderr
    assert "step 20/20" in result.stdout
    assert re.search(r"^backend +inductor", result.stdout, re.M)
    promised, measured = map(parse_bytes, re.search(r"promised (.+), measured (.+)", result.stdout).groups())
    assert (CARD_MIB << 20) / 2 < measured <= promised
