"""Eager PyTorch is the oracle, and the allocator's own log is the meter."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

import snugfit
from snugfit import compiler
from snugfit._torch import local_shard
from snugfit.cost import meter
from snugfit.ir.edit import copied
from snugfit.spaces.home import is_offloaded

AMPLE = "4GiB"


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def minimum(model, *args, **options):
    with pytest.raises(snugfit.BudgetError) as refusal:
        snugfit.compile(model, *args, memory=1, **options)
    return refusal.value.minimum


def compile_tight(model, *args, **options):
    return snugfit.compile(model, *args, memory=minimum(model, *args, **options), **options)


def budgets(model, *args, count, **options):
    """From the smallest budget to the peak of the fastest plan."""
    low = minimum(model, *args, **options)
    high = snugfit.compile(model, *args, memory=AMPLE, **options).plan.peak_memory
    return [low + (max(high, low) - low) * index // (count - 1) for index in range(count)]


def capturing_once():
    """A context in which one unchanged model is captured once for each tape, since that is most of a test's time."""
    capture, known = compiler.capture, {}

    def remembered(request, decompositions):
        key = request.tape.outline, request.tape.numbers, tuple(request.earlier), tuple(request.larger_sizes.items())
        if key not in known:
            known[key] = capture(request, decompositions)
        found = known[key]
        return replace(found, step=replace(found.step, graph=copied(found.step.graph)[0]))

    return mock.patch.object(compiler, "capture", remembered)


@torch.no_grad()
def load_whole(model, state):
    for name, tensor in model.state_dict().items():
        if hasattr(tensor, "placements"):
            from torch.distributed.tensor import distribute_tensor

            tensor.copy_(distribute_tensor(state[name], tensor.device_mesh, tensor.placements, src_data_rank=None))
        else:
            tensor.copy_(state[name])


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def own_rows(batch, mesh):
    if mesh is None:
        return batch
    return {name: value.tensor_split(mesh.size())[mesh.get_rank()] for name, value in batch.items()}


def assert_close(actual, expected, name="value", tolerance=1e-4):
    """Equal up to the order of sums, which shows as an error relative to the tensor's largest entries."""
    scale = expected.abs().max().item() if expected.numel() and expected.is_floating_point() else 0
    message = f"{name}: {{}}".format
    torch.testing.assert_close(whole(actual), expected, rtol=0, atol=tolerance * scale + 1e-6, msg=message)


def assert_same_gradients(model, reference, tolerance=1e-4):
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            assert_close(ours.grad, theirs.grad, f"gradient of {name}", tolerance)


def assert_same_state(model, reference, tolerance=1e-4):
    for (name, ours), theirs in zip(model.state_dict().items(), reference.state_dict().values(), strict=True):
        assert_close(ours, theirs, name, tolerance)


def assert_same_backward(step, reference, *args, forward=None, mesh=None, seed=7, tolerance=1e-4, **batch):
    """Run forward and backward on both from one seed, and compare the loss and the gradients so far."""
    seed_all(seed)
    expected = forward(reference, *args, **batch) if forward else reference(*args, **batch)
    expected.backward()
    seed_all(seed)
    loss = step(*args, **own_rows(batch, mesh))
    loss.backward()
    assert_close(loss, expected, "loss", tolerance)
    assert_same_gradients(step, reference, tolerance)


def assert_same_training(step, reference, batches, forward, make_optimizer, mesh=None):
    optimizers = make_optimizer(step.parameters()), make_optimizer(reference.parameters())
    for seed, batch in enumerate(batches, start=7):
        assert_same_backward(step, reference, forward=forward, mesh=mesh, seed=seed, **batch)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_same_state(step, reference)


def smallest_train_step(model, optimizer, *args, **options):
    with pytest.raises(snugfit.BudgetError) as refusal:
        snugfit.train_step(model, optimizer, *args, memory=1, **options)
    return snugfit.train_step(model, optimizer, *args, memory=refusal.value.minimum, **options)


def eager_step(model, optimizers, forward, batch, max_norm=None):
    """The loss, and the norm if it clips."""
    loss = forward(model, **batch)
    loss.backward()
    norm = max_norm and torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach(), norm


def assert_same_steps(train, model, reference, optimizer, batches, forward, max_norm=None, mesh=None, tolerance=1e-4):
    """`optimizer` is the reference's."""
    for seed, batch in enumerate(batches, start=7):
        seed_all(seed)
        loss, norm = eager_step(reference, optimizer, forward, batch, max_norm)
        seed_all(seed)
        assert_close(train(**own_rows(batch, mesh)), loss, "loss", tolerance)
        if max_norm:
            assert_close(train.grad_norm, norm, "norm", tolerance)
        assert all(weight.grad is None for weight in model.parameters())
        assert_same_state(model, reference, tolerance)


def measured_peak_of_steps(train, model, optimizer, batch):
    """As `measured_peak`, for a whole training step. The optimizer loses its state."""
    optimizer.state.clear()
    return resident_bytes(model, batch) + meter.rise(lambda: [train(**batch).item() for _ in range(2)])


def measured_peak(step, make_optimizer, batch, micro_batches=1):
    """Tensor memory over two steps from a new optimizer on, counted byte by byte."""

    def train():
        optimizer = make_optimizer(step.parameters())
        for _ in range(2):
            for _ in range(micro_batches):
                step(**batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    step.zero_grad()
    return resident_bytes(step, batch) + meter.rise(train)


def measured_peak_on_random_paths(step, make_optimizer, batch, micro_batches=1):
    """For a model whose draws choose its ops. The same calls are made beforehand, so that no planning is measured."""
    seed_all(0)
    for _ in range(2 * micro_batches):
        step(**batch).backward()
    seed_all(0)
    return measured_peak(step, make_optimizer, batch, micro_batches)


def resident_bytes(model, batch):
    tensors = [*model.parameters(), *model.buffers(), *batch.values()]
    return sum(shard.nbytes for shard in map(local_shard, tensors) if not is_offloaded(shard))
