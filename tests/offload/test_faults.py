"""A disk that is too small, fills up or fails never changes what is trained."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import snugfit
from snugfit.cost import spaces
from tests.support import oracle
from tests.support.models import TinyWords, mlp
from tests.support.offloading import SGD, Pair, scratch_files


def failing(name, number=errno.EIO):
    return mock.patch.object(os, name, side_effect=OSError(number, os.strerror(number)))


def squares(model, x):
    return model(x).square().mean()


def in_too_little_memory(model, folder):
    options = {"forward": squares, "backend": "eager", "offload": folder}
    return snugfit.train_step(model, SGD(model.parameters()), (torch.ones(2, 256),), memory="1400KiB", **options)


def test_too_small_a_disk_is_refused_before_anything_changes(folder):
    model, usage = mlp(*[256] * 9), mock.Mock(free=200_000)
    with mock.patch.object(spaces.shutil, "disk_usage", lambda _: usage), pytest.raises(snugfit.BudgetError) as raised:
        in_too_little_memory(model, folder)
    assert "Offloading has only 185.6 KiB on the disk" in str(raised.value)
    with failing("posix_fallocate", errno.ENOSPC), pytest.raises(snugfit.OffloadError, match=f"{folder}: No space"):
        in_too_little_memory(model, folder)
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
    assert in_too_little_memory(model, folder).plan.disk_bytes > usage.free


@pytest.mark.skipif(not spaces.why_no_disk(Path("/dev/shm")), reason="needs a tmpfs")
def test_a_tmpfs_is_not_a_disk():
    with pytest.raises(snugfit.BudgetError, match="/dev/shm is on a tmpfs, which is memory"):
        in_too_little_memory(mlp(*[256] * 9), "/dev/shm")


def test_a_file_is_not_a_folder(folder):
    Path(folder, "notes").write_text("mine")
    with pytest.raises(snugfit.OffloadError, match=r"cannot offload to .*notes: File exists"):
        in_too_little_memory(mlp(256, 256), Path(folder, "notes"))


def test_a_failed_read_names_the_file_and_the_next_step_is_right(folder):
    with Pair(folder) as pair:
        with failing("preadv"), pytest.raises(snugfit.OffloadError, match=f"cannot read the scratch file in {folder}"):
            pair.train(**pair.batches[0])
        with mock.patch.object(os, "preadv", return_value=0), pytest.raises(snugfit.OffloadError, match="it ends at"):
            pair.train(**pair.batches[0])
        pair.assert_same_steps()


def test_weights_whose_write_failed_cannot_be_read_until_they_are_loaded_again(folder):
    with Pair(folder, kinds=["weight"]) as pair:
        with failing("pwritev", errno.ENOSPC), pytest.raises(snugfit.OffloadError, match="cannot write the scratch"):
            pair.train(**pair.batches[0])
        with pytest.raises(snugfit.PartialUpdateError):
            pair.train(**pair.batches[0])
        with pytest.raises(snugfit.OffloadError, match="values were lost"):
            [each.sum() for each in pair.model.parameters()]
        pair.model.load_state_dict(pair.reference.state_dict())
        pair.ours.state.clear()
        pair.assert_same_steps()


def test_two_jobs_share_a_folder_and_leave_nothing_in_it(folder):
    Path(folder, "notes").write_text("mine")
    with Pair(folder) as first, Pair(folder, TinyWords(layers=2)) as second:
        first.assert_same_steps(), second.assert_same_steps(), first.assert_same_steps()
        assert {each.stat().st_mode & 0o777 for each in scratch_files(folder)} == {0o600}
        assert os.listdir(folder) == ["notes"]
        oracle.assert_same_state(second.model, second.reference)


KILLED = """
import os, pathlib, signal, sys, torch
from snugfit.spaces.disk import Scratch
extent = Scratch(pathlib.Path(sys.argv[1]), torch.device("cpu")).allocate(1 << 20)
extent.store(0, torch.ones(1 << 20, dtype=torch.uint8)).wait()
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_a_kill_leaves_nothing_behind(folder):
    assert subprocess.run([sys.executable, "-c", KILLED, folder], check=False).returncode == -signal.SIGKILL
    assert os.listdir(folder) == []
