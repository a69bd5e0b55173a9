import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn import functional

import snugfit
from tests.support import models, oracle
from tests.support.forcing import at_random
from tests.support.ranks import RankPool, arranged
from tests.support.zoo import SGD, ZOO, cross_entropy, own_loss


def compiled(mesh, model, batch, batch_meaning=None, **options):
    reference = copy.deepcopy(model)
    return snugfit.compile(
        model, (), oracle.own_rows(batch, mesh), mesh=mesh, batch=batch_meaning, **{"backend": "eager"} | options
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
    assert step.plan.placements["lm_head.weight"] != (Replicate(),)
    peak = oracle.measured_peak(step, torch.optim.AdamW, oracle.own_rows(batch, mesh), micro_batches=2)
    assert peak <= step.plan.peak_memory
    assert peak >= 0.95 * step.plan.peak_memory or mesh.get_local_rank() > 0  # whose shards and rows may be fewer
    return step.plan.code


@pytest.mark.slow
def test_sharding_chunking_recomputation_and_inductor_work_together(two_ranks):
    first, second = two_ranks(sharded_llama, "inductor")
    assert first == second


@pytest.mark.slow
def test_three_ranks_share_sizes_that_do_not_divide():
    with RankPool(3) as pool:
        pool.run(sharded_llama, "eager")
        for name in ("gpt2", "u-net"):
            pool.run(random_plan, name, (3,))


def random_plan(mesh, name, shape, backend="eager", seed=0):
    entry, mesh = ZOO[name], arranged(mesh, *shape)
    batches = entry.training_data(rows=2 * mesh.size() + 1)
    with at_random(seed):
        step, reference = compiled(mesh, entry.model(dropout=False), batches[0], forward=entry.loss, backend=backend)
    for batch in batches:
        oracle.assert_same_backward(step, reference, forward=entry.loss, mesh=mesh, **batch)


@pytest.mark.parametrize("shape", [(4,), (1, 4), (2, 1, 2)], ids=str)
@pytest.mark.slow
def test_four_ranks_in_any_shape(four_ranks, shape):
    four_ranks(random_plan, "experts", shape)


def on_a_factoring(mesh):
    model, batch = models.mlp(6, 7, 5), {"x": torch.randn(9, 6), "y": torch.randint(5, (9,))}
    with at_random(1), mock.patch.object(snugfit.Cluster, "factorings", lambda flat: [flat.arranged((2, 2))]):
        step, reference = compiled(mesh, model, batch, forward=cross_entropy)
    assert step.plan.mesh_shape == model[0].weight.device_mesh.shape == (2, 2)
    for each in (step, reference):  # a second plan, on the same layout
        each.eval()
    oracle.assert_same_backward(step, reference, forward=cross_entropy, mesh=mesh, **batch)


@pytest.mark.slow
def test_a_flat_mesh_runs_a_plan_for_its_factoring(four_ranks):
    four_ranks(on_a_factoring)


def on_a_slice(mesh):
    part = arranged(mesh, 2, 2)["0"]
    model, x = models.mlp(6, 7, 5), torch.randn(2, 6, 6)[mesh.get_rank() % 2]
    reference, mine = copy.deepcopy(model), x.chunk(2)[part.get_local_rank()]
    step = snugfit.compile(model, (mine,), mesh=part, backend="eager", pin={"*": Shard(0)})
    step(mine).square().mean().backward()
    reference(x).square().mean().backward()
    oracle.assert_same_gradients(step, reference)


def test_each_slice_of_a_mesh_trains_by_itself(four_ranks):
    four_ranks(on_a_slice)


def split_vocabulary(mesh):
    def forward(model, x, y):
        return functional.cross_entropy(model(x), y, label_smoothing=0.1)

    model = nn.Sequential(nn.Embedding(4001, 256, padding_idx=3000), nn.Linear(256, 4001))
    model[1].weight = model[0].weight
    batch = {"x": torch.tensor([0, 2000, 2001, 3000, 4000] * 20), "y": torch.tensor([4000, -100, 0, 2001, 2000] * 20)}
    options = {"forward": forward, "backend": None}
    budget = oracle.minimum(model, (), oracle.own_rows(batch, mesh), mesh=mesh, pin={"*": Shard(0)}, **options)
    step, reference = compiled(mesh, model, batch, memory=budget, pin={"*": Shard(0)}, **options)
    assert "gather(weights" not in step.plan.code
    oracle.assert_same_backward(step, reference, forward=forward, mesh=mesh, **batch)
    with pytest.raises(IndexError):
        step(**oracle.own_rows(batch | {"x": batch["x"] + 1}, mesh))


@pytest.mark.slow
def test_a_vocabulary_is_split_and_a_word_outside_it_still_raises(two_ranks):
    two_ranks(split_vocabulary)


def masks(mesh):
    def forward(model, x):
        return functional.dropout(model(x))

    model, x, mesh = nn.Linear(64, 64), torch.ones(16, 64), arranged(mesh, 2, 2)
    found = []
    for seed in range(6):
        with at_random(seed):
            step = snugfit.compile(model, (x,), forward=forward, mesh=mesh, backend="eager")
        model.zero_grad()
        kept = step(x)
        kept.sum().backward()
        found.append(((kept != 0).tolist(), oracle.whole(model.bias.grad).tolist()))
    return found


def test_dropout_masks_differ_between_shards_and_agree_between_replicas(four_ranks):
    for by_rank in zip(*four_ranks(masks), strict=True):
        mask = torch.tensor([rows for rows, _ in by_rank]).flatten(0, 1)
        assert len(mask.unique(dim=0)) == len(mask.unique(dim=1).t()) == 64
        for _, gradient in by_rank:  # which would be wrong if replicas had drawn other masks than the one returned
            assert gradient == (mask.sum(0) * 2 / 4).tolist()


def moved_by_a_second_compile(mesh):
    model, batch = models.mlp(6, 7, 5), {"x": torch.randn(8, 6), "y": torch.randint(5, (8,))}
    first, reference = compiled(mesh, model, batch, forward=cross_entropy, pin={"*": Replicate()})
    optimizers = SGD(model.parameters()), SGD(reference.parameters())

    def train(step):
        oracle.assert_same_backward(step, reference, forward=cross_entropy, mesh=mesh, **batch)
        for optimizer in optimizers:
            optimizer.step()
        oracle.assert_same_state(step, reference)

    train(first)
    options = {"kwargs": oracle.own_rows(batch, mesh), "forward": cross_entropy, "mesh": mesh, "backend": "eager"}
    train(snugfit.compile(model, pin={"*": Shard(-1)}, **options))
    with torch.no_grad():
        snugfit.compile(model, **options)
    train(first)
    assert model[0].weight.placements == first.plans[-1].placements["0.weight"] == (Shard(1),)


def test_compiling_again_moves_weights_gradients_and_optimizer_state(two_ranks):
    two_ranks(moved_by_a_second_compile)


def bad_input(mesh):
    model, x = models.mlp(4, 4, 4), torch.ones(2, 4)
    model[2].weight = model[0].weight
    pins = {
        "matches no parameter": {"*.wieght": Shard(0)},
        r"0\.bias of shape \[4\] has no such dim": {"*": Shard(1)},
        "one placement for each of its 1 axes": {"*": (Shard(0), Replicate())},
        r"Shard\(dim\) or Replicate": {"*": Partial()},
        "two layouts": {"0.weight": Shard(0), "2.weight": Shard(1)},
    }
    for message, pin in pins.items():
        with pytest.raises(ValueError, match=message):
            snugfit.compile(model, (x,), mesh=mesh, pin=pin)
    with pytest.raises(snugfit.RankMismatchError, match="pin="):
        snugfit.compile(model, (x,), mesh=mesh, pin={"0.weight": Shard(mesh.get_rank())})
    with pytest.raises(ValueError, match="the process group has 2"):
        snugfit.compile(model, (x,), mesh=DeviceMesh("cpu", [0]))
    with pytest.raises(snugfit.RankMismatchError, match="their meshes"):
        snugfit.compile(model, (x,), mesh=[mesh, arranged(mesh, 1, 2)][mesh.get_rank()])
    assert not any(isinstance(parameter, DTensor) for parameter in model.parameters())


def test_a_bad_pin_or_mesh_is_refused_on_every_rank(two_ranks):
    two_ranks(bad_input)


def coupled_rows(mesh):
    def contrastive(model, x, y):
        scores = functional.normalize(model(x)) @ functional.normalize(model(y)).t()
        in_order = model(x).cumsum(0).flip(0)  # which no rule can split along the batch
        return functional.cross_entropy(scores, torch.arange(len(x))) + in_order.square().mean()

    batch = {"x": torch.randn(7, 6), "y": torch.randn(7, 6)}
    step, reference = compiled(mesh, models.mlp(6, 8, 4), batch, forward=contrastive, batch_meaning="global")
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


def rows_past_ops_without_a_rule(mesh):
    forwards = [
        lambda model, x: functional.glu(model(x)),
        lambda model, x: (
            functional.logsigmoid(model(x).transpose(0, 1).flatten(0, 1)).view(2, len(x), 6).transpose(0, 1)
        ),
        lambda model, x: model(x).softmax(0),
        lambda model, x: model(torch.stack([2 * row for row in x])),  # which fixes the sizes
    ]
    for forward in forwards:
        model, x = nn.Linear(4, 6), torch.randn(10, 2, 4)
        step, reference = compiled(mesh, model, {"x": x}, forward=forward)
        oracle.assert_close(step(**oracle.own_rows({"x": x}, mesh)), forward(reference, x).chunk(2)[mesh.get_rank()])


def test_an_output_holds_this_ranks_rows_whatever_op_made_it(two_ranks):
    two_ranks(rows_past_ops_without_a_rule)


def an_output_that_one_rank_ignores(mesh):
    model, x = nn.ModuleList([nn.Linear(4, 2), nn.Linear(4, 2)]), torch.randn(6, 4)
    model.register_buffer("expanded", torch.randn(2).expand(3, 2))
    step, reference = compiled(mesh, model, {"x": x}, forward=lambda model, x: [each(x) for each in model])
    sum(output.sum() for output in step(**oracle.own_rows({"x": x}, mesh))[: 2 - mesh.get_rank()]).backward()
    ((reference[0](x).sum() + reference[1](x[:3]).sum()) / 2).backward()
    oracle.assert_same_gradients(step, reference)


def test_all_ranks_get_the_gradients_that_any_asks_for(two_ranks):
    two_ranks(an_output_that_one_rank_ignores)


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
