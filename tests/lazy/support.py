"""Runs one constructor eagerly and lazily from the same seed, and compares the bits."""

import torch

from snugfit.lazy import LazyInitContext, build, is_lazy


def eagerly(construct, seed=0):
    torch.manual_seed(seed)
    return construct()


def lazily(construct, seed=0, rng="eager"):
    torch.manual_seed(seed)
    with LazyInitContext(rng):
        return construct()


def tensors_of(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def description(tensor):
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tensor.shape, strides, tensor.dtype, tensor.device, tensor.requires_grad, tensor.nbytes


def assert_same_bits(actual, expected, name="value"):
    assert not is_lazy(actual), name
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=f"{name}: {{}}".format)


def assert_same_model(model, reference):
    """Equal values, classes, layouts and ties."""
    ours, theirs = tensors_of(model), tensors_of(reference)
    assert list(ours) == list(theirs)
    for name, tensor in ours.items():
        assert (type(tensor), description(tensor)) == (type(theirs[name]), description(theirs[name])), name
        assert_same_bits(tensor, theirs[name], name)
    assert list(dict(model.named_parameters())) == list(dict(reference.named_parameters()))


def share(rank, ranks):
    """The rows that `torch.chunk` gives a rank."""

    def rows(tensor):
        count = -(-tensor.shape[0] // ranks) if tensor.ndim else 0
        return slice(rank * count, (rank + 1) * count) if tensor.ndim else None

    return rows


def assert_shards_match(model, reference, ranks, origin=None):
    ours, theirs = tensors_of(model), tensors_of(reference)
    names = {id(tensor): name for name, tensor in ours.items()}
    for rank in range(ranks):
        rows, seen = share(rank, ranks), []
        for tensor, value in build(ours.values(), rows, origin):
            name = names[id(tensor)]
            assert_same_bits(value, theirs[name][rows(tensor)] if tensor.ndim else theirs[name], name)
            assert value.untyped_storage().nbytes() == value.nbytes, name
            seen.append(id(tensor))
        assert sorted(seen) == sorted(names)
