"""Measures lazy initialisation against its targets: `python -m benchmarks.lazy`.

Contenders take turns on one thread, and the least CPU time of each counts. Memory is the rise of the resident set, as
Linux counts it. A rank's work needs no communication, so ranks are measured one after the other, and the slower counts.
"""

import argparse
import ctypes
import functools
import gc
import platform
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

from snugfit.lazy import LazyInitContext, build
from snugfit.units import format_bytes, format_seconds

Work = Callable[[], object]
Row = tuple[str, str, str]

RANKS = 2
_MMAP_THRESHOLD = -3


def llama(layers: int, width: int, hidden: int, heads: int, words: int = 128256) -> Callable[[], nn.Module]:
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=8,
        vocab_size=words,
    )
    return functools.partial(transformers.LlamaForCausalLM, config)


def lazily(construct: Callable[[], nn.Module], rng: str = "eager") -> nn.Module:
    with LazyInitContext(rng):
        return construct()


def shards(model: nn.Module, rank: int) -> list[Tensor]:
    def rows(tensor: Tensor) -> slice:
        count = -(-len(tensor) // RANKS)
        return slice(rank * count, (rank + 1) * count)

    return [value for _, value in build(model.parameters(), rows)]


def best_times(*contenders: Work, rounds: int) -> list[float]:
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for work, own in zip(contenders, times, strict=True):
            gc.collect()
            start = time.process_time()
            result = work()
            own.append(time.process_time() - start)
            del result
    return [min(own) for own in times]


def resident_rise(work: Work) -> int:
    def status(key: str) -> int:
        line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(key))
        return int(line.split()[1]) << 10

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    work()
    return status("VmHWM") - before


def ratio(ours: float, theirs: float) -> str:
    return f"{ours / theirs:.2f} ({format_seconds(ours)} / {format_seconds(theirs)})"


def construction(rounds: int) -> list[Row]:
    def large(layers: int) -> Work:
        return functools.partial(lazily, llama(layers, 8192, 28672, 64))

    medium = llama(32, 4096, 14336, 32)
    large(1)()  # so that imports are not counted
    gc.freeze()  # nor a collection of all that they made, which only the longer runs would trigger
    memory = resident_rise(large(80))
    shallow, deep = best_times(large(80), large(320), rounds=rounds)
    ours, meta = best_times(lambda: lazily(medium), lambda: on_meta(medium), rounds=rounds)
    return [
        ("Constructing Llama 70B: memory", format_bytes(memory), "under 64 MiB"),
        ("Time for 320 layers / 80 layers", ratio(deep, shallow), "about 4"),
        ("Constructing Llama 8B: time / meta", ratio(ours, meta), "at most 7"),
    ]


def on_meta(construct: Callable[[], nn.Module]) -> nn.Module:
    with torch.device("meta"):
        return construct()


def building_time(construct: Callable[[], nn.Module], rounds: int) -> list[Row]:
    """The lazy contenders' times include recording."""
    eager, whole, *ranks = best_times(
        construct,
        lambda: LazyInitContext.materialize(lazily(construct)),
        *(lambda rank=rank: shards(lazily(construct, "per_tensor"), rank) for rank in range(RANKS)),
        rounds=rounds,
    )
    return [
        ("Materialising: time / eager", ratio(whole, eager), "at most 1.1"),
        (f"Eager time / per_tensor on {RANKS} ranks", ratio(eager, max(ranks)), "at least 2"),
    ]


def building_memory(construct: Callable[[], nn.Module]) -> list[Row]:
    sizes = [parameter.nbytes for parameter in on_meta(construct).parameters()]
    own, largest = sum(sizes) // RANKS, max(sizes)
    target = f"{format_bytes(own)} + {format_bytes(largest)}"
    with tempfile.TemporaryDirectory() as folder:
        construct().save_pretrained(folder)
        models = {
            "default": lazily(construct),
            "per_tensor": lazily(construct, "per_tensor"),
            "from_pretrained": lazily(lambda: transformers.AutoModelForCausalLM.from_pretrained(folder)),
        }
        peaks = {name: resident_rise(functools.partial(shards, model, 1)) for name, model in models.items()}
    return [(f"Peak of one of {RANKS} ranks, {name}", format_bytes(peak), target) for name, peak in peaks.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="how often each contender is timed")
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 20)  # so that a freed weight leaves the resident set at once
    transformers.logging.disable_progress_bar()
    small = llama(8, 1024, 2816, 16, words=16000)
    count = sum(parameter.numel() for parameter in on_meta(small).parameters())
    table = Table("Measure", "Result", "Target", title=f"torch {torch.__version__}, {platform.machine()}")
    table.caption = f"The model that is built is a Llama of {count / 1e6:.0f} million parameters, in float32."
    for row in (*construction(rounds), *building_time(small, rounds), *building_memory(small)):
        table.add_row(*row)
    Console().print(table)


if __name__ == "__main__":
    main()
