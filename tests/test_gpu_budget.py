"""On CUDA the budget is kept, in memory that the card really has."""

import contextlib
import functools
import re
import threading
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import snugfit
from snugfit._torch import cuda
from tests.support import oracle
from tests.support.cards import MIB, card_of
from tests.support.zoo import own_loss

pytestmark = pytest.mark.gpu

ADAMW = functools.partial(torch.optim.AdamW, fused=True)
H100 = snugfit.Cluster((), "H100")
OPTIONS = {"forward": own_loss, "optimizer": ADAMW, "backend": "eager"}


def llama(layers, width, words, rows, length, device="cuda", dtype=torch.bfloat16, **config):
    config |= {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_attention_heads": width // 64}
    config |= {"num_hidden_layers": layers, "vocab_size": words, "use_cache": False}
    with torch.device(device):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**config))
        return model.to(dtype), dict.fromkeys(("input_ids", "labels"), torch.randint(words, (rows, length)))


def resnet():
    with torch.device("cuda"):
        model = hf.ResNetForImageClassification(hf.ResNetConfig(depths=[1, 2, 2, 1]))
        return model, {"pixel_values": torch.randn(64, 3, 224, 224), "labels": torch.randint(2, (64,))}


def train(step, batch, micro_batches=(1, 1, 2, 1)):
    optimizer = ADAMW(step.parameters())
    for count in micro_batches:
        for _ in range(count):
            step(**batch).backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_promise_kept(step):
    assert torch.cuda.max_memory_allocated() <= max(plan.peak_memory for plan in step.plans)


def train_on_a_card_of_its_budget(step, batch):
    with card_of(step.plan.budget):
        train(step, batch)
    assert_promise_kept(step)
    assert torch.cuda.max_memory_reserved() <= step.plan.budget


# Fragmentation.


def fill_the_card():
    with card_of(24_000 * MIB):
        model, batch = llama(8, 2048, 128_256, 40, 2048)
        step = snugfit.compile(model, (), batch, forward=own_loss, optimizer=ADAMW)
        train(step, batch, [1] * 6)
    assert_promise_kept(step)
    assert step.plan.budget > 0.95 * 24_000 * MIB


@pytest.mark.slow
def test_the_default_budget_trains_on_a_full_card(at_full_size):
    at_full_size(fill_the_card)


MODELS = {
    "small llama": lambda: llama(2, 512, 8000, 8, 1024),
    "large llama": lambda: llama(4, 2048, 32000, 4, 2048),
    "resnet": resnet,
}


def keep_a_budget(name, backend, above_the_minimum, settings=""):
    cuda.set_allocator_settings(settings)
    (model, batch), options = MODELS[name](), OPTIONS | {"backend": backend}
    budget = int(above_the_minimum * oracle.minimum(model, (), batch, **options))
    step = snugfit.compile(model, (), batch, memory=budget, **options)
    train_on_a_card_of_its_budget(step, batch)
    return torch.cuda.max_memory_allocated() / step.plan.peak_memory, cuda.allocator_settings()


@pytest.mark.parametrize("above_the_minimum", [1, 1.3, 2])
@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_a_card_of_just_the_budget_is_enough(name, backend, above_the_minimum, at_full_size):
    at_full_size(keep_a_budget, name, backend, above_the_minimum)


@pytest.mark.slow
def test_the_smallest_promise_is_close_to_what_is_allocated(at_full_size):
    share, _ = at_full_size(keep_a_budget, "large llama", "inductor", 1)
    assert share >= 0.95


@pytest.mark.parametrize("settings", ["max_split_size_mb:128", "expandable_segments:False"])
@pytest.mark.slow
def test_the_users_own_settings_of_the_allocator_stay(settings, at_full_size):
    _, found = at_full_size(keep_a_budget, "small llama", "eager", 1.3, settings)
    assert found["PYTORCH_CUDA_ALLOC_CONF"].startswith(settings)
    assert found["expandable_segments"] == ("expandable" not in settings)


def pin_a_large_segment():
    torch.empty(1024 * MIB, dtype=torch.uint8, device="cuda")  # once it is freed, the weights are cut from its segment
    model, batch = MODELS["small llama"]()
    torch.cuda.reset_peak_memory_stats()
    step = oracle.compile_tight(model, (), batch, **OPTIONS)
    train_on_a_card_of_its_budget(step, batch)


@pytest.mark.slow
def test_segments_from_before_compile_are_counted(at_full_size):
    at_full_size(pin_a_large_segment)


def compile_within(limit):
    model, batch = MODELS["small llama"]()
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        step = snugfit.compile(model, (), batch, **OPTIONS)
        train(step, batch)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    return step.plan.budget


@pytest.mark.slow
def test_the_default_budget_keeps_to_a_set_fraction_of_the_card(at_full_size):
    assert 690 * MIB <= at_full_size(compile_within, 700 * MIB) <= 700 * MIB


def run_the_readme():
    example = re.search(r"^```python\n(.*?)^```", (Path(__file__).parents[1] / "README.md").read_text(), re.M | re.S)[1]
    names = {}
    exec(example, names)
    assert names["x"].is_cuda
    assert_promise_kept(names["step"])
    assert torch.cuda.max_memory_reserved() <= names["step"].plan.budget


@pytest.mark.slow
def test_the_readmes_example_runs(at_full_size):
    at_full_size(run_the_readme)


# What changes between compile and a call.


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(8192, 1024))

    def forward(self, x):
        return (x * self.scale).tanh().sum()


def one_element_on(tensor):
    return tensor.new_zeros(1 + tensor.numel())[1:].view_as(tensor).copy_(tensor)


def with_gaps(tensor):
    return tensor.new_zeros(len(tensor), tensor.shape[1] + 1)[:, 1:].copy_(tensor)


def call_with_other_memory(layout):
    model, x = Gate().cuda(), torch.ones(8192, 1024, device="cuda")
    step = snugfit.compile(model, (x,), optimizer=None, backend="inductor")
    with torch.no_grad():
        x, model.scale.data = layout(x), layout(model.scale)
    torch.cuda.reset_peak_memory_stats()
    step(x).backward()
    # The step runs no products, so the promise's room for cuBLAS could hide a copy.
    assert torch.cuda.max_memory_allocated() <= step.plans[-1].peak_memory - step.plan.record.cluster.device.reserve
    return len(step.plans)


@pytest.mark.parametrize(("layout", "plans"), [(one_element_on, 1), (with_gaps, 2)])
def test_inputs_and_weights_may_lie_anywhere(layout, plans, at_full_size):
    assert at_full_size(call_with_other_memory, layout) == plans


def test_a_misaligned_input_gets_eagers_gradient():
    model, x = nn.LayerNorm(129).cuda(), torch.randn(129, 129, device="cuda")

    def loss(model, x):
        return (model(x) * x).square().mean()

    step = snugfit.compile(model, (x[:-1],), forward=loss, backend="inductor")
    oracle.assert_same_backward(step, nn.LayerNorm(129).cuda(), x[1:], forward=loss)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def turn_on_determinism(backend):
    model, batch = nn.Embedding(64, 16).cuda(), {"index": torch.randint(64, (1 << 17, 16), device="cuda")}

    def loss(model, index):
        return model.weight.gather(0, index).square().sum()

    step = snugfit.compile(model, (), batch, forward=loss, optimizer=ADAMW, backend=backend)
    train(step, batch, [1])
    with deterministic():
        train(step, batch, [1])
    assert_promise_kept(step)
    train(step, batch, [1])
    return [plan.peak_memory for plan in step.plans]


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_deterministic_algorithms_get_a_plan_with_their_workspace(backend, at_full_size):
    plain, sorting = at_full_size(turn_on_determinism, backend)
    assert sorting > plain


def choose_attention():
    model, batch = llama(1, 256, 1000, 2, 256, num_key_value_heads=2)
    step = snugfit.compile(model, (), batch, **OPTIONS)
    train(step, batch, [1])
    for kernel in (SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH):
        with sdpa_kernel(kernel):
            train(step, batch, [1])
            train(step, dict.fromkeys(batch, batch["labels"][:, :200].clone()), [1])
    assert_promise_kept(step)
    return [set(re.findall(r"_scaled_dot_product_(\w+?)_attention", plan.code)) for plan in step.plans[1:]]


def test_sdpa_kernel_around_a_call_is_honoured(at_full_size):
    assert at_full_size(choose_attention) == [{"efficient"}, {"flash"}, set()]


def move_between_streams():
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)).cuda()
    batch = {"x": torch.ones(64, 256, device="cuda")}
    step = oracle.compile_tight(model, (), batch, **OPTIONS | {"forward": lambda model, x: model(x).sum()})
    for stream in (torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            train(step, batch)
    train(step, batch)
    thread = threading.Thread(target=train, args=(step, batch))
    thread.start()
    thread.join()
    assert torch.cuda.max_memory_allocated() <= step.plan.peak_memory


@pytest.mark.slow
def test_other_streams_and_threads_add_no_workspace(at_full_size):
    at_full_size(move_between_streams)


# Plans on paper.


def smallest_on_paper(model, batch):
    with pytest.raises(snugfit.BudgetError) as refusal:
        snugfit.plan(model, (), batch, memory=1, forward=own_loss, cluster=H100)
    return refusal.value


def chunk_long_sequences():
    sizes = 2, 256, 4096, 4, 32768
    on_paper = smallest_on_paper(*llama(*sizes, device="cpu"))
    model, batch = llama(*sizes)
    step = oracle.compile_tight(model, (), batch, forward=own_loss)
    train(step, batch, [1, 2])
    assert_promise_kept(step)
    return step.plan.details["chunked"], step.plan.peak_memory / sum(on_paper.peak_by_kind.values())


@pytest.mark.slow
def test_stages_with_attention_are_chunked_as_on_paper(at_full_size):
    chunked, of_paper = at_full_size(chunk_long_sequences)
    assert "self_attn" in chunked
    assert of_paper <= 1.05


def peak_under_autocast(device):
    with torch.device(device):
        layers = nn.Linear(512, 512), nn.LayerNorm(512), nn.Softplus(), nn.Linear(512, 512), nn.Softmax(-1)
        model, x, y = nn.Sequential(*layers, nn.Linear(512, 512)), torch.ones(65536, 512), torch.zeros(65536).long()
    with torch.autocast(device, torch.bfloat16):
        return snugfit.plan(
            model,
            (x, y),
            forward=lambda model, x, y: nn.functional.cross_entropy(model(x).exp(), y),
            cluster=H100,
        ).peak_memory


def test_a_plan_from_the_cpu_follows_cudas_autocast(at_full_size):
    from_the_cpu, from_the_gpu = (at_full_size(peak_under_autocast, device) for device in ("cpu", "cuda"))
    assert from_the_cpu == pytest.approx(from_the_gpu, rel=0.01)
