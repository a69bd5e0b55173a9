"""A rank leaves a step, is slow, or is gone. The monitor's ticks are shortened, so that its minute is a second."""

import atexit
import contextlib
import copy
import ctypes
import datetime
import gc
import logging.handlers
import multiprocessing
import os
import signal
import socket
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate

import snugfit
from snugfit._torch import distributed
from snugfit.distributed import collectives, diagnosis, monitor, ranks, transport
from snugfit.distributed.shard_spec import ShardSpec
from snugfit.distributed.sharded_tensor import shard
from tests.support import forcing, models, oracle

TICK = 0.04


def loss_of(model, x):
    return model(x).square().mean()


class Job:
    """One rank's training, on a process group of its own, which a test may ruin."""

    def __init__(self, mesh):
        self.mesh, self.rank, device = mesh, mesh.get_rank(), mesh.device_type
        self.model, self.x = models.mlp(160, 160, 160, 4).to(device), torch.randn(600, 160).to(device)
        self.reference, self.own = copy.deepcopy(self.model), self.x.chunk(mesh.size())[self.rank]
        with forcing.data_parallel():
            options = {"forward": loss_of, "mesh": mesh, "backend": "eager", "pin": {"*": Replicate()}}
            self.step = snugfit.compile(self.model, (self.own,), **options)
        self.log = logging.handlers.BufferingHandler(100)
        logging.getLogger("snugfit").addHandler(self.log)

    def train(self):
        self.step(self.own).backward()

    def train_like_eager(self):
        self.model.zero_grad()
        self.reference.zero_grad()
        oracle.assert_same_backward(self.step, self.reference, forward=loss_of, mesh=self.mesh, x=self.x)

    def notices(self):
        return " ".join(record.getMessage() for record in self.log.buffer)


def _rank(scenario, args, rank, size, device, port, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    monitor.TICK = TICK
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"tcp://127.0.0.1:{port}", world_size=size, rank=rank)
    job = Job(init_device_mesh(device, (size,)))
    try:
        job.train()
        pipe.send(scenario(job, *args))
    except snugfit.SnugfitError as error:
        pipe.send(f"{type(error).__name__}: {error} {job.notices()}")
    finally:  # as at the end of a script, which a forked process skips. None of it may wait for a lost rank
        atexit._run_exitfuncs()
        dist.destroy_process_group()
        del job
        gc.collect()


def outcomes(scenario, *args, size=2, device="cpu", lost=None):
    """What each rank but the lost one returns or raises. Those must then exit by themselves."""
    if device == "cuda" and torch.cuda.device_count() < size:
        pytest.skip("needs a GPU for each rank")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.warm"])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    pipes = [context.Pipe() for _ in range(size)]
    processes = [
        context.Process(target=_rank, args=(scenario, args, rank, size, device, port, pipes[rank][1]))
        for rank in range(size)
    ]
    try:
        for process in processes:
            process.start()
        survivors = [rank for rank in range(size) if rank != lost]
        for rank in survivors:
            processes[rank].join(120)
        assert [processes[rank].exitcode for rank in survivors] == [0] * len(survivors)
        return [pipes[rank][0].recv() for rank in survivors]
    finally:
        for process in processes:
            process.kill()
            process.join()


def raising(*_args, **_kwargs):
    raise torch.OutOfMemoryError


def leave(job, how):
    with contextlib.ExitStack() as stack, pytest.raises(torch.OutOfMemoryError):
        if how == "forward":
            stack.enter_context(mock.patch.object(collectives.Collectives, "all_reduce", raising))
        else:
            weight = job.model[{"first hook": -1, "last hook": 0}[how]].weight
            stack.enter_context(weight.register_post_accumulate_grad_hook(raising))
        job.train()


def one_leaves_and_goes_on(job, how):
    leave(job, how) if job.rank else job.train()
    job.train()


@pytest.mark.parametrize("how", ["forward", "first hook", "last hook"])
@pytest.mark.slow
def test_a_rank_that_leaves_a_step_early_is_an_error_on_all(how):
    for outcome in outcomes(one_leaves_and_goes_on, how):
        assert outcome.startswith("RankMismatchError: rank 1 left a step early")


def all_leave_alike(job):
    for how in ("forward", "first hook", "last hook"):
        leave(job, how)
        job.train_like_eager()
    some = [job.model[-1].weight]
    job.step(job.own).backward(inputs=some)
    torch.autograd.grad(job.step(job.own), some)
    with pytest.raises(snugfit.RankMismatchError, match="different weights"):
        job.step(job.own).backward(inputs=some if job.rank else None)
    job.train_like_eager()
    return "trained"


def test_ranks_that_all_leave_at_one_point_go_on():
    assert outcomes(all_leave_alike) == ["trained"] * 2


def dawdle(job):
    """For longer than a silent rank is borne with, and than the group's default timeout is made to be."""
    seconds = 1.5 * diagnosis.PATIENCE * TICK
    job.step._dispatcher.ranks._default_timeout = timeout = datetime.timedelta(seconds=seconds / 2)
    group = dist.new_group()
    dist.group.WORLD.set_timeout(timeout)
    if job.rank == 0:
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)  # begun, and not waited for
        ctypes.PyDLL(None).usleep(int(seconds * 1e6))  # which holds the GIL, as a library that saves may
    job.train_like_eager()
    dist.all_reduce(torch.ones(1), group=group) if job.rank else work.wait()
    return job.notices()


def test_a_slow_rank_is_named_and_waited_for():
    slow, waiting = outcomes(dawdle)
    assert "rank 1 has waited 1 s for rank 0" in waiting
    assert not slow


def disappear(job, rank, how, when="between steps"):
    def go(*_):
        if how == "exit":
            sys.exit()
        time.sleep(0.002)
        os.kill(os.getpid(), how)

    if job.rank == rank and when == "between steps":
        go()
    finish = transport.Transfer.finish

    def finish_or_go(transfer):
        is_large = any(each.reduced and each.result.nbytes > 1 << 16 for each in transfer._exchanges)
        go() if job.rank == rank and is_large else finish(transfer)

    with mock.patch.object(transport.Transfer, "finish", finish_or_go):
        job.train()
        job.train()


@pytest.mark.parametrize(
    ("size", "rank", "how", "when"),
    [
        (2, 1, "exit", "between steps"),
        (3, 0, signal.SIGSTOP, "between steps"),  # with the store, which it hosts
        (3, 1, signal.SIGSTOP, "in a sum"),
        (3, 2, signal.SIGKILL, "in a sum"),
    ],
)
def test_a_rank_that_is_gone_is_named_in_an_error(size, rank, how, when):
    for outcome in outcomes(disappear, rank, how, when, size=size, lost=rank):
        assert outcome.startswith("RankLostError")
        assert f"lost contact with rank {rank}, which has {'exited' if how == 'exit' else 'died, is frozen'}" in outcome


def go_on_to_a_collective(job, is_async):
    if job.rank == 0:
        job.train() if is_async else shard(job.x, ShardSpec(job.mesh, (0,))).full_tensor()
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.ones(1), async_op=True).wait() if is_async else dist.barrier()
    return "woken"


@pytest.mark.parametrize("is_async", [False, True])
def test_a_rank_that_waits_in_a_collective_of_its_own_is_an_error(is_async):
    waiting, other = outcomes(go_on_to_a_collective, is_async)
    assert waiting.startswith("RankMismatchError: rank 0 waits for rank 1")
    assert f"{'an asynchronous collective' if is_async else 'in torch.distributed.barrier'} at {__file__}" in waiting
    assert other == "woken"


@pytest.mark.gpu
@pytest.mark.slow
def test_on_nccl_a_rank_that_leaves_early_is_an_error_and_no_watchdog_ends_the_process():
    for outcome in outcomes(one_leaves_and_goes_on, "forward", device="cuda"):
        assert outcome.startswith("RankMismatchError: rank 1 left")


@pytest.mark.gpu
@pytest.mark.slow
def test_on_nccl_a_frozen_rank_is_an_error_and_no_watchdog_ends_the_process():
    (outcome,) = outcomes(disappear, 1, signal.SIGSTOP, device="cuda", lost=1)
    assert outcome.startswith("RankLostError: rank 0 has lost contact with rank 1")


@pytest.mark.gpu
@pytest.mark.slow
def test_on_nccl_ranks_that_all_leave_at_one_point_go_on():
    assert outcomes(all_leave_alike, device="cuda") == ["trained"] * 2


def timeouts_seen(job):
    device, seen, stacked = job.own.device, [], ranks.Ranks.stacked

    def noting(*args):
        seen.append(distributed.timeout(dist.group.WORLD, device))
        return stacked(*args)

    with mock.patch.object(ranks.Ranks, "stacked", noting):
        job.train()
    return min(seen), distributed.timeout(dist.group.WORLD, device)


@pytest.mark.gpu
def test_nccls_ten_minutes_do_not_apply_to_the_wait_for_a_slow_rank():
    assert outcomes(timeouts_seen, device="cuda") == [(datetime.timedelta(days=1), datetime.timedelta(minutes=10))] * 2


def exchange_after_the_first_timeout(mesh):
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    group.set_timeout(datetime.timedelta(minutes=10))
    time.sleep(2.5 * mesh.get_rank())
    return transport.all_gathered(torch.tensor([[mesh.get_rank()]]), group, ranks.Ranks(mesh).detector).tolist()


def test_a_lifted_timeout_holds_for_gloos_messages_too(two_ranks):
    assert two_ranks(exchange_after_the_first_timeout) == [[[0], [1]]] * 2
