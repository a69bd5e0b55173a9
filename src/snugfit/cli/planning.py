"""`snugfit plan`: searches, and says what fits or what would."""

import functools
import json
import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import snugfit
from snugfit.cli import display
from snugfit.cli.clusters import mesh_and_device, parse_cluster
from snugfit.cli.job import JobError, PlanningJob, check_outputs, writing
from snugfit.cli.model_loader import Example, load_example
from snugfit.cost.cluster import Cluster
from snugfit.cost.device import named_devices
from snugfit.errors import BudgetError
from snugfit.report.plan import Plan
from snugfit.units import format_bytes, parse_bytes

# With the batch in chunks, memory hardly grows with it, so the search for the largest needs an end.
MOST_ROWS = 4096
_OPTIMIZER = functools.partial(torch.optim.AdamW, fused=True)
_STEPS: dict[str, dict[str, Any]] = {
    "update": {"train_step": True},
    "clipped": {"train_step": True, "max_grad_norm": 1.0},  # any norm gives the same plan
    "backward": {},
}
_SHARDED_KINDS = ("weights", "gradients", "optimizer state")


def plan_on_paper(job: PlanningJob) -> bool:
    """Returns whether it fits."""
    inputs = job.model, os.path.join(job.model, "config.json"), mesh_and_device(job.cluster)[1]
    check_outputs([job.out, job.report], filter(os.path.isfile, inputs))
    cluster = parse_cluster(job.cluster)
    if job.host_memory:
        device = replace(cluster.device, host_memory=parse_bytes(job.host_memory))
        cluster = Cluster(cluster.shape, device, cluster.links)
    if isinstance(job.batch, int) and job.batch > 1 << 20:
        raise JobError(f"--batch may be at most {1 << 20}")
    example = load_example(job)
    step = job.step
    try:
        rows, found = _search(job, step, example, cluster)
    except JobError:
        if step != "update":
            raise
        step = "backward"  # which needs no loss, and fails again for any other fault
        rows, found = _search(job, step, example, cluster)
    facts: dict[str, Any] = {
        "model": job.model,
        "parameters": sum(weight.numel() for weight in example.model.parameters()),
        "devices": cluster.size,
        "batch": rows,
        "step": step,
        "fits": isinstance(found, Plan),
    }
    if isinstance(found, BudgetError):
        remedies = _remedies(job, found, cluster, rows)
        facts |= {"minimum": found.minimum, "peak_by_kind": found.peak_by_kind, "remedies": remedies}
        text = "\n".join([f"It does not fit: {found.message}", "What would:", *(f"  {each}" for each in remedies)])
    else:
        facts, text = facts | _figures(found), str(found)
        for path, write in ((job.report, found.report), (job.out, found.save)):
            if path:
                with writing(path):
                    write(path)
    if job.as_json:
        print(json.dumps(facts, indent=2))
    else:
        limit = ", where the search for the largest ends" if job.batch == "max" and rows == MOST_ROWS else ""
        display.fact("model", f"{job.model}, {facts['parameters']:,} parameters")
        display.fact(
            "batch", f"{rows} on each of {cluster.size:,} devices{limit}" if cluster.shape else f"{rows}{limit}"
        )
        if step != job.step:
            display.fact("step", f"{step}, as an update needs forward to return a loss")
        display.say(text)
    return isinstance(found, Plan)


def _search(job: PlanningJob, step: str, example: Example, cluster: Cluster) -> tuple[int, Plan | BudgetError]:
    attempt = functools.cache(functools.partial(_attempt, job, step, example, cluster))
    rows = _largest(lambda rows: isinstance(attempt(rows), Plan)) if job.batch == "max" else job.batch or example.rows
    return rows, attempt(rows)


def _attempt(job: PlanningJob, step: str, example: Example, cluster: Cluster, rows: int) -> Plan | BudgetError:
    options = {"memory": job.memory, "cluster": cluster, "forward": example.forward, "optimizer": _OPTIMIZER}
    try:
        return snugfit.plan(example.model, *example.call(rows), offload=job.offload, **options | _STEPS[step])  # type: ignore[arg-type]
    except BudgetError as refusal:
        return refusal.with_traceback(None)  # which would keep the whole search alive
    except (ValueError, TypeError) as error:
        raise JobError(f"cannot plan {job.model}: {error}") from error


def _largest(fits: Callable[[int], bool]) -> int:
    """Or 1, if no more fits. The limit is tried early, as it often does."""
    if not fits(2) or fits(MOST_ROWS):
        return MOST_ROWS if fits(2) else 1
    low, high = 2, MOST_ROWS
    while high - low > 1:
        middle = max(math.isqrt(low * high), low + 1)
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _figures(plan: Plan) -> dict[str, Any]:
    return {
        "step_time": plan.step_time,
        "tokens_per_second": plan.tokens / plan.step_time if plan.tokens else None,
        "peak_memory": plan.peak_memory,
        "budget": plan.budget,
        "host_memory": plan.host_memory,
        "disk_bytes": plan.disk_bytes,
        "peak_by_kind": plan.peak_by_kind,
        "mesh_shape": plan.mesh_shape,
        "summary": plan.details,
    }


def _remedies(job: PlanningJob, refusal: BudgetError, cluster: Cluster, rows: int) -> list[str]:
    """The first is certain, and the rest follow from what fills the peak."""
    device, least = cluster.device, refusal.minimum
    remedies = [f"--memory {format_bytes(least).replace(' ', '')}"]
    if device.type == "cuda" and least > device.usable:
        larger = [name for name, each in named_devices().items() if each.usable >= least]
        remedies = [f"devices with {format_bytes(least)} usable" + f", such as {' or '.join(larger)}" * bool(larger)]
    limits = [parse_bytes(job.memory) if job.memory else math.inf, device.usable or math.inf]
    budget = min(limits) if min(limits) < least else 0
    state = sum(refusal.peak_by_kind[kind] for kind in _SHARDED_KINDS)
    if least - state < budget:
        factor = 1 << math.ceil(math.log2(state / (budget - (least - state))))
        remedies.append(f"about {cluster.size * factor:,} devices, to share the weights and their state")
    if state + device.reserve < budget:
        remedies.append("a smaller --batch or --seq" if rows > 1 else "a smaller --seq")
    if job.dtype in (None, "fp32") and least < 2 * budget:
        remedies.append("--dtype bf16, which about halves it")
    return remedies
