import os
import re
import runpy
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from snugfit.cli import display
from snugfit.units import parse_bytes
from tests.support.offloading import DISK, all_offloaded

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"


def peaks(output):
    """The promised and the measured bytes."""
    return tuple(map(parse_bytes, re.search(r"peak memory  promised (.+), measured (.+)", output).groups()))


def test_a_run_trains_as_eager_does_and_saves_a_model_that_opens(run, job, tiny, tmp_path, assert_trained_like_eager):
    folder = tmp_path / "new" / "[red]out"
    result = run(*job, "--save", folder)

    assert result.exit_code == 0
    assert_trained_like_eager(result.stdout, folder)
    assert f"model        {tiny}, 7,920 parameters" in result.stdout
    assert f"saved        {folder}\n" in result.stdout
    assert re.search(r"step time    predicted [\d.]+ m?s, measured [\d.]+ m?s", result.stdout)
    promised, measured = peaks(result.stdout)
    assert 4 * 4 * 7920 < measured <= promised  # weights, gradients and two moments, in float32
    assert AutoModelForCausalLM.from_pretrained(folder).config.use_cache


def test_the_built_in_model_learns_and_can_be_trained_further(run, tmp_path):
    options = ["--batch", 2, "--seq", 16, "--backend", "eager", "--save", tmp_path]
    first = run(*options, "--steps", 8).stdout
    second = run(tmp_path, *options, "--steps", 1).stdout

    (start, end), (resumed, _) = (
        map(float, re.search(r"([\d.]+) at first, ([\d.]+) at last", output).groups()) for output in (first, second)
    )
    assert start == pytest.approx(5.545, abs=0.15)  # an even guess among 256 bytes
    assert max(end, resumed) < start - 0.5
    assert "measured only from 3 steps up" in second
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    tokens = tokenizer.encode("a café\n")
    assert (len(tokens), tokenizer.decode(tokens)) == (8, "a café\n")


@pytest.mark.slow
def test_a_run_that_offloads_trains_as_eager_does(run, job, tmp_path, assert_trained_like_eager):
    with tempfile.TemporaryDirectory(dir=DISK) as folder, all_offloaded():
        output = run(*job, "--offload", folder, "--save", tmp_path).stdout
    assert "on the disk: weights" in output
    assert_trained_like_eager(output, tmp_path)
    promised, measured = peaks(output)
    assert measured <= promised


def test_the_budget_that_a_refusal_suggests_is_enough(run, refusal, job):
    message = refusal(*job, "--memory", "10KiB")
    assert "more than the 10.0 KiB" in message
    least = re.search(r"Give --memory (\S+) or more", message)[1]

    promised, measured = peaks(run(*job, "--memory", least).stdout)
    assert measured <= promised <= parse_bytes(least)


def test_a_run_that_diverges_stops_and_saves_nothing(run, job, tmp_path):
    result = run(*job, "--lr", "1e30", "--save", tmp_path / "out")

    assert result.exit_code == 1
    assert "the loss is nan at step 2" in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_two_ranks_train_as_one_does_on_the_whole_batch(job, tmp_path, assert_trained_like_eager):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    result = subprocess.run(
        [sys.executable, *torchrun, "-m", "snugfit", "run", *job, "--batch", "2", "--save", tmp_path],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )

    assert result.returncode == 0, result.stderr
    assert_trained_like_eager(result.stdout, tmp_path)
    assert result.stdout.count("2 x 16 tokens on each of 2 cpu ranks") == 1
    promised, measured = peaks(result.stdout)
    assert 4 * 4 * 7920 / 2 < measured <= promised


@pytest.mark.gpu
def test_a_run_on_a_gpu_trains_as_eager_does(run, job, tmp_path, assert_trained_like_eager):
    result = run(*job, "--backend", "inductor", "--save", tmp_path)

    assert "4 x 16 tokens on cuda" in result.stdout
    assert_trained_like_eager(result.stdout, tmp_path)
    promised, measured = peaks(result.stdout)
    assert measured <= promised


def test_the_example_trains_as_eager_does(job, tmp_path, monkeypatch, capsys, assert_trained_like_eager):
    arguments = [argument for argument in job if argument != "--text"]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *arguments, "--memory", "1MiB", "--save", str(tmp_path)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")

    output = capsys.readouterr().out
    assert " of 1.00 MiB" in output
    assert_trained_like_eager(output, tmp_path)


def test_help_imports_neither_torch_nor_transformers():
    command = [sys.executable, "-X", "importtime", "-m", "snugfit", "run", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)

    assert "Budget for each device" in result.stdout
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert imported & {"typer", "torch", "transformers"} == {"typer"}


def test_a_log_gets_the_first_step_the_last_and_every_tenth_of_the_way(capsys):
    with display.progress(95) as note:
        for number in range(1, 96):
            note(number, 1 / number)

    lines = capsys.readouterr().out.splitlines()
    assert (len(lines), lines[0], lines[1]) == (11, "step  1/95  loss 1.0000", "step 10/95  loss 0.1000")
    assert lines[-1] == "step 95/95  loss 0.0105"


def test_a_terminal_gets_a_bar_with_the_loss(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with display.progress(2) as note:
        note(2, 0.25)

    assert re.search(r"2/2.*━.*loss 0\.2500", capsys.readouterr().out)
