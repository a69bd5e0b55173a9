"""Published models whose Python reads values, draws numbers or makes assertions train like eager, as they come."""

import pytest
import torch

from benchmarks.architectures import train_against_eager
from tests.support.matrix import cases

QUICK = ["llava", "whisper", "monai-unet"]


@pytest.mark.parametrize(
    "architecture",
    cases([*QUICK, "paligemma", "sentence-transformers", "qwen2_5_vl", "gemma3", "m2m_100", "longformer"], QUICK),
)
def test_trains_like_eager_at_the_smallest_budget(architecture):
    train_against_eager(architecture, "eager", None, torch.float32)
