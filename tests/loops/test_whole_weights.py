"""Checkpoints, plain weights and generation, from a sharded model."""

import contextlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, Shard

import snugfit
from snugfit.cost import meter
from tests.support import forcing, models, oracle, zoo
from tests.support.ranks import arranged

CONFIG = {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_positions": 16, "vocab_size": zoo.WORDS, **zoo.SPECIAL_TOKENS}
GPT2 = zoo.Entry(zoo.pretrained_class(transformers.GPT2LMHeadModel, transformers.GPT2Config, **CONFIG), zoo.tokens)


def train(mesh, numbers, load=None, save=None, shape=None):
    mesh = arranged(mesh, *shape) if shape else mesh
    torch.manual_seed(1 if load else 0)
    model = models.mlp(6, 7, 5)
    torch.manual_seed(0)
    batches = [oracle.own_rows(zoo.classes(6)(8, 0), mesh) for _ in range(6)]
    pin = mesh and {"0.weight": (Shard(0), Shard(1))[-mesh.ndim :], "2.bias": (Shard(0),) * mesh.ndim}
    step = snugfit.compile(model, (), batches[0], forward=zoo.cross_entropy, mesh=mesh, pin=pin, backend="eager")
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.1), []
    if load:
        state = dict(zip(("model", "optimizer"), get_state_dict(step, optimizer), strict=True))
        dcp.load(state, checkpoint_id=load)
        set_state_dict(step, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for number in numbers:
        (loss := step(**batches[number])).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if save:
        dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=save)
    return losses


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.slow
def test_a_checkpoint_resumes_on_another_mesh_and_on_one_process(two_ranks, four_ranks, tmp_path):
    first = two_ranks(train, [0, 1], None, tmp_path / "a")[0]
    second = four_ranks(train, [2, 3], tmp_path / "a", tmp_path / "b", (2, 2))[0]
    assert first + second + train(None, [4, 5], tmp_path / "b") == pytest.approx(train(None, range(6)), rel=1e-4)


def sharded_gpt2(mesh, tight):
    model, batch = GPT2.model(dropout=False), oracle.own_rows(zoo.tokens(2, 4), mesh)
    options = {"forward": GPT2.loss, "optimizer": None, "pin": {"*.weight": Shard(0)}, "mesh": mesh, "backend": "eager"}
    with forcing.frugal() if tight else contextlib.nullcontext():
        step = (oracle.compile_tight if tight else snugfit.compile)(model, (), batch, **options)
    return model, step, step.plan.budget - oracle.resident_bytes(step, batch)


def export_and_generate(mesh, folder, tight):
    (model, step, room), reference, found = sharded_gpt2(mesh, tight), GPT2.model(dropout=False).eval(), {}
    assert meter.rise(lambda: found.update(step.full_state_dict())) <= min(room, model.lm_head.weight.nbytes)
    assert bool(found) == (mesh.get_rank() == 0)
    if found:
        model.save_pretrained(folder, state_dict=found)

    # Each rank has a prompt of its own, and stops at another time.
    prompt = torch.arange(3, 5 + mesh.get_rank())[None]
    options = {"max_new_tokens": 2 + mesh.get_rank(), "do_sample": False, "attention_mask": torch.ones_like(prompt)}

    def generate():
        with step.eval().gathered():
            found["tokens"] = model.generate(prompt, **options)
            with pytest.raises(snugfit.PlanError, match="model itself"):
                step(**zoo.tokens(1, 4))

    assert meter.rise(generate) <= room
    assert torch.equal(found["tokens"], reference.generate(prompt, **options))
    with pytest.raises(snugfit.PlanError, match="changed inside"), step.gathered():
        model.lm_head.weight.data[0].zero_()
    assert all(isinstance(weight, DTensor) for weight in model.parameters())

    with torch.no_grad():
        for weight in reference.parameters():
            weight.mul_(1.5)
    step.train().load_state_dict(reference.state_dict())
    batch = zoo.tokens(2, 4)
    oracle.assert_same_backward(step, reference, forward=GPT2.loss, mesh=mesh, **batch)


@pytest.mark.parametrize("tight", [False, True], ids=["ample", "tight"])
def test_plain_weights_come_out_generate_and_go_back_in_within_the_budget(two_ranks, tmp_path, tight):
    two_ranks(export_and_generate, tmp_path, tight)
    oracle.assert_same_state(transformers.GPT2LMHeadModel.from_pretrained(tmp_path), GPT2.model(), tolerance=0)


def test_without_a_mesh_the_same_script_works():
    model, x = models.mlp(4, 2), torch.randn(3, 4)
    step = snugfit.compile(model, (x,), backend="eager")
    with step.gathered():
        assert not model(x).requires_grad
    torch.testing.assert_close(step.full_state_dict(), dict(model.state_dict()))
    assert snugfit.pad_to_longest({"x": x}, None)["x"] is x
