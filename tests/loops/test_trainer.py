"""With SGD, since Adam would hide a wrong scale of the loss."""

import os
import warnings
from unittest import mock

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

import snugfit.hf
from snugfit.cost import meter
from snugfit.runtime.train_step import TrainStep
from tests.support import oracle, zoo


class InOrder:
    def _get_train_sampler(self, dataset=None):
        return torch.utils.data.SequentialSampler(self.train_dataset)


class OwnLoss:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(inputs["input_ids"], attention_mask=inputs["attention_mask"])
        loss = (outputs.logits.square().mean(-1) * inputs["attention_mask"]).sum(1).mean() / 10
        return (loss, outputs) if return_outputs else loss


def squared(outputs, labels, num_items_in_batch):
    return (outputs.logits.square().mean(-1) * (labels >= 0)).sum() / num_items_in_batch


def collate(rows):
    """Each batch is padded to its own longest row."""
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def run(mesh, base, name, folder, resume=None, loss="usual", eval_on_start=False):
    ranks, generator = mesh.size() if mesh else 1, torch.Generator().manual_seed(0)
    data = [{"input_ids": torch.randint(3, zoo.WORDS, (12 - row % 5,), generator=generator)} for row in range(32)]
    launch = {"RANK": mesh.get_rank(), "LOCAL_RANK": mesh.get_rank(), "WORLD_SIZE": 2} if mesh else {}
    launch |= {"LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"} if mesh else {}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in launch.items()}):
        AcceleratorState._reset_state(reset_partial_state=True)
        sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 4 // ranks)
        arguments = transformers.TrainingArguments(
            folder,
            **sizes,
            gradient_accumulation_steps=2,
            max_steps=4,
            logging_steps=1,
            save_steps=2,
            eval_on_start=eval_on_start,
            use_cpu=True,
            label_smoothing_factor=0.1 * (loss == "smoothed"),
            disable_tqdm=True,
            report_to=[],
        )
        options = {"memory": "64MiB", "backend": "eager"} if base is snugfit.hf.Trainer else {}
        log, is_first = [], not launch.get("RANK")

        def logging(outputs, labels, num_items_in_batch):
            value = squared(outputs, labels, num_items_in_batch)
            log.extend([value.detach()] * is_first)
            return value

        trainer = type("Trainer", (InOrder, *[OwnLoss] * (loss == "own"), base), {})(
            zoo.ZOO[name].model(dropout=False),
            arguments,
            collate,
            data,
            data[:4],
            compute_loss_func={"function": squared, "logging": logging}.get(loss) if isinstance(loss, str) else loss,
            optimizer_cls_and_kwargs=(torch.optim.SGD, {"lr": 0.2, "momentum": 0.9}),
            **options,
        )
        trainer.train(resume)
        if base is snugfit.hf.Trainer:
            assert isinstance(trainer.compiled, TrainStep) == (loss in ("usual", "smoothed"))
        figures = [entry[key] for entry in trainer.state.log_history for key in ("loss", "grad_norm") if key in entry]
        trainer.save_model(f"{folder}/final")
        trainer.evaluate()
        prediction = trainer.predict(data[:4])
        return [*figures, prediction.metrics["test_loss"], float(prediction.predictions[:, :4].sum())]


@pytest.mark.parametrize(("name", "ranks"), [pytest.param("lora", 1, marks=pytest.mark.slow), ("llama", 2)])
def test_it_trains_evaluates_saves_and_resumes_like_the_plain_trainer(name, ranks, two_ranks, tmp_path):
    def ours(*args):
        return (
            run(None, snugfit.hf.Trainer, name, *args)
            if ranks == 1
            else two_ranks(run, snugfit.hf.Trainer, name, *args)[0]
        )

    expected = run(None, transformers.Trainer, name, f"{tmp_path}/plain")
    assert ours(f"{tmp_path}/ours") == pytest.approx(expected, rel=1e-3)
    assert ours(f"{tmp_path}/again", f"{tmp_path}/ours/checkpoint-2") == pytest.approx(expected, rel=1e-3)
    if name == "llama":
        saved = (
            transformers.LlamaForCausalLM.from_pretrained(tmp_path / each / "final") for each in ("again", "plain")
        )
        oracle.assert_same_state(*saved)


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("lora", "smoothed"),
        ("llama", "own"),
        ("llama", "function"),
        ("llama", "logging"),
    ],
)
@pytest.mark.slow
def test_a_loss_that_is_computed_outside_the_model(name, loss, two_ranks, tmp_path):
    expected = run(None, transformers.Trainer, name, f"{tmp_path}/plain", None, loss)
    found = two_ranks(run, snugfit.hf.Trainer, name, f"{tmp_path}/ours", None, loss)[0]
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_it_trains_on_weights_that_an_evaluation_has_sharded(two_ranks, tmp_path):
    expected = run(None, transformers.Trainer, "llama", f"{tmp_path}/plain")
    found = two_ranks(run, snugfit.hf.Trainer, "llama", f"{tmp_path}/ours", None, "usual", True)[0]
    assert found == pytest.approx(expected, rel=1e-3)


def tiny_trainer(folder, base=snugfit.hf.Trainer, arguments=(), **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2000, **sizes, use_cache=False))
    quiet = {"save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "report_to": []}
    arguments = transformers.TrainingArguments(folder, **{"max_steps": 2, **quiet, **dict(arguments)})
    data = [{"input_ids": row} for row in torch.randint(1, 2000, (16, 64))]
    return base(model, arguments, collate, data, **options)


def test_label_smoothing_stays_within_the_promise(tmp_path):
    trainer = tiny_trainer(tmp_path, arguments={"label_smoothing_factor": 0.1}, memory="8MiB", backend="eager")
    rise = meter.rise(trainer.train)
    assert oracle.resident_bytes(trainer.model, {}) + rise <= trainer.compiled.plan.peak_memory


def logging_values(mesh, folder, every, ranks_that_log=(0, 1), base=snugfit.hf.Trainer):
    """The function scales the loss by its own count of calls, so one call too many would show."""
    calls, seen = 0, []

    def logged(outputs, labels, num_items_in_batch):
        nonlocal calls
        calls += 1
        loss = squared(outputs, labels, num_items_in_batch) * calls
        if calls % every == 0 and (mesh.get_rank() if mesh else 0) in ranks_that_log:
            seen.append(loss.item())
        return loss

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figures = run(mesh, base, "llama", folder, loss=logged)
    return figures, seen, calls, sum("outside the plan" in str(each.message) for each in caught)


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.slow
def test_a_loss_function_that_reads_the_loss_runs_outside_the_plan_and_counts_each_batch_once(every, tmp_path):
    expected, values, calls, _ = logging_values(None, f"{tmp_path}/plain", every, base=transformers.Trainer)
    found = logging_values(None, f"{tmp_path}/ours", every)
    assert found == (pytest.approx(expected, rel=1e-3), pytest.approx(values, rel=1e-3), calls, 1)


@pytest.mark.slow
def test_all_ranks_leave_the_plan_when_one_reads_the_loss(two_ranks, tmp_path):
    expected, _, calls, _ = logging_values(None, f"{tmp_path}/plain", 3, base=transformers.Trainer)
    first, second = two_ranks(logging_values, f"{tmp_path}/ours", 3, (1,))
    assert first[0] == pytest.approx(expected, rel=1e-3)
    assert first[2:] == second[2:] == (calls, 1)


@pytest.mark.filterwarnings("error:the loss is computed outside")
def test_the_loss_function_is_not_blamed_for_a_refused_model(tmp_path):
    trainer = tiny_trainer(tmp_path, compute_loss_func=squared, backend="eager")
    trainer.model.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits / logits.max().item())
    with pytest.raises(snugfit.CaptureError, match="depends on weights"):
        trainer.train()


def counting():
    def scale(loss):
        scale.log.append(loss.detach())
        return len(scale.log)

    scale.log = []
    return scale, []


def iterating():
    scales = iter(range(1, 9))
    return lambda _: next(scales), []


def annealed():
    class Anneal(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            self.step = state.global_step

    callback = Anneal()
    return lambda _: 1 + sum(vars(callback).values()), [callback]


@pytest.mark.filterwarnings("error:the loss is computed outside")
@pytest.mark.parametrize("make", [counting, iterating, annealed])
def test_a_loss_function_with_python_state_stays_in_the_plan(make, tmp_path):
    def loss_with(base, **options):
        scale, callbacks = make()

        def scaled(outputs, labels, num_items_in_batch):
            return (loss := squared(outputs, labels, num_items_in_batch)) * scale(loss)

        trainer = tiny_trainer(tmp_path, base, compute_loss_func=scaled, callbacks=callbacks, **options)
        return trainer.train().training_loss

    expected = loss_with(transformers.Trainer)
    assert loss_with(snugfit.hf.Trainer, backend="eager") == pytest.approx(expected, rel=1e-4)


@pytest.mark.filterwarnings("error:the loss is computed outside")
def test_a_loss_function_with_constant_settings_stays_in_the_plan(tmp_path):
    criterion, settings = torch.nn.CrossEntropyLoss(torch.rand(2000)), {"scale": 2.0}

    def weighted(outputs, labels, num_items_in_batch):
        return criterion(outputs.logits.flatten(0, 1), labels.flatten()) * settings["scale"]

    expected = tiny_trainer(tmp_path, transformers.Trainer, compute_loss_func=weighted).train().training_loss
    trainer = tiny_trainer(tmp_path, compute_loss_func=weighted, backend="eager")
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-4)


def test_a_batch_that_does_not_fit_is_retried_smaller(tmp_path):
    class WithLogits(OwnLoss, snugfit.hf.Trainer):
        pass

    arguments = {"auto_find_batch_size": True, "per_device_train_batch_size": 4}
    trainer = tiny_trainer(tmp_path, WithLogits, arguments, memory="5MB", backend="eager")
    assert trainer.train().global_step == 2
    assert trainer.state.train_batch_size == 3
