"""For the tests of offloading."""

import contextlib
import copy
import functools
import gc
import os
from pathlib import Path

import torch

import snugfit
from snugfit.spaces.host import HostExtent
from tests.support import oracle
from tests.support.forcing import offloading, small_weights_in_pieces
from tests.support.models import TinyWords, next_word_loss, word_batches

DISK = "/var/tmp"  # /tmp is often a tmpfs
SGD = functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9)
ADAMW = functools.partial(torch.optim.AdamW, lr=1e-2, eps=1e-2)  # with a smaller one it would amplify rounding errors
ALL = ("activation", "gradient", "state", "weight")


def under_autocast(model, **batch):
    with torch.autocast(batch["words"].device.type, torch.bfloat16):
        return next_word_loss(model, **batch)


@contextlib.contextmanager
def all_offloaded(kinds=ALL, tier="offloading usual weights"):
    with offloading(*kinds, tier=tier), small_weights_in_pieces():
        yield


class Pair:
    """A step that offloads all that it can, and an eager twin. Later plans do so too, inside its context."""

    def __init__(
        self, folder, model=None, forward=next_word_loss, make=SGD, batches=None, reference=None, kinds=ALL, **options
    ):
        self.model, self.batches, self.forward = model or TinyWords(), batches or word_batches(), forward
        self.reference, self.mesh = reference or copy.deepcopy(self.model), options.get("mesh")
        self.ours, self.theirs = make(self.model.parameters()), make(self.reference.parameters())
        forced = functools.partial(all_offloaded, kinds, *[options.pop("tier")] if "tier" in options else ())
        self.max_norm = options.get("max_grad_norm")
        self._forced, example = forced(), oracle.own_rows(self.batches[0], self.mesh)
        options = {"forward": forward, "backend": "eager", "offload": folder, "memory": oracle.AMPLE} | options
        with forced():
            self.train = snugfit.train_step(self.model, self.ours, (), example, **options)

    def __enter__(self):
        self._forced.__enter__()
        return self

    def __exit__(self, *error):
        self._forced.__exit__(*error)

    def assert_same_steps(self, tolerance=1e-4):
        given = self.train, self.model, self.reference, self.theirs, self.batches, self.forward
        oracle.assert_same_steps(*given, self.max_norm, self.mesh, tolerance)


def scratch_files(folder):
    """They have no names, and so are found through this process's descriptors. A mapping has one of its own."""
    found = {}
    for link in list(Path("/proc/self/fd").iterdir()):
        if link.exists() and os.readlink(link).startswith(f"{folder}/") and not link.stat().st_nlink:
            found.setdefault(link.stat().st_ino, link)
    return list(found.values())


def assert_within_its_spaces(plan, folder):
    assert sum(each.stat().st_size for each in scratch_files(folder)) <= plan.disk_bytes
    if torch.cuda.is_available():
        gc.collect()
        assert sum(each.nbytes for each in gc.get_objects() if type(each) is HostExtent) <= plan.host_memory
