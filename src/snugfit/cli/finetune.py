"""`snugfit run` from start to end: open, check, compile, train, compare, save."""

import contextlib
import os
import time
from collections.abc import Iterator

import torch
from transformers import PreTrainedModel

import snugfit
from snugfit.cli import builtin, display, saving, text
from snugfit.cli.job import Job, JobError
from snugfit.cli.launch import launched
from snugfit.cli.model import load_config, load_model, load_tokenizer, loss_of, move, quieten_transformers
from snugfit.cli.resuming import Checkpoints, fingerprint
from snugfit.cli.training import Outcome, inputs, train
from snugfit.distributed.ranks import Alone, Ranks
from snugfit.report.plan import Plan
from snugfit.runtime.train_step import TrainStep
from snugfit.units import format_bytes, format_seconds


def finetune(job: Job) -> None:
    quieten_transformers(keep_bars=display.is_terminal())
    torch.manual_seed(job.seed)
    with launched() as (device, ranks), contextlib.ExitStack() as lasting:
        wanted = job.steps * job.batch * ranks.size
        with ranks.failing_together():
            if job.save and ranks.rank == 0:
                saving.recover(job.save)
        with ranks.failing_together():
            # The weights come last, so that most mistakes are found before a long download.
            config = load_config(job.model, job.seq)
            tokenizer = load_tokenizer(job.model, config)
            rows, checksum = text.read_rows(job.text or builtin.TEXT, tokenizer, job.seq, wanted)
            _check_vocabulary(int(rows.max()), config.get_text_config().vocab_size)
            with snugfit.LazyInitContext():  # so that a rank reads only its shards, and only once a plan fits
                model = load_model(job.model, config)
            if job.save and ranks.rank == 0:
                saving.check_folder(job.save, model, tokenizer, copies=2 if ranks.size > 1 else 1)  # one to gather in
            recipe = {"size": model.num_parameters(), "--seq": job.seq, "--seed": job.seed}
            recipe |= {"global batch": job.batch * ranks.size, "text's checksum": checksum}
            checkpoints, done = None, 0
            if job.checkpoints:
                origin = fingerprint(dict(model.named_parameters()), ranks) if job.model else "built-in"
                checkpoints = Checkpoints(job.checkpoints, ranks, recipe, [origin])
                done = checkpoints.open(job.steps, job.is_checkpointed, lasting)
            ranks.require_same("their newest checkpoints", done, "All ranks must see one folder")
            move(model, device)
        _introduce(job, ranks, model, rows.numel(), passes=wanted / len(rows))

        optimizer = torch.optim.AdamW(model.parameters(), lr=job.lr, fused=True)
        step = _compile(job, ranks, model, optimizer)
        if checkpoints and done:  # only now are the weights built and sharded
            checkpoints.load(done, model, optimizer)
            optimizer.param_groups[0]["lr"] = job.lr
            display.fact("resumed", f"after step {done}")
            display.say()
        if done < job.steps:
            own = text.batches(rows, job.batch, ranks.rank, ranks.size, job.seed, done)
            outcome = _train(job, step, model, optimizer, (each.to(device) for each in own), checkpoints, done)
            _compare(step.plan, outcome, ranks.largest(outcome.peak_memory))

        if job.save:
            overwrites = job.model and os.path.realpath(job.model) == os.path.realpath(job.save)
            saving.save(job.save, model, tokenizer, ranks, checkpoints.accept if checkpoints and overwrites else None)
            display.fact("saved", str(job.save))


def _train(
    job: Job,
    step: TrainStep,
    model: PreTrainedModel,
    optimizer: torch.optim.Optimizer,
    batches: Iterator[torch.Tensor],
    checkpoints: Checkpoints | None,
    done: int,
) -> Outcome:
    with display.progress(job.steps, done) as show:

        def note(number: int, loss: float) -> None:
            show(number, loss)
            if checkpoints and job.is_checkpointed(number):
                checkpoints.save(number, model, optimizer)

        return train(step, model, optimizer, batches, range(done + 1, job.steps + 1), job.seed, note)


def _check_vocabulary(highest: int, known: int) -> None:
    if highest >= known:
        raise JobError(f"the tokenizer does not match the model: it gave token {highest}, and the model has {known}")


def _compile(job: Job, ranks: Ranks | Alone, model: PreTrainedModel, optimizer: torch.optim.Optimizer) -> TrainStep:
    example = torch.zeros(job.batch, job.seq, dtype=torch.int64, device=model.device)
    display.say("\nCompiling...")
    start = time.perf_counter()
    try:
        step = snugfit.train_step(
            model,
            optimizer,
            kwargs=inputs(example),
            memory=job.memory,
            mesh=ranks.mesh,
            forward=loss_of,
            offload=job.offload,
            backend=job.backend,
        )
    except ValueError as error:  # an option that this machine cannot serve, such as Inductor without a compiler
        raise JobError(str(error)) from error
    display.say(str(step.plan))
    display.fact("compiled in", format_seconds(time.perf_counter() - start))
    display.say()
    return step


def _introduce(job: Job, ranks: Ranks | Alone, model: PreTrainedModel, tokens: int, passes: float) -> None:
    name = "the built-in Llama" if job.model is None else job.model
    where = model.device.type if ranks.mesh is None else f"each of {ranks.size} {model.device.type} ranks"
    seen = "once" if passes == 1 else f"{passes:.1f} times"
    display.fact("model", f"{name}, {model.num_parameters():,} parameters")
    display.fact("text", f"{job.text or 'the built-in story'}, {tokens:,} tokens, seen {seen}")
    display.fact("batch", f"{job.batch} x {job.seq} tokens on {where}")


def _compare(plan: Plan, outcome: Outcome, peak: int) -> None:
    timed = "only from 3 steps up" if outcome.step_time is None else format_seconds(outcome.step_time)
    display.say()
    display.fact("loss", f"{outcome.losses[0]:.4f} at first, {outcome.losses[-1]:.4f} at last")
    display.fact("peak memory", f"promised {format_bytes(plan.peak_memory)}, measured {format_bytes(peak)}")
    display.fact("step time", f"predicted {format_seconds(plan.step_time)}, measured {timed}")
