"""Trains tiny architectures at their smallest budget, against eager.

python -m benchmarks.architectures [--backend inductor] [ARCHITECTURE ...]
torchrun --nproc-per-node 2 -m benchmarks.architectures
"""

import argparse
import copy
import time
import traceback
from collections import Counter

import torch
import transformers
from torch.distributed.device_mesh import DeviceMesh

import snugfit
from benchmarks.timing import set_up, show
from benchmarks.tiny_models import TASK_OF, build
from tests.support import oracle, zoo


def train_against_eager(architecture: str, backend: str, mesh: DeviceMesh | None, dtype: torch.dtype) -> int:
    """Three steps, on batches of three shapes. Returns how many plans they needed."""
    task, model = TASK_OF[architecture], build(architecture).to(dtype)
    if mesh or backend != "eager":  # only then are the random numbers not eager's
        zoo.without_dropout(model)
    reference, batches = copy.deepcopy(model), [task.batch(4, 12), task.batch(4, 9), task.batch(3, 12)]
    for batch in batches:
        batch.update({name: value.to(dtype) for name, value in batch.items() if value.is_floating_point()})
    example = oracle.own_rows(batches[0], mesh)
    oracle.seed_all(0)  # from which LayerDrop keeps all layers, so that the budget serves every step
    with oracle.capturing_once():
        step = oracle.compile_tight(
            model, (), example, forward=task.loss, optimizer=zoo.SGD, backend=backend, mesh=mesh
        )
    oracle.assert_same_training(step, reference, batches, task.loss, zoo.SGD, mesh)
    peak = oracle.measured_peak_on_random_paths(step, zoo.SGD, example, micro_batches=2)
    promised = max(plan.peak_memory for plan in step.plans)
    assert peak <= promised <= step.plan.budget, f"the peak is {peak} bytes, and {promised} were promised"
    return len(step.plans)


def outcome(architecture: str, backend: str, mesh: DeviceMesh | None, dtype: torch.dtype) -> tuple[str, str]:
    try:
        plans = train_against_eager(architecture, backend, mesh, dtype)
    except snugfit.SnugfitError as refusal:
        return "refused", str(refusal)
    except AssertionError as error:
        traceback.print_exc()
        return "wrong", str(error)
    except Exception as error:
        traceback.print_exc()
        return "crashed", repr(error)
    return "matches", f"{plans} plans" if plans > 1 else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("architectures", nargs="*", default=list(TASK_OF))
    parser.add_argument("--backend", choices=("eager", "inductor"), default="eager")
    parser.add_argument(
        "--dtype", choices=("float32", "float64"), default="float32", help="to tell rounding from a fault"
    )
    options = parser.parse_args()
    if unknown := set(options.architectures) - set(TASK_OF):
        parser.error(f"no architecture {min(unknown)}: choose from {', '.join(TASK_OF)}")
    transformers.logging.set_verbosity_error()
    (_, mesh), counts = set_up("cpu"), Counter[str]()
    show("Architecture", "Outcome", "Seconds", "Remarks", heading=True)
    for name in options.architectures:
        start = time.perf_counter()
        found, remark = outcome(name, options.backend, mesh, getattr(torch, options.dtype))
        counts[found] += 1
        show(name, found, f"{time.perf_counter() - start:.0f}", " ".join(remark.split()))
    show(", ".join(f"{found}: {count}" for found, count in counts.items()))
    if mesh:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
