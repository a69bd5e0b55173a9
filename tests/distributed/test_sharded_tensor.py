"""Code around a training loop, run on a plain model and on a sharded one."""

import copy
import io
import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim import swa_utils

import snugfit
from snugfit.distributed.whole_weights import Gatherer
from tests.support import models, oracle
from tests.support.ranks import arranged

# Rows and columns that do not divide, a shard that is empty, and replicas.
PINS = {
    1: {"0.weight": Shard(0), "0.bias": Replicate(), "2.weight": Shard(1), "2.bias": Shard(0)},
    2: {
        "0.weight": (Shard(0), Shard(1)),
        "0.bias": (Replicate(), Replicate()),
        "2.weight": (Replicate(), Shard(1)),
        "2.bias": (Shard(0), Replicate()),
    },
}


def plain_like(weight):
    return torch.linspace(-1, 2, weight.numel(), device=weight.device).view(weight.shape)


def read_numbers(p):
    g = p.grad
    numbers = [g.norm(), g.norm(1), g.norm(math.inf), g.norm(-math.inf), g.norm(0), g.abs().max(), g.min(), p.mean()]
    numbers += [(g**2).sum().sqrt(), g.flatten()[-1], g.argmax(), (g > 0).sum(), g.half().mean(), g.median()]
    flags = [bool(g.isfinite().all()), bool((g == g.max()).any()), torch.equal(p, p + (g == g.min())), g.max() > 0]
    return [[each.item(), float(each.detach()), each.tolist(), float(f"{each:.6f}")] for each in numbers], flags


def read_arrays(p):
    arrays = p.tolist(), p.grad.sum(0).tolist(), p.detach().cpu().numpy(), np.asarray(p.grad.view(-1).cpu())
    return *arrays, [row.sum().item() for row in p], p.t()[-1].tolist(), p.data.histc(3, -1, 1), p[plain_like(p) > 0]


def compare_with_plain(p):
    anchor = plain_like(p)
    return torch.allclose(p, anchor), torch.dist(p, anchor), nn.functional.cosine_similarity(p, anchor, -1), anchor - p


def assign_data(p):
    earlier = p.data
    p.data = plain_like(p)
    seen = p.tolist()
    p.data = earlier
    p.data = p.data * 2 - p.grad
    p.data = p.data + plain_like(p)
    return seen, earlier


def assign_another_dtype(p):
    p.data = p.data.double()
    seen = p.dtype == (p * 1).dtype == torch.float64
    p.data = p.data.float()
    return seen


def assign_gradients(p):
    p.grad = plain_like(p)
    p.grad.data = p.grad.data * 3
    p.grad += 1
    p.grad.mul_(plain_like(p) > 0)


def write_in_place(p):
    p.data.copy_(plain_like(p))
    p.data.add_(p.grad, alpha=-0.5).clamp_(-0.7, 1.5).mul_(plain_like(p)[-1])
    p.grad.div_(p.grad.norm() + 1)
    torch.add(p.data, 1, out=p.data)


@torch.no_grad()
def write_through_views(p):
    p[0] = 3
    p.grad[-1].zero_()
    p.view(-1)[::2] *= 2
    p.data[plain_like(p) > 1] = -1
    p.t()[-1].copy_(plain_like(p).t()[0])
    p.grad.chunk(2)[-1].add_(1)


def draw(p):
    nn.init.normal_(p)


def broadcast_and_reduce(p):
    g, last = p.grad, plain_like(p)[-1]
    results = [g - g.mean(-1, keepdim=True), g * last, plain_like(p) - g, g.cumsum(0), torch.where(last > 0, g, 0)]
    reduced = [
        g.sum(0),
        g.mean(tuple(range(g.ndim))),
        g.amax(-1),
        g.amin(),
        g.norm(1, 0),
        (g > 0).sum(-1),
        g.half().norm(dim=-1),
    ]
    return results, reduced, plain_like(p).mul_(g), plain_like(p).addcmul_(g, last), g.new_ones(3)


@torch.inference_mode()
def read_in_inference_mode(p):
    return p.norm().item(), p.detach().reshape(-1).tolist(), p.grad.to(torch.float64).sum().item()


def each_weight(use):
    return lambda model, _before: [use(weight) for weight in model.parameters()]


def clip(model, _before):
    norms = [nn.utils.clip_grad_norm_(model.parameters(), 0.1, order, True) for order in (2, math.inf)]
    norms += [nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=False)]
    nn.utils.clip_grad_value_(model.parameters(), 0.001)
    return norms, torch.tensor(norms), [float(str(norm).split("(")[1].strip(")").split(",")[0]) > 0 for norm in norms]


def as_one_vector(model, _before):
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector.detach().flip(0), model.parameters())
    return vector, torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm().item()


def averaged_models(model, before):
    options = [{}, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.5)}, {"avg_fn": swa_utils.get_ema_avg_fn(0.5)}]
    averages = [swa_utils.AveragedModel(source, **each) for source in (before, model) for each in options]
    for _ in range(3):
        torch._foreach_mul_([weight.data for weight in model.parameters()], 1.5)
        for average in averages:
            average.update_parameters(model)
    model.load_state_dict(averages[1].module.state_dict())
    before.load_state_dict(averages[-1].module.state_dict())
    return [list(average.parameters()) for average in averages]


@torch.no_grad()
def average_by_hand(model, before):
    ours, theirs = list(model.parameters()), list(before.parameters())
    for weight, average in zip(ours, theirs, strict=True):
        average.mul_(0.9).add_(weight.grad, alpha=0.1)
        average.data = 0.5 * average.data + 0.5 * weight.data
        average.sub_(0.1 * (average - weight))
    theirs[0].data, theirs[1].data, theirs[2].data = ours[0].data.clone(), ours[1].data * 2, ours[2].clone().t().t()
    torch._foreach_lerp_(theirs, ours, 0.25)
    torch._foreach_add_(ours, torch._foreach_sub(theirs, ours), alpha=0.5)
    torch._foreach_copy_([weight.grad for weight in ours], theirs)
    return torch._foreach_max(ours), torch._foreach_norm([*ours, *theirs])


def penalise(model, before):
    model.zero_grad()
    sum(weight.square().sum() for weight in model.parameters()).backward()
    if torch.__version__ >= (2, 12):  # before which backward refuses a plain operand
        pairs = zip(model.parameters(), before.parameters(), strict=True)
        sum((weight - 2 * anchor.detach()).norm() for weight, anchor in pairs).backward()


def scale_and_step(model, _before):
    device = next(model.parameters()).device
    for poisoned, options in ((False, {"foreach": True}), (False, {"fused": True}), (True, {})):
        scaler, optimizer = torch.amp.GradScaler(device.type, 2.0), torch.optim.AdamW(model.parameters(), **options)
        scaler.scale(torch.ones((), device=device))
        if poisoned:
            model[0].weight.grad[-1, -1] = math.inf
        scaler.step(optimizer)
        scaler.update()
    model.zero_grad(set_to_none=False)
    return scaler.get_scale()


OF_ONE_WEIGHT = [read_numbers, read_arrays, compare_with_plain, assign_data, assign_another_dtype, assign_gradients]
OF_ONE_WEIGHT += [write_in_place, write_through_views, draw, read_in_inference_mode, broadcast_and_reduce]
USES = {use.__name__: each_weight(use) for use in OF_ONE_WEIGHT}
USES |= {use.__name__: use for use in (clip, as_one_vector, averaged_models, average_by_hand, penalise, scale_and_step)}


def loss_of(model, x):
    return model(x).square().mean()


def sharded_and_plain(mesh):
    model, x = models.mlp(6, 7, 1).to(mesh.device_type), torch.randn(8, 6).to(mesh.device_type)
    reference, batch = copy.deepcopy(model), {"x": x}
    options = {"forward": loss_of, "mesh": mesh}
    step = snugfit.compile(model, (), oracle.own_rows(batch, mesh), backend="eager", pin=PINS[mesh.ndim], **options)
    return model, reference, lambda: oracle.assert_same_backward(step, reference, **options, **batch)


def assert_same_values(actual, expected, name):
    ours, theirs = (torch.utils._pytree.tree_leaves(each) for each in (actual, expected))
    for one, other in zip(ours, theirs, strict=True):
        if other is not None:
            one, other = (torch.tensor(each) if isinstance(each, np.ndarray) else each for each in (one, other))
            oracle.assert_close(torch.as_tensor(oracle.whole(one)), torch.as_tensor(other), name, 1e-3)


def use_as_plain(mesh, *shape):
    model, reference, backward = sharded_and_plain(arranged(mesh, *shape))
    start, layouts = copy.deepcopy(reference), [weight.placements for weight in model.parameters()]
    for name, use in USES.items():
        results = []
        for each in (model, reference):
            each.load_state_dict(start.state_dict())
            each.zero_grad()
        backward()
        for each in (model, reference):
            torch.manual_seed(mesh.get_rank() * (each is model))
            results.append((use(each, before := copy.deepcopy(start)), list(before.parameters())))
        assert_same_values(*results, name)
        assert not any(isinstance(weight, DTensor) for weight in results[0][1])
        oracle.assert_same_state(model, reference)
        backward()
        assert [(p.placements, p.grad.placements) for p in model.parameters()] == list(
            zip(layouts, layouts, strict=True)
        )


def test_sharded_weights_and_gradients_behave_as_plain_ones(two_ranks):
    two_ranks(use_as_plain, 2)


@pytest.mark.slow
def test_they_do_so_on_two_axes(four_ranks):
    four_ranks(use_as_plain, 2, 2)


@pytest.mark.gpu
def test_they_do_so_on_gpus(two_gpus):
    two_gpus(use_as_plain, 2)


def use_on_one_rank(mesh):
    model, reference, backward = sharded_and_plain(mesh)
    backward()
    norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, reference)]
    oracle.assert_close(norms[0].full_tensor(), norms[1])
    if mesh.get_rank() == 0:
        assert f"{norms[0]:.4f} {norms[0]} {norms[0] > 0}".startswith(f"{norms[1]:.4f} {norms[0].item()} True")
        assert "local_tensor" in repr(model[0].weight) and "view" in repr(model[0].weight[0])
    with pytest.raises(snugfit.RankMismatchError, match="compute on all"):
        backward() if mesh.get_rank() else model[0].weight.grad.norm()
    with pytest.raises(snugfit.RankMismatchError, match="same order"):
        model[2 * mesh.get_rank()].weight.tolist()
    with pytest.raises(TypeError, match="sharded tensor"):
        dist.all_reduce(model[0].weight.grad)
    with pytest.raises(ValueError, match="read-only"):
        model[0].weight.detach().numpy()[0] = 1
    model[0].bias.data.fill_(1).mul_(torch.full((7,), 2.0 + mesh.get_rank()))
    assert model[0].bias.tolist() == [2] * 7
    own = torch.full((7,), 1.0 + mesh.get_rank())
    for write in (torch.zeros_like(model[0].bias).add_, lambda own: setattr(model[0].bias, "grad", own)):
        with pytest.raises(snugfit.RankMismatchError, match="write different values"):
            write(own)
    with pytest.raises(snugfit.RankMismatchError, match="write different values"):
        (model[0].weight * 2).mul_(own[:6])
    dist.all_reduce(metrics := model[0].weight.new_zeros(7).add_(own))
    assert metrics.tolist() == [3] * 7


def test_what_cannot_mean_the_same_is_an_error(two_ranks):
    two_ranks(use_on_one_rank)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, factor):
        ctx.factor = factor.expand(weight.shape)
        return (weight * factor).sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


def term_by_term(weight, own, count):
    """Losses in which a weight meets a rank's own tensors and numbers."""
    yield Scaled.apply(weight, own[0]).square()
    yield count * weight.t().norm() + weight.flatten().sum().square()
    yield (own[: weight.shape[-1]] - weight[torch.tensor([count % len(weight)])]).square().mean()
    yield (own.sum() * plain_like(weight) * weight).sum() + weight.norm()
    yield own.mean() * torch.exp(-weight.sum()) + count * weight.mean()
    yield count * weight.square().sum()
    yield (weight * count).clamp(max=0.1 * count).sum() + weight.flatten()[count % weight.numel()]
    yield torch.dist(weight, own.mean() * plain_like(weight)) + (oracle.whole(weight) * own[0]).sum()
    yield weight.abs().sum().mul_(own[0]) + weight.square().sum(-1).sqrt().mean() * own[1]


def train_outside_the_step(mesh, *shape):
    model, reference, backward = sharded_and_plain(mesh := arranged(mesh, *shape))
    owns, rank = torch.randn(mesh.size(), 7), dist.get_rank()
    for each in (model, reference):
        each[0].weight.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        everyones = (term_by_term(theirs, own, count) for count, own in enumerate(owns, 1))
        for loss, *losses in zip(term_by_term(ours, owns[rank], rank + 1), *everyones, strict=True):
            loss.backward()
            (sum(losses) / len(losses)).backward()
            oracle.assert_close(ours.grad.full_tensor(), theirs.grad)
    backward()

    x = torch.randn(2 * mesh.size(), 6)
    step = snugfit.compile(model, (x[:2],), mesh=mesh, backend="eager", pin=PINS[mesh.ndim])
    for each, outputs in ((model, step(x[2 * rank : 2 * rank + 2])), (reference, reference(x))):
        ((outputs * each[0].bias - each[2].weight).square().mean() + each[0].weight.norm()).backward()
    oracle.assert_same_gradients(model, reference)
    assert [len(weight._backward_hooks) for weight in model[2].parameters()] == [1, 1]


@pytest.mark.skipif(torch.__version__ < (2, 12), reason="backward refuses a plain operand")
@pytest.mark.slow
def test_a_gradient_from_outside_the_step_is_the_mean_over_ranks(two_ranks, four_ranks):
    two_ranks(train_outside_the_step, 2)
    four_ranks(train_outside_the_step, 2, 2)


def stay_sharded(mesh):
    model, _, backward = sharded_and_plain(mesh := arranged(mesh, 2, 2))
    backward()
    torch.manual_seed(dist.get_rank() // 3)
    for p in (model[0].weight, model[2].weight):
        g, last = p.grad, plain_like(p)[-1]
        with mock.patch.object(Gatherer, "whole", autospec=True, side_effect=Gatherer.whole) as gather:
            draws = [torch.randn_like(p), torch.randn_like(p), torch.empty_like(p).uniform_()]
            results = [g - g.mean(-1, keepdim=True), g * last, plain_like(p) * g, g / g.norm(dim=-1)[:, None], *draws]
            plain_like(p).mul_(g).div_(g.view(-1).norm())
        assert all(call.args[1].numel() < p.numel() for call in gather.call_args_list)
        assert {each.placements for each in (*results, g.cumsum(0))} == {p.placements}
        assert len(torch.cat([each.full_tensor() for each in draws]).unique()) == 3 * p.numel()
    assert model[2].weight.T.placements == (Replicate(), Shard(0))
    assert torch.equal(model[2].weight.grad.T.to_local(), model[2].weight.grad.to_local().T)
    return draws[0].to_local().tolist()


def test_what_an_optimizer_computes_stays_sharded_and_replicas_draw_alike(four_ranks):
    draws = four_ranks(stay_sharded)
    assert draws[:2] == draws[2:]


def use_in_hooks_and_under_torch_compile(mesh):
    model, reference, backward = sharded_and_plain(mesh)
    norms = {model: [], reference: []}
    for each, seen in norms.items():
        each[0].weight.register_hook(lambda gradient: gradient / gradient.norm() * plain_like(gradient))
        each[0].weight.register_post_accumulate_grad_hook(lambda p, seen=seen: seen.append(p.grad.norm().item()))
    backward()
    update = torch.compile(lambda p: p.sub_(p.grad).norm(), backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        for each, seen in norms.items():
            seen.append(update(each[0].weight).item())
    assert_same_values(norms[model], norms[reference], f"norms {norms[model]}")
    oracle.assert_same_state(model, reference)


def test_they_do_so_in_hooks_and_under_torch_compile(two_ranks):
    two_ranks(use_in_hooks_and_under_torch_compile)


def use_old_references(mesh):
    model, x = nn.Linear(6, 4), torch.ones(2, 6)
    held = (model.weight,)
    snugfit.compile(model, (x,), forward=loss_of, mesh=mesh, backend="eager", pin={"weight": Shard(0)})
    held[0].data, held[0].grad = plain_like(held[0]), -plain_like(held[0])
    assert model.weight.tolist() == held[0].tolist() == (-held[0].grad).tolist() == plain_like(held[0]).tolist()


def test_a_reference_from_before_compile_assigns_to_the_sharded_weight(two_ranks):
    two_ranks(use_old_references)


def save_and_load(mesh, folder):
    model, reference, _ = sharded_and_plain(mesh)
    dcp.async_save(model.state_dict(), checkpoint_id=folder).result()
    torch.save(model.state_dict(), own := io.BytesIO())
    for load in (
        lambda: dcp.load(model.state_dict(), checkpoint_id=folder),
        lambda: model.load_state_dict(torch.load(io.BytesIO(own.getvalue()))),
    ):
        torch._foreach_zero_([weight.data for weight in model.parameters()])
        load()
        oracle.assert_same_state(model, reference, tolerance=0)


def test_shards_are_saved_and_loaded_as_dtensors(two_ranks, tmp_path):
    two_ranks(save_and_load, tmp_path)
