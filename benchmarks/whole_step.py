"""`train_step` beside the peers: its smallest plan, and its speed at their peaks, with clipping and without.

python -m benchmarks.whole_step [--device cuda] [--dtype bfloat16] [--peers ...] [--rounds N] [WORKLOAD ...]
"""

import argparse
import statistics

from benchmarks.contenders import Contender
from benchmarks.timing import MIB, in_turn, ratio, set_up, show, worst_of_ranks
from benchmarks.workloads import WORKLOADS, in_dtype

COLUMNS = "Workload", "Budget", "Clipping", "Peer's MiB", "Ours", "Promised", "Times the weights", "Step", "Our speed"
AMPLE_BESIDE = ("compile", "eager", "ddp")  # these peers save no memory, so there is no budget


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["heavy"])
    parser.add_argument("--device", choices=WORKLOADS, default="cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), help="of the weights")
    parser.add_argument("--peers", nargs="*", default=["release+checkpoint+chunked", "compile"])
    parser.add_argument("--no-smallest", action="store_true")
    parser.add_argument("--no-clipping", action="store_true")
    parser.add_argument("--rounds", type=int, default=7, help="of timing, which 0 leaves out")
    options = parser.parse_args()
    device, mesh = set_up(options.device)
    show(*COLUMNS, heading=True)
    for name in options.workloads:
        workload = in_dtype(WORKLOADS[options.device][name], options.dtype)
        plain = Contender(workload, device, mesh)
        for recipe in [*options.peers, *[None] * (not options.no_smallest)]:
            race(name, plain, recipe, options)


def race(name: str, plain: Contender, recipe: str | None, options: argparse.Namespace) -> None:
    """Without a peer, for the smallest plan."""
    peer, budget, label = None, 1, "the smallest"
    if recipe:
        peer = Contender(plain.workload, plain.device, plain.mesh).as_peer(recipe)
        peer.step(), peer.step()
        their_peak = int(worst_of_ranks(peer.peak()))
        budget, label = (None, f"ample, beside {recipe}") if recipe in AMPLE_BESIDE else (their_peak, f"{recipe}'s")
    for max_norm in (None,) if options.no_clipping or budget is None else (None, 1.0):
        ours = plain.twin().as_whole_step(budget, max_grad_norm=max_norm)
        ours.step()
        peak, step, speed = worst_of_ranks(ours.peak()), "", ""
        if options.rounds:
            *theirs, own = in_turn([peer, ours] if peer else [ours], options.rounds)
            step, speed = f"{statistics.median(own):.3g} s", f"{ratio(theirs[0], own):.2f}x" if peer else ""
        sizes = [
            f"{their_peak / MIB:.0f}" if peer else "",
            *(f"{n / MIB:.0f}" for n in (peak, ours.train.plan.peak_memory)),
        ]
        show(name, label, "yes" if max_norm else "no", *sizes, f"{4 * peak / plain.state_bytes:.2f}", step, speed)


if __name__ == "__main__":
    main()
