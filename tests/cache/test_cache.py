"""A plan from the disk cache is the one that the compiler would make, and a bad entry only costs a compilation."""

import contextlib
import copy
import functools
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import snugfit
from snugfit import compiler
from snugfit.cache import codec
from snugfit.capture.tape.signatures import Inference
from tests.support import models, oracle
from tests.support.zoo import SGD, ZOO


def caching_in(folder, size="1GiB"):
    return mock.patch.dict(os.environ, SNUGFIT_CACHE_DIR=str(folder), SNUGFIT_CACHE_SIZE=size)


@pytest.fixture(autouse=True)
def folder(tmp_path, request):
    """Ranks turn the cache on for themselves. They would inherit it for good, if they were started meanwhile."""
    with contextlib.nullcontext() if "two_ranks" in request.fixturenames else caching_in(tmp_path):
        yield tmp_path


@contextlib.contextmanager
def compilations():
    with mock.patch.object(compiler, "compile_step", wraps=compiler.compile_step) as counted:
        yield counted


def squares(model, x):
    return model(x).square().mean()


def small(width=8, rows=6, forward=squares, **options):
    options = {"forward": forward, "optimizer": SGD, "backend": "eager"} | options
    return snugfit.compile(models.mlp(4, width, 4), (torch.randn(rows, 4),), **options)


def start_twice(mesh, name, folder, device="cpu", backend="eager"):
    entry = ZOO[name]
    batches = [{key: each.to(device) for key, each in entry.batch(*shape).items()} for shape in ((4, 12), (2, 9))]
    model, example = (
        entry.model(dropout=mesh is None and backend == "eager").to(device),
        oracle.own_rows(batches[0], mesh),
    )
    reference, options = (
        copy.deepcopy(model),
        {"forward": entry.loss, "optimizer": SGD, "backend": backend, "mesh": mesh},
    )
    with caching_in(folder), compilations() as counted:
        cold = snugfit.compile(copy.deepcopy(model), (), example, memory="1GiB", **options)
        warm = snugfit.compile(model, (), example, memory="1GiB", **options)
        oracle.assert_same_training(warm, reference, batches, entry.loss, SGD, mesh)
    assert counted.call_count == 1
    assert (warm.plan, warm.plan.code, warm.plan.anatomy) == (cold.plan, cold.plan.code, cold.plan.anatomy)
    assert str(warm.plan) == str(cold.plan)


@pytest.mark.parametrize("name", ["gpt2", "in-place"])
def test_a_warm_start_compiles_nothing_and_trains_like_eager(name, folder):
    start_twice(None, name, folder)


@pytest.mark.gpu
def test_so_it_does_on_a_gpu(folder):
    start_twice(None, "in-place", folder, "cuda")


def start_with_one_rank_cold(mesh, folder):
    start_twice(mesh, "called-twice", folder / "shared")
    for name in ("first", "first" if mesh.get_rank() else "empty", "first"):
        with caching_in(folder / name), compilations() as counted:
            small(mesh=mesh)(torch.randn(6, 4)).backward()
        yield counted.call_count


def listed(mesh, function, *args):
    return list(function(mesh, *args))


@pytest.mark.slow
def test_ranks_use_the_cache_only_if_all_have_the_plan(two_ranks, folder):
    assert two_ranks(listed, start_with_one_rank_cold, folder) == [[1, 1, 0]] * 2


def test_a_warm_plan_keeps_its_formulas_for_new_lengths_and_numbers():
    def train(model, rates):
        step = snugfit.compile(model, (torch.randn(8, 4), 0.1), forward=forward, backend="eager")
        for rows, rate in rates:
            oracle.assert_same_backward(step, reference, torch.randn(rows, 4), rate, forward=forward)
        return step

    def forward(model, x, rate):
        return F.dropout(model(x), rate).square().mean()

    train(copy.deepcopy(reference := nn.Linear(4, 4)), [(8, 0.2)])
    reference.zero_grad()
    with compilations() as counted:
        step = train(copy.deepcopy(reference), [(8, 0.2), (8, 0.3)])
        with mock.patch.object(Inference, "signature", side_effect=AssertionError):
            step(torch.randn(5, 4), 0.1)
    assert (counted.call_count, len(step.plans)) == (0, 2)


CHANGES = {
    "a width": lambda: small(width=16),
    "the rows": lambda: small(rows=7),
    "a number in forward": lambda: small(forward=lambda model, x: model(x).pow(3).mean()),
    "the budget": lambda: small(memory="1MiB"),
    "the optimizer's options": lambda: small(optimizer=functools.partial(torch.optim.SGD, lr=0.1)),
    "an optimizer from a function": lambda: small(optimizer=lambda weights: torch.optim.Adam(weights)),
    "the back end": lambda: small(backend="inductor"),
    "autocast": torch.autocast("cpu")(small),
    "gradients off": torch.no_grad()(small),
    "a flag of torch": torch.backends.mkldnn.flags(False, None, None, None)(small),
}


@pytest.mark.parametrize("change", CHANGES)
def test_whatever_a_plan_depends_on_is_in_its_key(change):
    small()
    with compilations() as counted:
        CHANGES[change]()
        assert counted.call_count == 1
        small()
        assert counted.call_count == 1


def test_a_live_optimizer_is_known_by_what_it_keeps():
    def start(make):
        model = nn.Linear(4, 4)
        snugfit.compile(model, (torch.ones(2, 4),), optimizer=make(model.parameters()), backend="eager")
        return counted.call_count

    with compilations() as counted:
        assert [start(make) for make in (torch.optim.Adam, torch.optim.Adam, torch.optim.SGD)] == [1, 1, 2]


def test_a_custom_op_is_never_cached(folder):
    @torch.library.custom_op("cache_test::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    doubled.register_fake(torch.empty_like)
    small(forward=lambda model, x: model(doubled(x)).sum())
    assert not list(folder.iterdir())


def test_the_users_code_inside_torchs_own_is_never_cached(folder):
    def attend(model, x):
        return model(x, x, x, need_weights=False)[0].sum()

    def start():
        model, x = nn.MultiheadAttention(4, 2), torch.randn(3, 4)
        step = snugfit.compile(model, (x,), forward=attend, backend="eager")
        oracle.assert_same_backward(step, copy.deepcopy(model), x, forward=attend)

    start()
    with mock.patch.object(F, "scaled_dot_product_attention", lambda query, key, value, *_: query * key + value):
        start()
    activation = torch.overrides.wrap_torch_function(lambda x: (x,))(lambda x: x.sin())
    small(forward=lambda model, x: activation(model(x)).sum())
    assert len(list(folder.iterdir())) == 1


def test_an_optimizer_under_one_of_torchs_decorators_is_known_by_what_it_keeps():
    makers = [torch.no_grad()(lambda weights, kind=kind: kind(weights)) for kind in (torch.optim.SGD, torch.optim.Adam)]
    lean, heavy = (small(optimizer=make).plan.peak_memory for make in makers)
    assert lean < heavy


def test_a_plan_is_reused_only_where_it_fits_and_is_still_the_fastest():
    def start(usable):
        with mock.patch("snugfit.options._usable", return_value=usable):
            step = small(width=512, rows=512)
        assert step.plan.peak_memory <= step.plan.budget == usable
        return step.plan

    with compilations() as counted:
        ample = start(1 << 30)
        assert start(1 << 32).code == ample.code
        assert counted.call_count == 1
        tight = start(ample.peak_memory // 2)
        assert start(ample.peak_memory // 2 + 100).code == tight.code != ample.code
        assert counted.call_count == 2
        assert start(1 << 30).code == ample.code


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data.replace(b"aten.mm", b"aten.mv"), lambda _: b""]
)
def test_a_damaged_entry_is_made_again(damage, folder):
    small()
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    with compilations() as counted:
        small(), small()
    assert counted.call_count == 1


def test_the_least_recently_used_entries_go_and_other_files_stay(folder):
    (folder / "plan-notes.json").write_text("mine" * 100_000)
    small(width=8)
    (first,) = folder.glob("plan-????????????????????????????????.json")
    with caching_in(folder, f"{int(2.5 * first.stat().st_size)}B"), compilations() as counted:
        for width in (9, 8, 10, 8):
            small(width=width)
        assert counted.call_count == 2
    assert len(list(folder.iterdir())) == 3
    assert (folder / "plan-notes.json").exists()


def test_a_folder_that_cannot_be_written_only_costs_time(folder):
    (folder / "file").touch()
    with caching_in(folder / "file"):
        small()(torch.randn(6, 4)).backward()


def compete(mesh, folder):
    """Each rank is a job of its own."""
    with caching_in(folder, "40KiB"):
        for width in (8, 9, 8, 10, 11, 9, 8):
            model, x = models.mlp(4, width, 4), torch.randn(6, 4)
            step = snugfit.compile(model, (x,), forward=squares, backend="eager")
            oracle.assert_same_backward(step, copy.deepcopy(model), x, forward=squares)


def test_two_jobs_write_and_evict_in_one_folder(two_ranks, folder):
    two_ranks(compete, folder)
    assert 0 < sum(path.stat().st_size for path in folder.iterdir()) <= 40 << 10


def test_decoding_builds_nothing_but_data():
    for kind in ("os.system", "snugfit.storage.writing.write_whole", "snugfit.cache.store.PlanStore"):
        with pytest.raises((TypeError, KeyError)):
            codec.decode([[kind, "x"]], ())
    with pytest.raises(TypeError, match="not data"):
        codec.encode([print], ())


NEW_PROCESS = """
import sys, torch, snugfit
model, x = torch.nn.Linear(64, 256, device=sys.argv[1]), torch.randn(256, 64, device=sys.argv[1])
forward = lambda model, x: model(x).tanh().square().mean()
step = snugfit.compile(model, (x,), forward=forward, memory="1GiB")
for rows in (256, 200):
    losses = step(x[:rows]), forward(model, x[:rows])
    torch.testing.assert_close(*(torch.autograd.grad(loss, model.weight) for loss in losses))
with torch.no_grad():  # a second plan, whose key must not depend on whether the first was compiled here
    step(x)
assert "fused" in step.plan.code
print(*(name for name in ("snugfit.compiler", "torch._inductor.compile_fx") if name in sys.modules))
"""


def imported_by_a_new_process(device):
    with mock.patch.dict(os.environ, SNUGFIT_CALIBRATE="0"):
        ran = subprocess.run([sys.executable, "-c", NEW_PROCESS, device], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.split()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.real_gpu])])
def test_a_new_process_runs_cached_kernels_without_either_compiler(device):
    assert "snugfit.compiler" in imported_by_a_new_process(device)
    assert imported_by_a_new_process(device) == []
