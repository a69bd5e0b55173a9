"""The commands and their options. Torch is imported only once a command runs, so that `--help` answers at once."""

import importlib.util
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from snugfit.cli import display
from snugfit.cli.job import Job, JobError
from snugfit.errors import SnugfitError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


class Backend(StrEnum):
    INDUCTOR = "inductor"
    EAGER = "eager"


@app.callback()
def main() -> None:
    """Train a PyTorch model as fast as possible within a memory budget."""


@app.command()
def run(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="A hub name or a folder.", show_default="a tiny Llama")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="M", help="Budget for each device, such as 24GiB.", show_default="all usable")
    ] = None,
    batch: Annotated[int, typer.Option(metavar="N", help="Rows in a step, on each rank.")] = 4,
    seq: Annotated[int, typer.Option(metavar="N", help="Tokens in a row.")] = 128,
    steps: Annotated[int, typer.Option(metavar="N", help="Optimizer steps.")] = 20,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="UTF-8 text to train on.", show_default="a short story")
    ] = None,
    save: Annotated[Path | None, typer.Option(metavar="DIR", help="Folder for the trained model.")] = None,
    lr: Annotated[
        float | None, typer.Option(metavar="X", help="AdamW's learning rate.", show_default="5e-5; 1e-3 without MODEL")
    ] = None,
    backend: Annotated[
        Backend | None, typer.Option(help="What runs the kernels.", show_default="inductor, if it has a compiler")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="For dropout and the order of the rows.")] = 0,
) -> None:
    """Fine-tune a causal language model on a text file, alone or under torchrun."""
    if lr is None:
        lr = 1e-3 if model is None else 5e-5  # the built-in model starts from random weights
    try:
        job = Job(model, memory, batch, seq, steps, text, save, lr, backend.value if backend else None, seed)
        if importlib.util.find_spec("transformers") is None:
            raise JobError("snugfit run needs transformers. Install it with: pip install 'snugfit[hf]'")
        from snugfit.cli.finetune import finetune

        finetune(job)
    except SnugfitError as error:
        display.failure(error)
        raise typer.Exit(1) from None
