import os
from unittest import mock

import pytest
import torch

import snugfit
from snugfit.cost import calibration, meter
from tests.support import models

OPTIONS = {"backend": "eager", "forward": lambda model, x: model(x).sum()}


def plan_with_cache(mesh, folder, width=2100):
    """The plan, and how often this rank timed its kernels."""
    settings = {"SNUGFIT_CALIBRATE": "1", "SNUGFIT_CACHE_DIR": str(folder / str(mesh.get_rank() if mesh else 0))}
    timing = mock.patch.object(calibration, "measure_device", wraps=calibration.measure_device)
    with mock.patch.dict(os.environ, settings), timing as timed:
        model = models.mlp(width, width, width if mesh else 2)
        return snugfit.compile(model, (torch.ones(2, width),), mesh=mesh, **OPTIONS).plan, timed.call_count


def test_compile_times_the_machine_once_and_again_if_the_cache_is_damaged(tmp_path):
    assert plan_with_cache(None, tmp_path, width=64)[1] == 0  # timing would take more memory than the step
    (first, timed), (second, timed_again) = plan_with_cache(None, tmp_path), plan_with_cache(None, tmp_path)
    assert (timed, timed_again, first.step_time) == (1, 0, second.step_time)
    assert first.record.cluster.device.flops != snugfit.Device.named("cpu").flops
    (cached,) = tmp_path.rglob("*.json")
    cached.write_text("{")
    assert plan_with_cache(None, tmp_path)[1] == 1


@pytest.mark.slow
def test_when_only_rank_0_has_a_warm_cache_both_run_one_plan(two_ranks, tmp_path):
    two_ranks(plan_with_cache, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
    (first, timed), (second, also_timed) = two_ranks(plan_with_cache, tmp_path)
    assert (first, first.code, timed, also_timed) == (second, second.code, 0, 0)
    assert first.record.cluster.links[0] != snugfit.Device.named("cpu").inside


def test_timing_keeps_to_its_memory_and_draws_no_random_number():
    state = torch.get_rng_state()
    assert meter.rise(lambda: snugfit.Cluster.measure(device="cpu")) <= calibration.BYTES["cpu"]
    assert torch.equal(state, torch.get_rng_state())


def test_named_devices_own_figures_and_limits():
    assert snugfit.Cluster((2,), "rtx4090") == snugfit.Cluster((2,), "RTX 4090")
    between, inside = snugfit.Cluster((8, 8), "B200").links
    assert between.bandwidth < inside.bandwidth
    own = snugfit.Device.from_datasheet("48GiB", 90e12, 360e12, 864e9, inside=32e9, between=12e9, per_node=4)
    assert snugfit.Cluster((8,), own).links == (own.between,)
    for shape, device, named in (((2,), "V100", "A100, H100"), ((2048, 1024), "H100", "1,048,576 devices")):
        with pytest.raises(ValueError, match=named):
            snugfit.Cluster(shape, device)
    with pytest.raises(ValueError, match="above 0"):
        snugfit.Device.from_datasheet("48GiB", 0, 1, 1, 1, 1)
