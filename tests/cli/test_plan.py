import json
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from typer.testing import CliRunner

import snugfit
from snugfit._torch import inductor
from snugfit.cli import builtin, depth, model, planning
from snugfit.cli.main import app

COUPLED = """
import torch
from torch import nn

def make():
    model = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Linear(64, 64))
    return model, torch.randn(4, 8)
"""


@pytest.fixture
def coupled(tmp_path, monkeypatch):
    (tmp_path / "coupled_model.py").write_text(COUPLED)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return "coupled_model:make"


def command(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


def facts(*args):
    return json.loads(command("plan", *args, "--json").stdout)


def test_a_folder_is_planned_saved_and_reported_and_the_plan_compiles(tiny, tmp_path):
    files = ["--out", tmp_path / "plan.json", "--report", tmp_path / "plan.html"]
    result = command("plan", tiny, "--cluster", "cpu", "--batch", 2, "--seq", 16, "--memory", "1MiB", *files)
    assert result.exit_code == 0
    assert "tokens a second" in result.stdout and "weights 3" in result.stdout
    assert "GPT2LMHeadModel" in (tmp_path / "plan.html").read_text()
    assert snugfit.Plan.load(tmp_path / "plan.json").budget == 1 << 20


@pytest.mark.filterwarnings("error:the saved plan was made")
@pytest.mark.parametrize("step", ["update", "clipped", "backward"])
def test_a_saved_plan_is_used_without_a_search(step, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(inductor, "has_toolchain", lambda _: False)  # compiling kernels would take most of the time
    options = ["--cluster", "cpu", "--batch", 2, "--seq", 16, "--memory", "1MiB", "--out", tmp_path / "plan.json"]
    planned = facts(tiny, *options, *["--step", step] * (step != "update"))
    built, tokens = AutoModelForCausalLM.from_pretrained(tiny).train(), torch.zeros(2, 16, dtype=torch.int64)
    given = {
        "kwargs": {"input_ids": tokens, "labels": tokens},
        "forward": model.loss_of,
        "plan": tmp_path / "plan.json",
    }
    given["optimizer"] = torch.optim.AdamW(built.parameters(), fused=True)
    if step == "backward":
        compiled = snugfit.compile(built, **given)
    else:
        compiled = snugfit.train_step(built, **given, max_grad_norm=0.3 if step == "clipped" else None)
    assert (planned["step"], planned["budget"]) == (step, compiled.plan.budget)


def test_a_model_without_a_loss_is_planned_for_compile(coupled):
    assert facts(coupled, "--cluster", "cpu")["step"] == "backward"
    assert "must return the loss" in command("plan", coupled, "--cluster", "cpu", "--step", "clipped").stderr


def test_a_config_reads_the_same_from_windows(tiny, tmp_path):
    (tmp_path / "my config.json").write_text((tiny / "config.json").read_text(), "utf-8-sig", newline="\r\n")
    plain, windows = (
        facts(each, "--cluster", "2:H100", "--dtype", "bf16") for each in (tiny, tmp_path / "my config.json")
    )
    assert plain | {"model": ""} == windows | {"model": ""}
    assert plain["tokens_per_second"] == pytest.approx(2 * 32 / plain["step_time"])
    assert "2 ranks" in plain["summary"]["axis 0"]


@pytest.mark.slow
def test_the_largest_batch_fits_and_the_next_does_not(coupled):
    options = [coupled, "--cluster", "cpu", "--memory", "200KiB"]
    largest = facts(*options, "--batch", "max")
    assert largest["fits"] and 2 < largest["batch"] < planning.MOST_ROWS
    refused = facts(*options, "--batch", largest["batch"] + 1)
    assert not refused["fits"]
    assert facts(*options, "--batch", refused["batch"], *refused["remedies"][0].split())["fits"]


def test_a_plan_that_does_not_fit_says_what_would(tiny):
    result = command("plan", tiny, "--cluster", "cpu", "--memory", "100KiB")
    assert result.exit_code == 1
    assert "What would:\n  --memory " in result.stdout and "devices" in result.stdout


@pytest.mark.parametrize(("name", "billions"), [("llama-3-8b", 8.03), ("llama-3-70b", 70.55), ("llama-3-405b", 405.85)])
def test_the_built_in_sizes(name, billions):
    with torch.device("meta"):
        assert round(AutoModelForCausalLM.from_config(builtin.sized(name)).num_parameters() / 1e9, 2) == billions


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["--cluster", "8x8:V100"], "A100, H100"),
        (["--cluster", "0x8:H100"], "at least one device"),
        (["--cluster", "9999x9999:H100"], "1,048,576"),
        (["--cluster", "missing.json"], "cannot read missing.json"),
        (["--cluster", "cpu", "--batch", "many"], "--batch must be"),
        (["--cluster", "cpu", "--batch", "0"], "at least 1"),
        (["--cluster", "cpu", "--seq", "99"], "32 positions"),
        (["--cluster", "cpu", "--out", "no/such/plan.json"], "no such folder"),
    ],
)
def test_a_bad_option_is_named(tiny, args, named):
    result = command("plan", tiny, *args)
    assert (result.exit_code, result.stdout) == (1, "")
    assert named in result.stderr


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("{", "is not valid JSON"),
        ("[]", "no model_type"),
        ('{"model_type": "llama", "num_hidden_layers": 1000000}', "1,000 layers"),
        ("{}" + " " * model._MOST_CONFIG_BYTES, "the limit"),
    ],
    ids=["cut short", "no config", "too deep", "too large"],
)
def test_a_bad_config_is_named(tmp_path, text, named):
    (tmp_path / "config.json").write_text(text)
    assert named in command("plan", tmp_path / "config.json", "--cluster", "H100").stderr


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**9}}, "text_config.num_hidden_layers"),
        ({"model_type": "gpt2", "n_layer": 1001}, "n_layer"),
        ({"model_type": "xlstm", "num_blocks": 1e6}, "num_blocks"),
        ({"model_type": "llama", "towers": [{"depths": [2, 5000]}]}, "towers.depths"),
    ],
)
def test_too_many_layers_are_refused_wherever_the_config_has_them(tmp_path, monkeypatch, settings, named):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    monkeypatch.setattr(model, "cached_file", lambda _, name: tmp_path / name)
    for name in (tmp_path, "on/the-hub"):
        assert f"its {named} is " in command("plan", name, "--cluster", "H100").stderr


def test_layers_are_counted_as_they_are_made_and_a_width_is_no_depth(tiny, monkeypatch):
    depth.check_settings({"vocab_size_per_layer_input": 262144, "block_size": 2048, "index_topk_blocks": 2048})
    monkeypatch.setattr(depth, "MOST_LAYERS", 3)
    model.from_config(AutoConfig.from_pretrained(tiny, n_layer=3), "it", torch.float32)
    with pytest.raises(snugfit.SnugfitError, match="more than 3 layers"):
        model.from_config(AutoConfig.from_pretrained(tiny, n_layer=4), "it", torch.float32)


def test_control_codes_in_a_path_or_a_config_are_shown_as_text(tiny, tmp_path):
    path = tmp_path / "\x1b]0;title\x07[red]\n\udcff.json"
    path.write_bytes((tiny / "config.json").read_bytes())
    assert r"\x1b]0;title\x07[red]\n\udcff.json, " in command("plan", path, "--cluster", "cpu").stdout
    path.write_text(json.dumps({"model_type": "\x1b[2J\x9b"}))
    message = command("plan", path, "--cluster", "cpu").stderr
    assert r"\x1b[2J\x9b" in message and message.replace("\n", "").isprintable()


def test_an_output_does_not_replace_an_input_or_another_output(tiny, tmp_path):
    (tmp_path / "node.json").write_text("measured")
    for options in (
        ["--cluster", "cpu", "--out", tiny / "config.json"],
        ["--cluster", f"2:{tmp_path}/node.json", "--out", tmp_path / "node.json"],
        ["--cluster", "cpu", "--out", tmp_path / "plan", "--report", tmp_path / "plan"],
    ):
        assert "for another purpose" in command("plan", tiny, *options).stderr


@pytest.mark.slow
def test_calibrate_writes_a_cluster_to_plan_for(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SNUGFIT_CACHE_DIR", str(tmp_path / "cache"))
    assert "GFLOP/s" in command("calibrate", "--out", tmp_path / "here.json").stdout
    assert len(list((tmp_path / "cache").iterdir())) == 1
    assert facts(tiny, "--cluster", tmp_path / "here.json")["fits"]
