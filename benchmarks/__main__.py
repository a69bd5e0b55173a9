"""Races snugfit against each peer, with that peer's peak as its budget.

python -m benchmarks [--device cuda] [--peers ...] [WORKLOAD ...]
torchrun --nproc-per-node 2 -m benchmarks wide-llama
"""

import argparse
import ctypes
import math
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from benchmarks.contenders import PEERS_ALONE, PEERS_ON_A_MESH, Contender
from benchmarks.workloads import WORKLOADS, Workload

ROUNDS = 7
MIB = 1 << 20
COLUMNS = ("Workload", "Peer", "Peer's peak", "Our peak", "Promised", "Peer's step", "Our step", "Our speed")


def keep_freed_memory() -> None:
    """Make glibc reuse freed memory, as a GPU's allocator does, or page faults would be much of a CPU step's time."""
    trim_threshold, most_mappings = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(most_mappings, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)


def worst_of_ranks(figure: float) -> float:
    figures = [figure] * (dist.get_world_size() if dist.is_initialized() else 1)
    if dist.is_initialized():
        dist.all_gather_object(figures, figure)
    return max(figures)


def step_seconds(contender: Contender) -> float:
    start = time.perf_counter()
    contender.step()  # which ends by reading the loss, and so waits for a GPU
    return worst_of_ranks(time.perf_counter() - start)


def race(workload: Workload, recipe: str, smallest: bool, device: torch.device, mesh: DeviceMesh | None) -> list[str]:
    peer = Contender(workload, device, mesh).as_peer(recipe)
    their_loss = peer.step()
    peer.step()  # in which DDP rebuilds its buckets
    budget = int(worst_of_ranks(peer.peak()))
    ours = Contender(workload, device, mesh).as_snugfit(1 if smallest else budget)
    our_loss = ours.step()
    if mesh is None and not math.isclose(our_loss, their_loss, rel_tol=1e-2):
        raise SystemExit(f"the first loss is {our_loss}, and with {recipe} it is {their_loss}")
    peak = worst_of_ranks(ours.peak())
    rounds = [(step_seconds(peer), step_seconds(ours)) for _ in range(ROUNDS)]
    return [
        *(f"{size / MIB:.0f} MiB" for size in (budget, peak, ours.loss.plan.peak_memory)),
        *(f"{statistics.median(times):.2f} s" for times in zip(*rounds, strict=True)),
        f"{statistics.median(theirs / mine for theirs, mine in rounds):.2f}x",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["llama", "gpt2", "resnet"])
    parser.add_argument("--device", choices=WORKLOADS, default="cpu")
    parser.add_argument("--peers", nargs="+", choices=PEERS_ALONE + PEERS_ON_A_MESH)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS[options.device]):
        parser.error(f"no workload {min(unknown)}: choose from {', '.join(WORKLOADS[options.device])}")
    if options.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
        return

    keep_freed_memory()
    mesh = init_device_mesh(options.device, (int(os.environ["WORLD_SIZE"]),)) if "WORLD_SIZE" in os.environ else None
    device = torch.device("cuda", torch.cuda.current_device()) if options.device == "cuda" else torch.device("cpu")
    peers = options.peers or (PEERS_ON_A_MESH if mesh else PEERS_ALONE)

    def show(*cells: str) -> None:
        if mesh is None or mesh.get_rank() == 0:
            print("| " + " | ".join(cells) + " |", flush=True)

    show(*COLUMNS)
    show(*["---"] * len(COLUMNS))
    for name in options.workloads:
        for recipe, smallest in [*((recipe, False) for recipe in peers), (peers[0], True)]:
            label = f"{recipe}, against our smallest plan" if smallest else recipe
            show(name, label, *race(WORKLOADS[options.device][name], recipe, smallest, device, mesh))
    if mesh:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
