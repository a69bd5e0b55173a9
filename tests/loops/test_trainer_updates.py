"""Each update as one `train_step`, against the plain Trainer. With SGD, since Adam would hide a wrong scale."""

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from torch.utils.data import SequentialSampler

import snugfit.hf
from snugfit.cost import meter
from snugfit.runtime.module import CompiledModule
from snugfit.runtime.train_step import TrainStep
from tests.loops.test_trainer import collate, squared
from tests.support import oracle

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error:.*lr_scheduler.step", "error:the loss is computed outside")

SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SGD = torch.optim.SGD, {"lr": 0.5, "momentum": 0.9}
ACCUMULATING = {"gradient_accumulation_steps": 2}


def llama(**sizes):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | sizes))


def make(base, folder, model=llama, arguments=(), lengths=(12, 11, 9, 7) * 3, collator=collate, **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    torch.manual_seed(0)
    quiet = {"save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "report_to": [], "logging_steps": 1}
    usual = {"max_steps": 3, "per_device_train_batch_size": 2, "warmup_steps": 0}
    arguments = transformers.TrainingArguments(folder, **quiet | usual | dict(arguments))
    data = [{"input_ids": torch.randint(1, 64, (length,))} for length in lengths]
    options = {"optimizer_cls_and_kwargs": SGD} | options
    if issubclass(base, snugfit.hf.Trainer):
        options["backend"] = "eager"
    else:
        options.pop("memory", None)
    trainer = base(model(), arguments, collator, data, **options)
    trainer._get_train_sampler = lambda *_: SequentialSampler(data)
    return trainer


def logged(trainer):
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return [entry[key] for entry in steps for key in ("loss", "grad_norm", "learning_rate")]


def train_both(folder, prepare=lambda trainer: None, tolerance=1e-4, resume=None, **options):
    """Returns ours, once its logs and weights have been found equal to the plain one's."""
    trainers = []
    for base in (transformers.Trainer, snugfit.hf.Trainer):
        trainers.append(trainer := make(base, folder, **options))
        prepare(trainer)
        trainer.train(resume)
    plain, ours = trainers
    assert logged(ours) == pytest.approx(logged(plain), rel=tolerance, nan_ok=True)
    oracle.assert_same_state(ours.model, plain.model, tolerance)
    return ours


def watch_steps(trainer):
    """Notes each step of the optimizer."""
    trainer.steps = []
    trainer.create_optimizer().register_step_post_hook(lambda *_: trainer.steps.append(trainer.state.global_step))


@pytest.fixture
def accumulations(monkeypatch):
    calls, usual = [], TrainStep.accumulate
    monkeypatch.setattr(TrainStep, "accumulate", lambda *args, **kwargs: calls.append(1) or usual(*args, **kwargs))
    return calls


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"arguments": {"max_grad_norm": 0.1}}, id="clipped"),
        pytest.param({"arguments": ACCUMULATING}, id="joined"),
        pytest.param({"arguments": {"max_grad_norm": 0}}, id="unclipped", marks=slow),
        pytest.param({"optimizer_cls_and_kwargs": None, "arguments": {"weight_decay": 0.1}}, id="adamw", marks=slow),
        pytest.param({"arguments": ACCUMULATING | {"label_smoothing_factor": 0.1}}, id="smoothed", marks=slow),
        pytest.param({"compute_loss_func": squared}, id="function", marks=slow),
        pytest.param({"arguments": ACCUMULATING, "lengths": [12, 11] * 3}, id="short last update", marks=slow),
    ],
)
def test_an_update_is_one_whole_step(options, tmp_path, accumulations):
    trainer = train_both(tmp_path, watch_steps, **options)
    assert isinstance(trainer.compiled, TrainStep) and not accumulations
    assert trainer.steps == [0, 1, 2]
    assert trainer.accelerator.sync_gradients


@pytest.mark.parametrize("steps", [1, pytest.param(2, marks=slow)])
def test_it_trains_and_evaluates_where_the_gradients_do_not_fit(steps, tmp_path):
    def model():
        return llama(hidden_size=128, intermediate_size=512, num_hidden_layers=3, use_cache=False)

    weights = sum(each.nbytes for each in model().parameters())
    budget = int(3.7 * weights)  # AdamW's state takes twice the weights, and the gradients would take them again
    arguments = {"gradient_accumulation_steps": steps, "max_steps": 2, "prediction_loss_only": True}
    options = {"optimizer_cls_and_kwargs": None, "memory": budget, "lengths": [8] * 8}
    trainer = make(snugfit.hf.Trainer, tmp_path, model, arguments, **options)
    trainer.args.eval_on_start, trainer.eval_dataset = steps > 1, trainer.train_dataset
    rise = meter.rise(trainer.train)
    assert oracle.resident_bytes(trainer.model, {}) + rise <= trainer.compiled.plan.peak_memory <= budget
    assert trainer.evaluate()["eval_loss"] < logged(trainer)[0]


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=slow)])
def test_a_scaler_skips_the_step_that_overflows(fused, tmp_path):
    def with_scaler(trainer):
        """Accelerate would make one only for a GPU."""
        trainer.accelerator.native_amp = True
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-20)

    optimizer = torch.optim.SGD, {"lr": 0.5, "fused": fused}
    options = {"arguments": {"fp16": True}, "optimizer_cls_and_kwargs": optimizer, "lengths": [8] * 6}
    trainer = train_both(tmp_path, with_scaler, 5e-3, **options)
    assert isinstance(trainer.compiled, TrainStep)
    assert trainer.accelerator.scaler.get_scale() == 2.0**10


@slow
def test_it_resumes_from_the_plain_trainers_checkpoint_and_trains_again(tmp_path):
    make(transformers.Trainer, tmp_path, arguments={"save_strategy": "steps", "save_steps": 1}).train()
    trainer = train_both(tmp_path, resume=str(tmp_path / "checkpoint-1"))
    first, last_loss = trainer.compiled, logged(trainer)[-3]
    trainer.optimizer = None
    trainer.train()
    assert trainer.compiled is not first and logged(trainer)[-3] < last_loss


@pytest.mark.parametrize(
    "event",
    ["on_pre_optimizer_step", *(pytest.param(each, marks=slow) for each in ("on_optimizer_step", "on_substep_end"))],
)
def test_a_callback_that_may_read_gradients_finds_them(event, tmp_path):
    def halve(_self, *_args, model, **_kwargs):
        model.lm_head.weight.grad /= 2

    callback = type("Halving", (transformers.TrainerCallback,), {event: halve})
    arguments = ACCUMULATING if event == "on_substep_end" else {}
    assert isinstance(train_both(tmp_path, callbacks=[callback], arguments=arguments).compiled, CompiledModule)


def mixtral():
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=2, router_aux_loss_coef=1.0)
    config.output_router_logits = True
    return transformers.MixtralForCausalLM(config)


def centred():
    model = llama()
    model.model.norm.register_forward_hook(lambda _module, _inputs, rows: rows - rows.mean(0))
    return model


def leave_out_the_head(trainer):
    trainer.optimizer = torch.optim.SGD(trainer.model.model.parameters(), lr=0.5)


@slow
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"model": mixtral}, id="a term for each call"),
        pytest.param({"model": centred}, id="a hook that mixes rows"),
        pytest.param({"compute_loss_func": lambda outputs, *_, **__: outputs.logits.square().mean()}, id="a mean"),
        pytest.param({"prepare": leave_out_the_head}, id="an optimizer for some weights"),
    ],
)
def test_what_needs_all_gradients_gets_one_plan_for_a_micro_batch(options, tmp_path):
    trainer = train_both(tmp_path, arguments=ACCUMULATING, **options)
    assert isinstance(trainer.compiled, CompiledModule)


@slow
def test_a_later_update_that_cannot_be_joined_is_accumulated(tmp_path, accumulations):
    def without_mask(rows):
        return dict.fromkeys(("input_ids", "labels"), torch.stack([row["input_ids"] for row in rows]))

    train_both(tmp_path, arguments=ACCUMULATING, lengths=[8] * 6 + [6] * 2 + [8] * 4, collator=without_mask)
    assert len(accumulations) == 1


@slow
@pytest.mark.parametrize("is_first", [True, False])
def test_micro_batches_that_do_not_fit_together_run_apart(is_first, tmp_path, accumulations):
    """Padded to the one long micro-batch, the inputs alone are over the budget."""
    long, short = [256, 255] + [4, 3] * 63, [4, 3] * 64
    arguments = {"gradient_accumulation_steps": 64, "max_steps": 2}
    lengths = long + short if is_first else short + long
    with pytest.raises(snugfit.BudgetError) as apart:
        make(snugfit.hf.Trainer, tmp_path, arguments=arguments, lengths=long, memory="1KiB").train()
    trainer = train_both(tmp_path, arguments=arguments, lengths=lengths, memory=int(1.1 * apart.value.minimum))
    assert isinstance(trainer.compiled, CompiledModule) if is_first else len(accumulations) == 63
