"""What users do with a model whose weights and state are offloaded."""

import copy
import functools
import io
import os
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint import state_dict

import snugfit
from snugfit.cost import meter
from snugfit.ir.offload import Space
from snugfit.spaces import moving
from snugfit.spaces.home import is_offloaded
from tests.support import oracle
from tests.support.forcing import data_parallel, fusing_small_segments, small_pieces
from tests.support.models import TinyWords, mlp, next_word_loss, word_batches
from tests.support.offloading import ADAMW, DISK, SGD, Pair, all_offloaded, assert_within_its_spaces, under_autocast
from tests.support.zoo import own_loss


def tiny_llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, tie_word_embeddings=True, **sizes))


def llama_batches():
    return [dict.fromkeys(("input_ids", "labels"), torch.randint(256, (2, 8))) for _ in range(2)]


# The update.


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(ADAMW, fused=True),
        functools.partial(ADAMW, foreach=True, amsgrad=True),
        pytest.param(functools.partial(torch.optim.Adafactor, lr=0.01), marks=pytest.mark.slow),
        functools.partial(torch.optim.Adagrad, lr=0.01, eps=0.01),  # which has state from the start
        functools.partial(transformers.Adafactor, lr=0.01, relative_step=False),  # which works through `.data`
    ],
)
def test_any_optimizer_sees_plain_weights_and_state(make, folder):
    with Pair(folder, make=make) as pair:
        pair.assert_same_steps()
    assert all(map(is_offloaded, pair.model.parameters()))
    assert list(pair.ours.param_groups[0]["params"]) == list(pair.model.parameters())


def test_accumulated_gradients_are_stepped_one_weight_at_a_time(folder):
    with Pair(folder, make=ADAMW) as pair:
        steps = []
        pair.ours.register_step_post_hook(lambda *_: steps.append(1))
        first, second = pair.batches[0], pair.batches[1]

        def update():
            pair.train.accumulate(**first)
            pair.train(**second)

        for _ in range(2):
            next_word_loss(pair.reference, **first).backward()
            oracle.eager_step(pair.reference, pair.theirs, next_word_loss, second)
            update()
        oracle.assert_same_state(pair.model, pair.reference)
        assert steps == [1, 1]
        assert meter.rise(update) + oracle.resident_bytes(pair.model, first) <= pair.train.plans[-1].peak_memory


def test_steps_run_under_a_profiler_that_holds_on_to_their_tensors(folder):
    with Pair(folder, TinyWords(layers=1), make=ADAMW) as pair, torch.profiler.profile(record_shapes=True):
        pair.assert_same_steps()


def test_a_skipped_update_changes_nothing(folder):
    scaler = torch.amp.GradScaler("cpu", init_scale=float("inf"))
    with Pair(folder, scaler=scaler) as pair:
        pair.train(**pair.batches[0])
    oracle.assert_same_state(pair.model, pair.reference, tolerance=0)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_under_autocast_only_the_cast_travels_for_forward_and_backward(backend, folder):
    with fusing_small_segments(), Pair(folder, forward=under_autocast, backend=backend) as pair:
        code = pair.train.plan.code
        assert "spaces.load(layer + '.0.weight', torch.bfloat16)" in code
        assert "_to_copy.default(weights[" not in code
        pair.assert_same_steps(tolerance=3e-2)
        with torch.no_grad():  # so the cast is out of date
            for model in (pair.model, pair.reference):
                model.layers[1][0].weight.data.mul_(-3)
        pair.assert_same_steps(tolerance=3e-2)
        assert_within_its_spaces(pair.train.plan, folder)


def test_evaluation_leaves_all_where_it_is(folder):
    with Pair(folder) as pair:
        pair.assert_same_steps()
        batch = pair.batches[0]
        oracle.assert_close(pair.train.evaluate(**batch), next_word_loss(pair.reference, **batch))
        assert all(map(is_offloaded, pair.model.parameters()))
        assert meter.rise(lambda: pair.train.evaluate(**batch)) <= pair.train.plans[-1].peak_memory
        pair.assert_same_steps()


def test_a_later_step_with_room_brings_all_back_and_the_first_still_works(folder):
    with Pair(folder, make=ADAMW) as pair:
        pair.assert_same_steps()
    first = pair.train
    pair.train = snugfit.train_step(pair.model, pair.ours, (), pair.batches[0], forward=next_word_loss, backend="eager")
    state = [value for own in pair.ours.state.values() for value in own.values()]
    assert {type(each) for each in pair.model.parameters()} == {nn.Parameter} and not any(map(is_offloaded, state))
    pair.assert_same_steps()
    pair.train, roomy = first, pair.train
    pair.assert_same_steps()
    with torch.inference_mode():
        roomy(**pair.batches[0])
    assert not any(each.is_inference() for each in pair.model.parameters())
    first(**pair.batches[0])
    assert all(map(is_offloaded, pair.model.parameters())) and len(first.plans) == 1


def test_compile_offloads_activations_and_frozen_weights_only(folder):
    model, batches = TinyWords(), word_batches()
    model.table.requires_grad_(False), model.layers[1].requires_grad_(False)
    reference = copy.deepcopy(model)
    with all_offloaded():
        step = snugfit.compile(model, (), batches[0], forward=next_word_loss, backend="eager", offload=folder)
        assert [is_offloaded(each) for each in model.parameters()] == [
            not each.requires_grad for each in model.parameters()
        ]
        assert "activations" in step.plan.details["offloaded"]
        oracle.assert_same_training(step, reference, batches, next_word_loss, SGD)
        assert oracle.measured_peak(step, ADAMW, batches[0], micro_batches=2) <= step.plan.peak_memory
        losses = [step(**batch) for batch in batches[:2]]  # each needs room of its own on the disk
        oracle.load_whole(reference, model.state_dict())
        sum(losses).backward()
        sum(next_word_loss(reference, **batch) for batch in batches[:2]).backward()
        oracle.assert_same_gradients(model, reference)
        loss = step(**batches[0])
        model.layers[1][0].weight.mul_(2)
        with pytest.raises(RuntimeError, match="changed in place after forward"):
            loss.backward()


def test_a_saved_plan_offloads_again(folder):
    with Pair(folder) as pair:
        pair.train.plan.save(Path(folder, "plan.json"))
    saved = snugfit.Plan.load(Path(folder, "plan.json"))
    assert saved.disk_bytes == pair.train.plan.disk_bytes > 0
    with Pair(folder, plan=saved) as again:
        assert again.train.plan.code == pair.train.plan.code
    with pytest.warns(UserWarning, match="searched again"):
        model = TinyWords()
        options = {"forward": next_word_loss, "backend": "eager", "plan": saved}
        assert not snugfit.train_step(model, SGD(model.parameters()), (), pair.batches[0], **options).plan.disk_bytes


def replicated(mesh):
    with tempfile.TemporaryDirectory(dir=DISK) as folder, data_parallel(), Pair(folder, mesh=mesh, make=ADAMW) as pair:
        pair.assert_same_steps()
        whole = pair.train.full_state_dict()
        for name, value in whole.items():
            oracle.assert_close(value, pair.reference.state_dict()[name])
        return len(whole)


@pytest.mark.slow
def test_ranks_offload_replicated_weights(two_ranks):
    assert two_ranks(replicated) == [len(TinyWords().state_dict()), 0]


def at_the_smallest_budget(mesh, folder):
    def forward(model, x):
        return model(x).square().mean()

    torch.manual_seed(0)
    model, batches = mlp(*[384] * 9), [{"x": torch.randn(4, 384)} for _ in range(2)]
    reference, ours, example = copy.deepcopy(model), ADAMW(model.parameters()), oracle.own_rows(batches[0], mesh)
    options = {"forward": forward, "backend": "eager", "mesh": mesh, "max_grad_norm": 0.01, "offload": folder}
    train = oracle.smallest_train_step(model, ours, (), example, **options)
    oracle.assert_same_steps(train, model, reference, ADAMW(reference.parameters()), batches, forward, 0.01, mesh)
    assert_within_its_spaces(train.plan, folder)
    assert oracle.measured_peak_of_steps(train, model, ours, example) <= train.plan.peak_memory < train.plan.disk_bytes


@pytest.mark.slow
def test_the_searchs_own_smallest_plan_keeps_its_promises_on_two_ranks(folder, two_ranks):
    two_ranks(at_the_smallest_budget, folder)


def sum_over_ranks(mesh, folder):
    weight, spaces = (
        nn.Parameter(torch.full([4], 1.0 + mesh.get_rank())),
        moving.Spaces(torch.device("cpu"), Path(folder)),
    )
    moving.send(weight, spaces.new_home(Space.DISK, weight.nbytes))
    torch.distributed.all_reduce(weight.data)
    return weight.tolist()


def test_a_collective_changes_an_offloaded_weight(folder, two_ranks):
    assert two_ranks(sum_over_ranks, folder) == [[3.0] * 4] * 2


# Saving and loading.


def test_state_dicts_are_saved_as_plain_tensors_and_loaded_to_their_homes(folder):
    with Pair(folder, TinyWords(is_tied=True), make=ADAMW) as pair:
        pair.assert_same_steps()
        torch.save([pair.model.state_dict(), pair.ours.state_dict()], saved := io.BytesIO())
        whole = pair.train.full_state_dict(folder)
    weights, state = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    assert {type(each) for each in (*weights.values(), *whole.values())} == {torch.Tensor}
    assert weights["head.weight"].data_ptr() == weights["table.weight"].data_ptr()
    assert all(map(torch.equal, weights.values(), whole.values()))
    with Pair(folder, TinyWords(is_tied=True), make=ADAMW) as resumed:
        resumed.model.load_state_dict(weights)
        resumed.ours.load_state_dict(state)
        assert all(is_offloaded(own["exp_avg"]) for own in resumed.ours.state.values())
        resumed.reference, resumed.theirs = pair.reference, pair.theirs
        resumed.assert_same_steps()


def test_state_that_is_loaded_again_keeps_its_strides_and_its_room(folder):
    def forward(model, x):
        return model(x).square().mean()

    model, batches = nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last), [{"x": torch.randn(2, 4, 5, 5)}] * 2
    with Pair(folder, model, forward, functools.partial(ADAMW, fused=True), batches) as pair:
        pair.assert_same_steps()
        pair.ours.load_state_dict(copy.deepcopy(pair.theirs.state_dict()))
        pair.assert_same_steps()
        assert_within_its_spaces(pair.train.plan, folder)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_asynchronous_save_has_the_weights_as_they_were(folder):
    with Pair(folder) as pair:
        saving = dcp.async_save(pair.model.state_dict(), checkpoint_id=folder)
        pair.train(**pair.batches[0])
        saving.result()
        dcp.load(pair.model.state_dict(), checkpoint_id=folder)
    oracle.assert_same_state(pair.model, pair.reference, tolerance=0)


def resume(mesh, folder):
    def state_of(pair):
        return dict(zip(("model", "optimizer"), state_dict.get_state_dict(pair.model, pair.ours), strict=True))

    torch.manual_seed(0)
    with Pair(folder, make=ADAMW, mesh=mesh) as pair:
        pair.assert_same_steps()
        dcp.save(state_of(pair), checkpoint_id=Path(folder, "saved"))
    with Pair(folder, make=ADAMW, mesh=mesh) as resumed:
        resumed.train.create_optimizer_state()
        dcp.load(state := state_of(resumed), checkpoint_id=Path(folder, "saved"))
        state_dict.set_state_dict(
            resumed.model, resumed.ours, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        moments = [own["exp_avg"] for own in resumed.ours.state.values()]
        assert all(is_offloaded(snugfit._torch.local_shard(each)) for each in moments)
        resumed.reference, resumed.theirs = pair.reference, pair.theirs
        resumed.assert_same_steps()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_run_resumes_from_a_distributed_checkpoint(folder):
    resume(None, folder)


@pytest.mark.slow
def test_two_ranks_resume_from_a_distributed_checkpoint(folder, two_ranks):
    two_ranks(resume, folder)


def generate_and_save(mesh, folder):
    torch.manual_seed(0)
    with Pair(folder, tiny_llama(), own_loss, batches=llama_batches(), mesh=mesh) as pair:
        pair.assert_same_steps()
        prompt, options = pair.batches[0]["input_ids"], {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
        with pair.train.gathered():
            assert pair.model.generate(prompt, **options).equal(pair.reference.generate(prompt, **options))
        if mesh is None:
            pair.model.save_pretrained(Path(folder, "saved"))
            oracle.assert_same_state(type(pair.model).from_pretrained(Path(folder, "saved")), pair.reference)


def test_a_model_generates_and_is_saved(folder):
    generate_and_save(None, folder)


@pytest.mark.slow
def test_a_sharded_model_generates(folder, two_ranks):
    two_ranks(generate_and_save, folder)


# Lazy models.


def test_a_lazy_model_is_built_at_its_home_in_pieces(folder):
    def build():
        torch.manual_seed(0)
        with snugfit.LazyInitContext("per_tensor"):
            return TinyWords(words=4096)

    reference, model = snugfit.LazyInitContext.materialize(build()), build()
    with Pair(folder, model, reference=reference, batches=word_batches(4096)) as pair:
        oracle.assert_same_state(model, reference, tolerance=0)
        pair.assert_same_steps()


def from_checkpoint(path):
    with snugfit.LazyInitContext():
        return transformers.LlamaForCausalLM.from_pretrained(path)


def train_only_norms(model):
    for weight in model.parameters():
        weight.requires_grad_(weight.ndim == 1)
    return model


def test_frozen_weights_are_read_from_their_checkpoint_which_is_never_written(folder):
    (reference := tiny_llama()).save_pretrained(folder)
    file = Path(folder, "model.safetensors")
    before, model = file.read_bytes(), train_only_norms(from_checkpoint(folder))
    with Pair(
        folder, model, own_loss, reference=train_only_norms(reference), batches=llama_batches(), kinds=["weight"]
    ) as pair:
        assert "read from their checkpoint" in pair.train.plan.details["offloaded"]
        assert pair.train.plan.disk_bytes == 5 * 4096  # the norms
        pair.assert_same_steps()
        with torch.no_grad():
            for each in (model, reference):
                each.lm_head.weight[3].zero_()
        pair.assert_same_steps()
        assert file.read_bytes() == before
        os.truncate(file, len(before) // 2)
        with pytest.raises(snugfit.OffloadError, match=r"cannot read the checkpoint .*model\.safetensors"):
            pair.train(**pair.batches[0])


def test_a_large_frozen_weight_is_multiplied_in_pieces_when_it_does_not_fit(folder):
    model = nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 1024).requires_grad_(False), nn.Linear(1024, 1))
    reference, x = copy.deepcopy(model), torch.randn(2, 8)

    def forward(model, x):
        return model(x).square().mean()

    with small_pieces():
        step = oracle.compile_tight(model, (x,), forward=forward, backend="eager", offload=folder, optimizer=SGD)
        assert step.plan.peak_memory < model[1].weight.nbytes / 4
        oracle.assert_same_backward(step, reference, x, forward=forward)
        assert meter.rise(lambda: step(x).backward()) <= step.plan.peak_memory
    safetensors.torch.save_file(model.state_dict(), Path(folder, "weights"))
    assert safetensors.torch.load_file(Path(folder, "weights"))["1.weight"].equal(reference[1].weight)
