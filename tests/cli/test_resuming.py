import json
import os
import re
import shutil
import socket
import subprocess
import sys

import pytest
from transformers import AutoModelForCausalLM

from snugfit.cli import folders
from snugfit.distributed import checkpoints

# Rank 1 is killed in the middle of the second checkpoint, once. Saving the model outlasts torch's default timeout.
KILLED_ONCE = """
import datetime, os, signal, time
from torch.distributed import constants, distributed_c10d

constants.default_pg_timeout = distributed_c10d.default_pg_timeout = datetime.timedelta(seconds=2)
from snugfit.cli import folders
from snugfit.cli.main import app
from snugfit.distributed import checkpoints

def save_or_die(folder, *args, save=checkpoints.save_optimizer):
    is_second = (folder.parents[1] / "step-1").exists()
    if is_second and (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
        os.kill(os.getpid(), signal.SIGKILL)
    save(folder, *args)

checkpoints.save_optimizer = save_or_die
folders.switch_to = lambda *args, switch=folders.switch_to: (time.sleep(3), switch(*args))
app()
"""


def losses(output):
    return {int(number): float(loss) for number, loss in re.findall(r"step +(\d+)/\d+  loss (\S+)", output)}


@pytest.mark.slow
def test_torchrun_resumes_after_a_kill_in_mid_save_and_one_process_goes_on(run, job, eager, tmp_path):
    (tmp_path / "killed_once.py").write_text(KILLED_ONCE)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1 --master-port {port}"
    )
    options = ["--checkpoints", str(tmp_path / "run"), "--every", "1", "--save", str(tmp_path / "tuned")]
    result = subprocess.run(
        [sys.executable, *torchrun.split(), tmp_path / "killed_once.py", "run", *job, "--batch", "2", *options],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert "resumed      after step 1" in result.stdout
    assert f"saved        {tmp_path / 'tuned'}" in result.stdout
    last = run(*job, "--steps", 4, *options).stdout
    assert list(losses(last)) == [4]
    assert losses(result.stdout + last) == pytest.approx(dict(enumerate(eager, 1)), abs=3e-4)
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["step-4"]


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_checkpoint_and_another_run_is_refused(
    run, refusal, job, eager, tmp_path, monkeypatch
):
    def full_disk(*_):
        raise OSError("No space left on device")

    run(*job, "--steps", 1, "--checkpoints", tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_optimizer", full_disk)
        assert "No space left" in run(*job, "--checkpoints", tmp_path).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["step-1"]
    assert "its --seq is 16, and this one's is 8" in refusal(*job, "--seq", 8, "--checkpoints", tmp_path)
    assert losses(run(*job, "--checkpoints", tmp_path).stdout) == pytest.approx({2: eager[1], 3: eager[2]}, abs=3e-4)

    for path in (tmp_path / "step-3" / "model").glob("*.distcp"):
        path.write_bytes(b"damaged")
    assert "cannot resume from" in refusal(*job, "--steps", 4, "--checkpoints", tmp_path)


def tree(folder):
    return {str(name): (folder / name).read_bytes() for name in folders.files_in(folder)}


def test_only_the_runs_own_files_are_deleted_and_the_first_releases_checkpoint_resumes(
    run, refusal, job, eager, tmp_path
):
    def add(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text("the user's own")

    own = ["unfinished/notes", "step-0/notes", "step-02/notes", "step-1/run.json", "step-4/notes", "step-9"]
    add(*own)
    assert "step-1 is not a checkpoint" in refusal(*job, "--checkpoints", tmp_path, "--every", 1)
    with folders.locked(tmp_path):
        assert "another run is using" in refusal(*job, "--checkpoints", tmp_path)
    run(*job, "--steps", 2, "--checkpoints", tmp_path)

    record = json.loads((tmp_path / "step-2/run.json").read_text())
    first_keys = ("version", "size", "--seq", "--seed", "global batch", "text's checksum")
    (tmp_path / "step-2/run.json").write_text(json.dumps({key: record[key] for key in first_keys}))
    for part in ("model", "optimizer"):
        (tmp_path / "step-2" / part / "checksums.json").unlink()
    add(*(added := ["step-2/scores", "step-2/model/exported"]))
    assert losses(run(*job, "--checkpoints", tmp_path).stdout) == pytest.approx({3: eager[2]}, abs=3e-4)
    left = {name: content for name, content in tree(tmp_path).items() if not name.startswith("step-3/")}
    assert left == dict.fromkeys(own + added, b"the user's own")

    for damage in (lambda path: path.write_bytes(bytes(100)), os.remove):
        damage(tmp_path / "step-3/run.json")
        assert "step-3/run.json is missing or damaged" in refusal(*job, "--checkpoints", tmp_path)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_run_goes_on_from_its_own_model_and_from_no_other(device, run, refusal, job, tiny, eager, tmp_path):
    ours, other = (shutil.copytree(tiny, tmp_path / name) for name in ("ours", "other"))
    model = AutoModelForCausalLM.from_pretrained(tiny)
    model.lm_head.weight.data[-1, -1] += 1
    model.save_pretrained(other)
    options = [*job[1:], "--checkpoints", tmp_path / "run"]
    assert f"tokens on {device}" in run(ours, *options, "--steps", 1, "--save", ours).stdout

    before = tree(tmp_path)
    assert "it began with another model's weights" in refusal(other, *options, "--save", other)
    assert tree(tmp_path) == before
    output = run(ours, *options, "--steps", 2).stdout + run(tiny, *options).stdout
    assert losses(output) == pytest.approx({2: eager[1], 3: eager[2]}, abs=3e-4)
