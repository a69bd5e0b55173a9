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
from torch.distributed.device_mesh import DeviceMesh

from snugfit.distributed.ranks import Alone, Ranks
from snugfit.optim.offloaded import create_state
from snugfit.storage import files

T = TypeVar("T")
Folder: TypeAlias = str | os.PathLike[str]

_INDEX, _CHECKSUMS, _SHARDS = ".metadata", "checksums.json", "__{rank}_*.distcp"
_KIND = "list of checksums"


def save_model(folder: Folder, model: nn.Module) -> None:
    _save(Path(folder), model.state_dict(), _world(model))


def load_model(folder: Folder, model: nn.Module) -> None:
    ranks = _world(model)
    _verify(Path(folder), ranks)
    _load(folder, model.state_dict(), ranks)


def save_optimizer(folder: Folder, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    _save(Path(folder), state_dict.get_optimizer_state_dict(model, optimizer), _world(model))


def load_optimizer(folder: Folder, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """A weight that has had no gradient has no state in the folder, and starts afresh."""
    ranks = _world(model)
    _verify(Path(folder), ranks)
    create_state(optimizer)
    state = state_dict.get_optimizer_state_dict(model, optimizer)
    saved = [key for key in _index(Path(folder)).state_dict_metadata if key.startswith("state.")]
    own = {f"state.{name}" for name in state["state"]}  # type: ignore[union-attr]
    if stranger := next((key for key in saved if key.rpartition(".")[0] not in own), None):
        raise OSError(f"{folder} holds {stranger}, and this optimizer has no such weight")
    _load(folder, state, ranks, partly=True)
    state_dict.set_optimizer_state_dict(model, optimizer, state)


def written_files(folder: Path) -> list[Path]:
    """Those that a save has put in the folder."""
    return [path for name in (_INDEX, _CHECKSUMS, _SHARDS.format(rank="*")) for path in folder.glob(name)]


def _world(model: nn.Module) -> Ranks | Alone:
    """The ranks of the default group, which is the one that torch saves and loads with."""
    if not dist.is_initialized():
        return Alone()
    return Ranks(DeviceMesh.from_group(dist.group.WORLD, next(model.parameters()).device.type))  # type: ignore[arg-type]


def _save(folder: Path, state: dict[str, Any], ranks: Ranks | Alone) -> None:
    def own_checksums() -> dict[str, str]:
        own = [*folder.glob(_SHARDS.format(rank=ranks.rank)), *([folder / _INDEX] if ranks.rank == 0 else [])]
        return {path.name: _checksum(path) for path in own}

    def write_checksums() -> None:
        if ranks.rank == 0:
            files.write(folder / _CHECKSUMS, _KIND, checksums)

    writer = dcp.FileSystemWriter(folder)
    writer.write_data = _awaiting_all(writer.write_data, ranks)  # type: ignore[method-assign]
    with _as_os_error(ranks):
        dcp.save(state, storage_writer=writer)
    checksums = {name: value for each in _on_each_rank(own_checksums, ranks) for name, value in each.items()}
    _on_each_rank(write_checksums, ranks)


def _load(folder: Folder, state: dict[str, Any], ranks: Ranks | Alone, partly: bool = False) -> None:
    reader = dcp.FileSystemReader(folder)
    reader.read_data = _awaiting_all(reader.read_data, ranks)  # type: ignore[method-assign]
    with _as_os_error(ranks):
        dcp.load(state, storage_reader=reader, planner=dcp.DefaultLoadPlanner(allow_partial_load=partly))


def _awaiting_all(transfer: Callable[..., T], ranks: Ranks | Alone) -> Callable[..., T]:
    """Waits for all ranks afterwards, since torch's next collective would time out on one with a slow disk."""

    def awaited(*args: Any) -> T:
        try:
            return transfer(*args)
        finally:
            ranks.gather(None)

    return awaited


def _verify(folder: Path, ranks: Ranks | Alone) -> None:
    """Raises on all ranks, with the name of a file that is damaged or missing. Each rank reads a part."""

    def verify_part() -> None:
        if (folder / _CHECKSUMS).exists():
            checksums = files.read(folder / _CHECKSUMS, _KIND, dict[str, str])
            for name in sorted(checksums)[ranks.rank :: ranks.size]:
                if _checksum(folder / name) != checksums[name]:
                    raise OSError(f"{folder / name} is damaged: its checksum does not match")
        else:
            for entry in list(_index(folder).storage_data.values())[ranks.rank :: ranks.size]:
                _verify_archive(folder / entry.relative_path, entry.offset, entry.length)

    _on_each_rank(verify_part, ranks)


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


def _on_each_rank(work: Callable[[], T], ranks: Ranks | Alone) -> list[T]:
    """Every rank's result. One's failure is raised by all."""
    try:
        outcome: Any = work()
    except Exception as error:
        outcome = error if isinstance(error, OSError) else OSError(str(error))
    outcomes = ranks.gather(outcome)
    if failure := next((each for each in outcomes if isinstance(each, OSError)), None):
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
def _as_os_error(ranks: Ranks | Alone) -> Iterator[None]:
    """Torch raises its own error on every rank, but that is no `Exception`, and its text is all their tracebacks."""
    try:
        with warnings.catch_warnings(), ranks.failing_together():  # which names a rank that is lost
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:
        cause, _ = error.failures[min(error.failures)]
        if not isinstance(cause, Exception):  # such as Ctrl-C
            raise cause from None
        raise OSError(str(cause)) from cause
