"""A rehearsal leaves no trace of its own, and leaves what other threads did."""

import collections
import contextlib
import cProfile
import dataclasses
import functools
import gc
import itertools
import logging
import queue
import random
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from snugfit.capture.rehearsal import undone

STEPS = 0
HISTORY = []


class Counting(nn.Module):
    instances_called = 0

    def __init__(self, **attributes):
        super().__init__()
        self.calls = 0
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)
        self.register_buffer("mean", torch.zeros(2))
        vars(self).update(attributes)

    def forward(self):
        self.calls += 1


@dataclasses.dataclass(slots=True)
class Slotted:
    value: int = 0


class Worker:
    """A thread that is alive before the rehearsal, and calls a function whenever it is told to."""

    def __init__(self, function):
        self._requests, self._replies = queue.Queue(), queue.Queue()
        self._thread = threading.Thread(target=self._serve, args=(function,))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._requests.put(False)
        self._thread.join()

    def once(self):
        self._requests.put(True)
        return self._replies.get(timeout=30)

    def _serve(self, function):
        while self._requests.get():
            self._replies.put(function())


@contextlib.contextmanager
def repeating(function):
    """Another thread calls it without pause."""

    def loop():
        while not done.is_set():
            function()

    done, thread = threading.Event(), threading.Thread(target=loop)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.fixture(params=["alone", "beside an idle thread"])
def company(request):
    with contextlib.nullcontext() if request.param == "alone" else Worker(int):
        yield


def test_attributes_and_registries_are_put_back_after_an_exception(company):
    model = Counting()
    mean, attributes = model.mean, dict(vars(model))
    with pytest.raises(ZeroDivisionError), undone(model) as rehearsal:
        assert rehearsal.changed() is None
        model()
        assert rehearsal.changed() == "Counting.calls"
        model.mean = torch.ones(2)
        model.register_buffer("cache", torch.ones(2), persistent=False)
        model.register_forward_hook(print)
        model.fresh = 1
        model.second.eval()
        del model.first
        raise ZeroDivisionError
    assert vars(model) == attributes and model.mean is mean and model.second.training
    assert list(model._modules) == ["first", "second"] and list(model._buffers) == ["mean"]
    assert not model._forward_hooks and not model._non_persistent_buffers_set


def test_a_rebound_buffer_is_named_as_an_attribute():
    model = Counting()
    with undone(model) as rehearsal:
        model.mean = torch.ones(2)
        assert rehearsal.changed() == "Counting.mean"


def test_globals_cells_classes_and_hooks_are_put_back(company):
    model, slotted, seen, total = Counting(), Slotted(), {}, 0

    def hook(module, inputs, output, memory=[]):  # noqa: B006
        seen["output"] = output
        memory.append(output)

    def forward():
        global STEPS
        nonlocal total
        STEPS += 1
        total += 1
        slotted.value += 1
        HISTORY.append(model.first(torch.ones(2)))
        Counting.instances_called += 1
        Counting.fresh = forward.fresh = True

    model.first.register_forward_hook(hook)
    with undone(model, forward):
        forward()
    assert (STEPS, total, slotted.value, Counting.instances_called) == (0, 0, 0, 0)
    assert not (HISTORY or seen or hook.__defaults__[0] or hasattr(Counting, "fresh") or vars(forward))


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize(
    ("make", "change"),
    [
        (list, lambda items: items.__setitem__(1, None)),
        (set, set.pop),
        (collections.deque, collections.deque.rotate),
        (dict.fromkeys, lambda items: items.pop(0)),
        (collections.OrderedDict.fromkeys, lambda items: items.move_to_end(0)),
        (collections.Counter, lambda items: items.update([1, -1])),
    ],
)
def test_containers_of_any_size_are_put_back(make, change, size):
    model = Counting(items=make(range(size)))
    with undone(model) as rehearsal:
        change(model.items)
        assert rehearsal.changed().startswith("Counting.items")
    assert model.items == make(range(size))
    assert isinstance(model.items, set) or list(model.items) == list(range(size))


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda: random.Random(0), lambda it: it.gauss(0, 1)),
        (lambda: np.random.default_rng(0), lambda it: it.random()),
        (lambda: np.random.RandomState(0), lambda it: it.randn()),
        (lambda: torch.Generator().manual_seed(0), lambda it: torch.rand((), generator=it).item()),
        (lambda: np.zeros(3), lambda it: np.add(it, 1, out=it).sum()),
        (lambda: iter([1, 2, 3, 4, 5, 6, 7]), next),
        (lambda: reversed([1, 2, 3, 4, 5, 6, 7]), next),
        (lambda: iter(range(3, 30, 2)), next),
        (lambda: itertools.count(0.5, 2), next),
        (lambda: itertools.cycle([1, 2, 3]), next),
    ],
)
@pytest.mark.parametrize("uses_before", [0, 4])
def test_generators_arrays_and_iterators_go_on_as_if_unused(make, use, uses_before, company):
    model, untouched = Counting(source=make()), make()
    if isinstance(untouched, itertools.cycle) and sys.version_info >= (3, 14):
        pytest.skip("a cycle does not show its position")
    for _ in range(uses_before):
        use(model.source), use(untouched)
    with undone(model) as rehearsal:
        assert rehearsal.changed() is None
        use(model.source)
        assert rehearsal.changed() == "Counting.source"
    assert [use(model.source) for _ in range(3)] == [use(untouched) for _ in range(3)]


def test_an_exhausted_iterator_is_replaced():
    model = Counting(source=iter([1, 2]))
    with undone(model):
        assert list(model.source) == [1, 2]
    assert list(model.source) == [1, 2]


def test_a_generator_function_is_noticed():
    model = Counting(source=(each for each in range(5)))
    next(model.source)
    with undone(model) as rehearsal:
        assert rehearsal.changed() is None
        next(model.source)
        assert rehearsal.changed() == "Counting.source"


def test_nothing_made_in_the_run_is_kept(company):
    class Caching(Counting):
        @functools.lru_cache  # noqa: B019
        def table(self, size):
            return torch.ones(size)

    model = Caching(log=[])
    with undone(model) as rehearsal:
        model.log.append(model.table(3))
        made = weakref.ref(model.table(3))
        assert rehearsal.changed() == "Caching.log"
    assert made() is None
    assert rehearsal.changed() == "Caching.log"


def test_library_internals_are_left_alone(capsys):
    class Handler(logging.Handler):
        def emit(self, record):
            self.last = record.msg

    logger, handler = logging.Logger("rehearsed"), Handler()
    logger.addHandler(handler)
    model = Counting(logger=logger, handler=handler, queue=queue.Queue(), lock=threading.Lock(), capsys=capsys)
    with undone(model, sys.stdout) as rehearsal:
        logger.warning("logged")
        model.queue.put(1)
        model.lock.acquire()
        print("printed")
        assert capsys.readouterr().out == "printed\n"
        assert rehearsal.changed() is None
    assert handler.last == "logged" and model.queue.get_nowait() == 1 and model.lock.locked()


def test_a_large_transformer_is_quick_and_shows_no_change():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 16}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=32, **sizes))
    assert len(list(model.modules())) > 400
    tokens = torch.zeros(1, 4, dtype=torch.long)
    gc.collect()
    start = time.process_time()
    with undone(model, (tokens,)) as rehearsal:
        model(tokens, labels=tokens)
        assert rehearsal.changed() is None
    assert time.process_time() - start < 3


@pytest.mark.parametrize("shape", [(200_000,), (500, 400), (60, 60, 60)])
def test_the_rows_of_a_dataset_are_not_looked_into(shape):
    looked_at = []

    class Row:
        def __getattribute__(self, name):
            looked_at.append(name)
            return object.__getattribute__(self, name)

    def rows(length, *rest):
        return [rows(*rest) if rest else Row() for _ in range(length)]

    model = Counting(dataset=rows(*shape))
    with undone(model):
        model.dataset.pop()
    assert len(model.dataset) == shape[0] and not looked_at


def test_what_only_another_thread_changes_stays():
    model = Counting(log=[], loaded=0, stats={"ours": 0, "theirs": 0}, rng=random.Random(0))

    def load():
        model.log.append(model.rng.random())
        model.loaded += 1
        model.stats["theirs"] += 1

    def forward():
        model()
        model.stats["ours"] += 1
        return model.log[-1] + model.loaded + model.stats["theirs"]

    with Worker(load) as worker, undone(model, forward) as rehearsal:
        worker.once()
        assert rehearsal.changed() is None
        forward()
    load()
    twin = random.Random(0)
    assert model.log == [twin.random(), twin.random()]
    assert (model.calls, model.loaded, model.stats) == (0, 2, {"ours": 0, "theirs": 2})


def test_a_thread_that_starts_and_ends_meanwhile_keeps_its_changes():
    model = Counting(log=[])
    with undone(model) as rehearsal:
        thread = threading.Thread(target=lambda: model.log.append("theirs"))
        thread.start()
        thread.join()
        assert rehearsal.changed() is None
    assert model.log == ["theirs"]


def test_only_our_items_leave_a_list_that_both_append_to():
    model = Counting(log=["old"])
    with Worker(lambda: model.log.append("theirs")) as worker, undone(model):
        worker.once()
        model.log.append("ours")
        worker.once()
    assert model.log == ["old", "theirs", "theirs"]


def test_an_object_that_owns_a_thread_is_put_back():
    class Trainer:
        def __init__(self):
            self.steps, self.saver = 0, threading.Thread()

        def forward(self):
            self.steps += 1

    trainer = Trainer()
    with undone(trainer.forward):
        trainer.forward()
    assert trainer.steps == 0


imported_draw = np.random.standard_normal
DRAWS = {
    "random": ("random's generator", lambda: random.random()),
    "randrange": ("random's generator", lambda: random.randrange(1 << 60)),
    "getrandbits": ("random's generator", lambda: random.getrandbits(70)),
    "numpy": ("numpy.random's generator", lambda: np.random.rand()),
    "numpy's choice": ("numpy.random's generator", lambda: np.random.choice(1 << 60, size=2)[0]),
    "numpy, imported": ("numpy.random's generator", lambda: imported_draw()),
    "torch": ("torch's generator", lambda: torch.rand((), dtype=torch.float64).item()),
    "torch, in place": ("torch's generator", lambda: torch.empty((), dtype=torch.float64).uniform_().item()),
    "torch's op": ("torch's generator", lambda: torch.ops.aten.rand.default([], dtype=torch.float64).item()),
}
each_draw = pytest.mark.parametrize(("name", "draw"), DRAWS.values(), ids=DRAWS)


def first_draws(draw, count):
    """Leaves the generators about to give these."""

    def seed():
        for function in (random.seed, np.random.seed, torch.manual_seed):
            function(0)

    seed()
    values = [draw() for _ in range(count)]
    seed()
    return values


@each_draw
def test_our_draws_are_rewound(name, draw, company):
    expected = first_draws(draw, 2)
    with undone() as rehearsal:
        assert rehearsal.changed() is None
        assert [draw(), draw()] == expected
        assert rehearsal.changed() == name
    assert [draw(), draw()] == expected


@each_draw
def test_our_draws_are_rewound_beside_a_busy_thread(name, draw):
    expected = first_draws(draw, 20)
    with repeating(int), undone():
        assert [draw() for _ in expected] == expected
    assert draw() == expected[0]


@each_draw
def test_another_threads_draws_are_no_change_and_do_not_repeat(name, draw):
    expected = first_draws(draw, 2)
    with Worker(draw) as worker:
        with undone() as rehearsal:
            assert worker.once() == expected[0]
            assert rehearsal.changed() is None
        assert worker.once() == expected[1]


@each_draw
@pytest.mark.parametrize("order", ["ours theirs", "theirs ours", "ours theirs ours"])
def test_nothing_is_rewound_when_both_draw(name, draw, order):
    expected = first_draws(draw, len(order.split()) + 1)
    with Worker(draw) as worker, undone() as rehearsal:
        drawn = [draw() if who == "ours" else worker.once() for who in order.split()]
        assert rehearsal.changed() == name
    assert [*drawn, draw()] == expected


@each_draw
def test_a_thread_that_draws_without_pause_never_repeats(name, draw):
    theirs = []
    with repeating(lambda: theirs.append(draw())):
        for _ in range(3):
            with undone():
                draw()
                time.sleep(0.005)
                draw()
    assert len(set(theirs)) == len(theirs) > 0


def test_a_deferred_draw_is_not_blamed_for_another_threads():
    class Deferring(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            worker.once()
            return torch.empty(2)

    with Worker(lambda: torch.rand(2)) as worker, undone() as rehearsal, Deferring():
        torch.rand(2)
        assert rehearsal.changed() is None


def test_rehearsals_nest_and_leave_a_profiler_in_place():
    model, expected = Counting(), first_draws(random.random, 1)
    with cProfile.Profile():
        profiler = sys.getprofile()
        with undone(model):
            with undone(model):
                model()
            assert model.calls == 0
            model()
            random.random()
        assert sys.getprofile() is profiler
    assert model.calls == 0
    assert threading.active_count() > 1 or [random.random()] == expected
