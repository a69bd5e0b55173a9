import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn import functional

import snugfit
from tests.support import models, oracle
from tests.support.ranks import RankPool
from tests.support.zoo import ZOO, cross_entropy, own_loss


def compiled(mesh, model, batch, **options):
    reference = copy.deepcopy(model)
    return snugfit.compile(
        model, (), oracle.own_rows(batch, mesh), mesh=mesh, **{"backend": "eager"} | options
    ), reference


def mean_over_all_valid_labels(mesh):
    batch = {"x": torch.randn(64, 6), "y": torch.randint(5, (64,))}
    step, reference = compiled(mesh, models.mlp(6, 7, 5), batch, forward=cross_entropy)
    for valid_on_rank_0 in (3, 0):
        labels = batch["y"].clone()
        labels[valid_on_rank_0:32] = labels[32 + 29 :] = -100
        oracle.assert_same_backward(step, reference, forward=cross_entropy, mesh=mesh, x=batch["x"], y=labels)


def test_the_loss_is_the_mean_over_the_labels_of_all_ranks(two_ranks):
    two_ranks(mean_over_all_valid_labels)


def sharded_llama(mesh, backend):
    entry = ZOO["llama"]
    model, batch = entry.model(), entry.batch(16, 48)
    options = {"forward": own_loss, "backend": backend}
    budget = oracle.minimum(model, (), oracle.own_rows(batch, mesh), mesh=mesh, **options)
    step, reference = compiled(mesh, model, batch, memory=budget, **options)
    for inputs in (batch, entry.batch(7, 20)):
        oracle.assert_same_backward(step, reference, forward=own_loss, mesh=mesh, tolerance=1e-3, **inputs)
    assert all(isinstance(p, DTensor) and p.placements == step.plan.placements[n] for n, p in model.named_parameters())
    assert step.plan.placements["lm_head.weight"] == (Shard(0),)
    assert step.plan.placements["model.norm.weight"] == (Replicate(),)
    assert "chunks(" in step.plan.code
    peak = oracle.measured_peak(step, torch.optim.AdamW, oracle.own_rows(batch, mesh), micro_batches=2)
    assert peak <= step.plan.peak_memory
    assert peak >= 0.95 * step.plan.peak_memory or mesh.get_local_rank() > 0  # whose shards and rows may be fewer
    return step.plan.code


def test_sharding_chunking_recomputation_and_inductor_work_together(two_ranks):
    first, second = two_ranks(sharded_llama, "inductor")
    assert first == second


def test_three_ranks_share_sizes_that_do_not_divide():
    with RankPool(3) as pool:
        pool.run(sharded_llama, "eager")


def gathers_in_backward(mesh):
    model, batch = models.mlp(*[256] * 7, 5), {"x": torch.randn(8, 256), "y": torch.randint(5, (8,))}
    options = {"forward": cross_entropy, "optimizer": torch.optim.SGD, "backend": "eager", "mesh": mesh}
    steps = [snugfit.compile(model, (), batch, **options), oracle.compile_tight(model, (), batch, **options)]
    return ["ranks.gather_weight" in step.plan.code.partition("What follows is backward")[2] for step in steps]


def test_weights_are_gathered_again_only_when_memory_is_tight(two_ranks):
    assert two_ranks(gathers_in_backward) == [[False, True]] * 2


def coupled_rows(mesh):
    def contrastive(model, x, y):
        scores = functional.normalize(model(x)) @ functional.normalize(model(y)).t()
        in_order = model(x).cumsum(0).flip(0)  # which no rule can split along the batch
        return functional.cross_entropy(scores, torch.arange(len(x))) + in_order.square().mean()

    batch = {"x": torch.randn(7, 6), "y": torch.randn(7, 6)}
    step, reference = compiled(mesh, models.mlp(6, 8, 4), batch, forward=contrastive)
    oracle.assert_same_backward(step, reference, forward=contrastive, mesh=mesh, **batch)


def test_ops_that_couple_rows_see_the_global_batch(two_ranks):
    two_ranks(coupled_rows)


def outputs_and_their_gradients(mesh):
    def forward(model, x):
        y = model(x)
        return y.t(), y.mean(0)

    x, rank = torch.randn(6, 4, requires_grad=True), mesh.get_local_rank()
    mine = x.detach().chunk(2)[rank].requires_grad_()
    model = models.mlp(4, 8, 3)
    reference, step = copy.deepcopy(model), snugfit.compile(model, (mine,), forward=forward, mesh=mesh, backend="eager")
    (rows, mean), (all_rows, expected_mean) = step(mine), forward(reference, x)
    assert type(rows) is type(mean) is torch.Tensor
    oracle.assert_close(rows, all_rows.chunk(2, 1)[rank])
    oracle.assert_close(mean, expected_mean)

    def objective(rank, rows, mean):
        return rows.square().sum() + (1 + rank) * mean.sum()

    objective(rank, rows, mean).backward()
    (sum(objective(r, part, expected_mean) for r, part in enumerate(all_rows.chunk(2, 1))) / 2).backward()
    oracle.assert_same_gradients(step, reference)
    oracle.assert_close(mine.grad, x.grad.chunk(2)[rank])


def test_training_minimises_the_mean_over_ranks_of_what_each_calls_backward_on(two_ranks):
    two_ranks(outputs_and_their_gradients)


def random_numbers(mesh, same_seed):
    def forward(model, x):
        return functional.dropout(x), torch.randn(5) + 0 * model.bias

    x = torch.ones(50, 5)
    step = snugfit.compile(nn.Linear(5, 5), (x,), forward=forward, mesh=mesh, backend="eager")
    torch.manual_seed(0 if same_seed else mesh.get_local_rank())
    return [[output.tolist() for output in step(x)] for _ in range(2)]


@pytest.mark.parametrize("same_seed", [True, False])
def test_ranks_draw_their_own_masks_and_the_same_shared_noise(two_ranks, same_seed):
    ((mask, noise), (next_mask, next_noise)), ((other_mask, other_noise), _) = two_ranks(random_numbers, same_seed)
    assert noise == other_noise != next_noise
    assert other_mask != mask != next_mask
    assert torch.tensor(mask).mean().item() == pytest.approx(1, abs=0.25)


def sequence_first(mesh):
    def forward(model, x, mask):
        return (model(x, mask) * x).mean()

    model, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0), torch.randn(6, 4, 8)
    reference, mask = copy.deepcopy(model), nn.Transformer.generate_square_subsequent_mask(6)
    mine, options = x.chunk(2, 1)[mesh.get_local_rank()], {"mesh": mesh, "backend": "eager"}
    with pytest.raises(snugfit.CaptureError, match="batch_dims"):
        snugfit.compile(model, (mine,), **options)
    step = snugfit.compile(model, (mine, mask), forward=forward, batch_dims={0: 1, 1: None}, **options)
    step(mine, mask).backward()
    forward(reference, x, mask).backward()
    oracle.assert_same_gradients(step, reference)


def test_a_sequence_first_model_needs_and_takes_batch_dims(two_ranks):
    two_ranks(sequence_first)
