"""The commands and their options. Torch is imported only once a command runs, so that `--help` answers at once."""

import contextlib
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Memory = Annotated[
    str | None, typer.Option(metavar="M", help="Budget for each device, such as 24GiB.", show_default="all usable")
]
Offload = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Folder on a disk, for tensors that do not fit in memory.")
]


class Backend(StrEnum):
    INDUCTOR = "inductor"
    EAGER = "eager"


class Precision(StrEnum):
    FP32 = "fp32"
    BF16 = "bf16"
    FP16 = "fp16"


class Step(StrEnum):
    UPDATE = "update"
    CLIPPED = "clipped"
    BACKWARD = "backward"


@app.callback()
def main() -> None:
    """Train a PyTorch model as fast as possible within a memory budget."""


@app.command()
def run(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="A hub name or a folder.", show_default="a tiny Llama")
    ] = None,
    memory: Memory = None,
    batch: Annotated[int, typer.Option(metavar="N", help="Rows in a step, on each rank.")] = 4,
    seq: Annotated[int, typer.Option(metavar="N", help="Tokens in a row.")] = 128,
    steps: Annotated[int, typer.Option(metavar="N", help="Optimizer steps.")] = 20,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="UTF-8 text to train on.", show_default="a short story")
    ] = None,
    save: Annotated[Path | None, typer.Option(metavar="DIR", help="Folder for the trained model.")] = None,
    checkpoints: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Folder for checkpoints. A run goes on from the newest.")
    ] = None,
    every: Annotated[int, typer.Option(metavar="N", help="Steps between checkpoints.")] = 100,
    lr: Annotated[
        float | None, typer.Option(metavar="X", help="AdamW's learning rate.", show_default="5e-5; 1e-3 without MODEL")
    ] = None,
    backend: Annotated[
        Backend | None, typer.Option(help="What runs the kernels.", show_default="inductor, if it has a compiler")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="For dropout and the order of the rows.")] = 0,
    offload: Offload = None,
) -> None:
    """Fine-tune a causal language model on a text file, alone or under torchrun."""
    if lr is None:
        lr = 1e-3 if model is None else 5e-5  # the built-in model starts from random weights
    with _errors_as_messages():
        from snugfit.cli.job import Job, require_transformers

        job = Job(
            model,
            memory,
            batch,
            seq,
            steps,
            text,
            save,
            checkpoints,
            every,
            lr,
            backend and backend.value,
            seed,
            offload,
        )
        require_transformers()
        from snugfit.cli.finetune import finetune

        finetune(job)


@app.command()
def plan(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A hub name, a folder, a config.json, module:function, or a size such as llama-3-8b."
        ),
    ],
    cluster: Annotated[
        str, typer.Option(metavar="C", help="A mesh and a device, such as 8x8:H100, or a file from snugfit calibrate.")
    ],
    batch: Annotated[
        str | None, typer.Option(metavar="N", help="Rows in a step on each rank, or max.", show_default="1")
    ] = None,
    seq: Annotated[int | None, typer.Option(metavar="N", help="Tokens in a row.", show_default="up to 2048")] = None,
    memory: Memory = None,
    dtype: Annotated[Precision | None, typer.Option(help="Of the weights.", show_default="fp32")] = None,
    step: Annotated[
        Step, typer.Option(help="Plan for train_step, for train_step with max_grad_norm, or for compile.")
    ] = Step.UPDATE,
    offload: Offload = None,
    host_memory: Annotated[
        str | None, typer.Option(metavar="M", help="Of each node, for offloading.", show_default="as much as it takes")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Where to save the plan.")] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Where to write an HTML report.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Find out whether a model fits on a cluster, and how fast it trains, without weights or a GPU."""
    with _errors_as_messages():
        from snugfit.cli.job import JobError, PlanningJob

        if not (batch is None or batch == "max" or batch.removeprefix("-").isdecimal()):
            raise JobError(f"--batch must be a number of rows or max, not {batch!r}")
        rows = None if batch is None else "max" if batch == "max" else int(batch)
        asked = model, cluster, rows, seq, memory, dtype and dtype.value, step.value, offload, host_memory
        job = PlanningJob(*asked, out, report, as_json)  # type: ignore[arg-type]
        from snugfit.cli.planning import plan_on_paper

        if not plan_on_paper(job):
            raise typer.Exit(1)


@app.command()
def calibrate(
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Where to save the figures, for --cluster.")] = None,
) -> None:
    """Time this machine's kernels and, under torchrun, its links. Later plans on it use the figures."""
    with _errors_as_messages():
        from snugfit.cli.calibrating import calibrate

        calibrate(out)


@contextlib.contextmanager
def _errors_as_messages() -> Iterator[None]:
    from snugfit.cli import display
    from snugfit.errors import SnugfitError

    try:
        yield
    except SnugfitError as error:
        display.failure(error)
        raise typer.Exit(1) from None
