from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from snugfit.cli import builtin
from snugfit.cli.job import JobError
from snugfit.cli.launch import launched
from snugfit.cli.saving import save

EARLIER = {
    "config.json": b"old config",
    "model-00001-of-00002.safetensors": b"old shard",
    "model.safetensors.index.json": b"old index",
    "notes.txt": b"the user's own",
}


@pytest.fixture
def folder(tmp_path):
    for name, content in EARLIER.items():
        (tmp_path / name).write_bytes(content)
    return tmp_path


@pytest.fixture
def save_tiny(tiny, folder):
    model = AutoModelForCausalLM.from_pretrained(tiny)
    with launched() as place:
        yield lambda: save(folder, model, builtin.tokenizer(), place)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_saving_replaces_an_earlier_model_and_keeps_other_files(save_tiny, folder, tiny):
    save_tiny()

    assert contents(folder).keys() == contents(tiny).keys() | {"notes.txt"}
    assert contents(folder)["notes.txt"] == EARLIER["notes.txt"]
    saved, original = (load_file(path / "model.safetensors") for path in (folder, tiny))
    torch.testing.assert_close(saved, original, rtol=0, atol=0)


def test_a_failure_to_write_leaves_the_folder_as_it_was(save_tiny, folder, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(type(builtin.tokenizer()), "save_pretrained", full_disk)
    with pytest.raises(JobError, match=r"cannot save to .*: No space left on device"):
        save_tiny()
    assert contents(folder) == EARLIER


def test_a_failure_while_moving_files_in_is_undone(save_tiny, folder, monkeypatch):
    rename = Path.rename

    def failing(source, destination):
        if destination == folder / "tokenizer.json":
            raise OSError("Input/output error")
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(JobError, match="Input/output error"):
        save_tiny()
    assert contents(folder) == EARLIER
