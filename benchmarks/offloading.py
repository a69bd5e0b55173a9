"""`train_step` with offloading, beside eager: its speed in a share of eager's peak, and its floor.

python -m benchmarks.offloading [--device cuda] [--dtype bfloat16] [--shares 0.1 ...] [--folder DIR] [WORKLOAD ...]
"""

import argparse
import statistics
import tempfile

from benchmarks.contenders import Contender
from benchmarks.timing import MIB, in_turn, ratio, set_up, show, worst_of_ranks
from benchmarks.workloads import WORKLOADS, in_dtype

COLUMNS = "Workload", "Share", "Clipping", "Eager's MiB", "Ours", "Promised", "Offloaded", "Step", "Times eager's"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["heavy"])
    parser.add_argument("--device", choices=WORKLOADS, default="cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), help="of the weights")
    parser.add_argument("--shares", nargs="*", type=float, default=[0.1], help="of eager's peak. 0 is the floor")
    parser.add_argument("--clipping", nargs="*", choices=("no", "yes"), default=["no", "yes"])
    parser.add_argument("--folder", default="/var/tmp", help="on a disk")
    parser.add_argument("--rounds", type=int, default=5, help="of timing, which 0 leaves out")
    options = parser.parse_args()
    device, mesh = set_up(options.device)
    show(*COLUMNS, heading=True)
    for name in options.workloads:
        workload = in_dtype(WORKLOADS[options.device][name], options.dtype)
        eager = Contender(workload, device, mesh).as_peer("ddp" if mesh else "eager")
        eager.step(), eager.step()
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            race(name, eager, folder, options)


def race(name: str, eager: Contender, folder: str, options: argparse.Namespace) -> None:
    their_peak = worst_of_ranks(eager.peak())
    for share in options.shares:
        for clipping in options.clipping:
            max_norm = 1.0 if clipping == "yes" else None
            ours = Contender(eager.workload, eager.device, eager.mesh)  # a twin would share its weights
            ours.as_whole_step(int(share * their_peak) or 1, max_grad_norm=max_norm, offload=folder)
            ours.step()
            plan, step, slowdown = ours.train.plan, "", ""
            sizes = their_peak, worst_of_ranks(ours.peak()), plan.peak_memory, plan.host_memory + plan.disk_bytes
            if options.rounds:
                theirs, own = in_turn([eager, ours], options.rounds)
                step, slowdown = f"{statistics.median(own):.3g} s", f"{ratio(own, theirs):.2f}"
            show(name, share or "the floor", clipping, *(f"{each / MIB:.0f}" for each in sizes), step, slowdown)


if __name__ == "__main__":
    main()
