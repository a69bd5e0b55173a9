"""Weights and optimizer state on disk, by `torch.distributed.checkpoint`, which loads them on any mesh.

Torch loads damaged tensors without a word. So each folder also gets its files' checksums, which are compared first.
"""

import contextlib
import hashlib
import io
import os
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict

from snugfit.report import files
from snugfit.runtime.contact import in_contact

T = TypeVar("T")
Folder: TypeAlias = str | os.PathLike[str]

_INDEX, _CHECKSUMS, _SHARDS = ".metadata", "checksums.json", "__{rank}_*.distcp"


def save_model(folder: Folder, model: nn.Module) -> None:
    _save(Path(folder), model.state_dict())


def load_model(folder: Folder, model: nn.Module) -> None:
    _verify(Path(folder))
    with _as_os_error():
        dcp.load(model.state_dict(), checkpoint_id=folder)


def save_optimizer(folder: Folder, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    _save(Path(folder), state_dict.get_optimizer_state_dict(model, optimizer))


def load_optimizer(folder: Folder, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """A weight that has had no gradient has no state in the folder, and starts afresh."""
    _verify(Path(folder))
    state = state_dict.get_optimizer_state_dict(model, optimizer)
    saved = [key for key in _index(Path(folder)).state_dict_metadata if key.startswith("state.")]
    own = {f"state.{name}" for name in state["state"]}  # type: ignore[union-attr]
    if stranger := next((key for key in saved if key.rpartition(".")[0] not in own), None):
        raise OSError(f"{folder} holds {stranger}, and this optimizer has no such weight")
    with _as_os_error():
        dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    state_dict.set_optimizer_state_dict(model, optimizer, state)


def written_files(folder: Path) -> list[Path]:
    """Those that a save has put in the folder."""
    return [path for name in (_INDEX, _CHECKSUMS, _SHARDS.format(rank="*")) for path in folder.glob(name)]


def _save(folder: Path, state: dict[str, Any]) -> None:
    def own_checksums(rank: int, _ranks: int) -> dict[str, str]:
        own = [*folder.glob(_SHARDS.format(rank=rank)), *([folder / _INDEX] if rank == 0 else [])]
        return {path.name: _checksum(path) for path in own}

    with _as_os_error():
        dcp.save(state, checkpoint_id=folder)
    checksums = {name: value for each in _on_each_rank(own_checksums) for name, value in each.items()}
    _on_each_rank(
        lambda rank, _: files.write(folder / _CHECKSUMS, "list of checksums", checksums) if rank == 0 else None
    )


def _verify(folder: Path) -> None:
    """Raises on all ranks, with the name of a file that is damaged or missing. Each rank reads a part."""

    def verify_part(rank: int, ranks: int) -> None:
        if (folder / _CHECKSUMS).exists():
            checksums = files.read(folder / _CHECKSUMS, "list of checksums", dict[str, str])
            for name in sorted(checksums)[rank::ranks]:
                if _checksum(folder / name) != checksums[name]:
                    raise OSError(f"{folder / name} is damaged: its checksum does not match")
        else:
            for entry in list(_index(folder).storage_data.values())[rank::ranks]:
                _verify_archive(folder / entry.relative_path, entry.offset, entry.length)

    _on_each_rank(verify_part)


def _verify_archive(path: Path, offset: int, length: int) -> None:
    """For a folder without a list of checksums. Each tensor is a zip archive, with CRCs that torch does not read."""
    with path.open("rb") as file, _damage_in(path):
        file.seek(offset)
        if zipfile.ZipFile(io.BytesIO(file.read(length))).testzip():
            raise ValueError("a tensor's checksum does not match")


def _index(folder: Path) -> dcp.Metadata:
    with _damage_in(folder / _INDEX):
        return dcp.FileSystemReader(folder).read_metadata()


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _on_each_rank(work: Callable[[int, int], T]) -> list[T]:
    """Every rank's `work(rank, ranks)`, in the default group, which torch uses too. One's failure is raised by all."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    try:
        outcomes: list[Any] = [work(rank, ranks)] * ranks
    except Exception as error:
        outcomes = [error if isinstance(error, OSError) else OSError(str(error))] * ranks
    if ranks > 1:
        with in_contact():
            dist.all_gather_object(outcomes, outcomes[rank])
    if failure := next((outcome for outcome in outcomes if isinstance(outcome, OSError)), None):
        raise failure
    return outcomes


@contextlib.contextmanager
def _damage_in(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # a damaged pickle or archive can raise anything
        raise OSError(f"{path} is damaged: {error}") from error


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """Torch raises its own error on every rank, but that is no `Exception`, and its text is all their tracebacks."""
    try:
        with warnings.catch_warnings(), in_contact():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:
        cause, _ = error.failures[min(error.failures)]
        if not isinstance(cause, Exception):  # such as Ctrl-C
            raise cause from None
        raise OSError(str(cause)) from cause
