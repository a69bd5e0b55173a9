"""A tiny model on disk, a text, and the same training done in plain PyTorch."""

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config
from typer.testing import CliRunner

from snugfit.cli import builtin
from snugfit.cli.main import app


@pytest.fixture(autouse=True)
def plain_process(request, monkeypatch):
    """The command takes a GPU where it finds one, and reads its rank and the kind of terminal from the environment."""
    for name in ("RANK", "WORLD_SIZE", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A GPT-2 with tied weights and no dropout, in a folder whose name looks like Rich markup."""
    folder = tmp_path_factory.mktemp("models") / "[bold]tiny:smile:"
    sizes = {"vocab_size": 256, "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = GPT2Config(**sizes, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    builtin.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def four_rows(tmp_path_factory):
    """Exactly four rows of 16 bytes, so that a global batch of four is the whole text, in whatever order."""
    path = tmp_path_factory.mktemp("texts") / "four.txt"
    path.write_bytes(b"The ferry left the island twice a day, and the hold was too full")
    return path


@pytest.fixture(scope="session")
def eager(tiny, four_rows):
    """The losses of three steps on the whole text at a learning rate of 0.01, and the loss after them."""
    model = AutoModelForCausalLM.from_pretrained(tiny).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    losses = []
    for _ in range(4):
        loss = _loss(model, four_rows)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.fixture
def assert_trained_like_eager(eager, four_rows):
    """Checks the losses that a run printed, and the model that it saved."""

    def check(output, folder):
        printed = [float(line.split()[-1]) for line in output.splitlines() if line.split()[2:3] == ["loss"]]
        saved = _loss(AutoModelForCausalLM.from_pretrained(folder), four_rows).item()
        assert [*printed, saved] == pytest.approx(eager, abs=3e-4)

    return check


@pytest.fixture
def job(tiny, four_rows):
    """The arguments for the training that `eager` does. A later option overrides one of these."""
    options = "--batch 4 --seq 16 --steps 3 --lr 0.01 --backend eager"
    return [str(tiny), "--text", str(four_rows), *options.split()]


@pytest.fixture
def run():
    return lambda *args: CliRunner().invoke(app, ["run", *map(str, args)], catch_exceptions=False)


@pytest.fixture
def refusal(run):
    """Runs a job that must be refused before it trains, and gives the message."""

    def refused(*args):
        result = run(*args)
        assert result.exit_code == 1
        assert "loss" not in result.stdout.split()
        assert result.stderr.count("error: ") == 1
        return result.stderr[result.stderr.index("error: ") :]

    return refused


def _loss(model, path):
    rows = torch.tensor(builtin.tokenizer().encode(path.read_text())).view(4, 16)
    return model(input_ids=rows, labels=rows).loss
