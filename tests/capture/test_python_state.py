"""Whatever the model's Python reads, counts, draws or prints, it does on each call, as in eager."""

import argparse
import collections
import contextvars
import copy
import dataclasses
import functools
import itertools
import math
import os
import random
import threading
import time
import types
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import snugfit
from tests.support import models, oracle, zoo
from tests.support.scenarios import Scenario, assert_trains_like_eager, mean_sine, random_batches

WEIGHTS = [1.0, 0.5, 0.0, 2.0, -1.5]  # a graph may simplify the first and the third away
loss_weight = 1.0


def set_loss_weight(value):
    global loss_weight
    loss_weight = value


# Each place gives a function that reads a setting and one that changes it.


def attribute_of(holder, name="weight_of_loss"):
    return lambda: getattr(holder, name), functools.partial(setattr, holder, name)


def item_of(container, key):
    return lambda: container[key], functools.partial(container.__setitem__, key)


def in_a_closure():
    value = None

    def write(new):
        nonlocal value
        value = new

    return lambda: value, write


def in_a_config_passed_to_a_helper():
    config = hf.PreTrainedConfig()

    def helper(given):
        return given.loss["weights"][0]

    return lambda: helper(config), lambda value: config.update({"loss": {"weights": [value]}})


def behind_a_property():
    class Schedule:
        @property
        def weight(self):
            return self.doubled / 2

    schedule = Schedule()
    return lambda: schedule.weight, lambda value: setattr(schedule, "doubled", 2 * value)


def in_a_default_argument():
    def weight(value=None):
        return value

    return weight, lambda value: setattr(weight, "__defaults__", (value,))


def in_a_replaced_function():
    holder = types.SimpleNamespace()
    return lambda: holder.schedule(), lambda value: setattr(holder, "schedule", functools.partial(float, value))


def in_a_context_variable():
    variable = contextvars.ContextVar("weight")
    return variable.get, variable.set


def behind_a_weak_reference():
    trainer = argparse.Namespace()
    reference = weakref.ref(trainer)
    return lambda: reference().weight, functools.partial(setattr, trainer, "weight")


def at_the_end_of_a_growing_list():
    history = []
    return lambda: history[-1], history.append


def in_an_optimizers_group():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    return lambda: optimizer.param_groups[0]["lr"], lambda value: optimizer.param_groups[0].update(lr=value)


def in_the_environment():
    return lambda: float(os.environ["LOSS_WEIGHT"]), lambda value: os.environ.update(LOSS_WEIGHT=str(value))


def in_a_tensor_that_is_filled():
    tensor = torch.zeros(())
    return lambda: tensor, tensor.fill_


def in_a_tensor_that_is_read_as_a_number():
    tensor = torch.zeros(())
    return tensor.item, tensor.fill_


def in_a_tensor_that_is_replaced():
    read, write = in_a_closure()
    return read, lambda value: write(torch.full([4], value))


def in_a_list_that_becomes_a_tensor():
    values = [0.25] * 4
    return lambda: torch.tensor(values), functools.partial(values.__setitem__, 2)


def in_an_array_that_a_tensor_shares():
    array = np.ones(4, dtype=np.float32)
    return lambda: torch.from_numpy(array), array.fill


@dataclasses.dataclass(slots=True)
class Slotted:
    weight_of_loss: float = 0.0


PLACES = {
    "a global": lambda: (lambda: loss_weight, set_loss_weight),
    "an attribute of a Python module": lambda: attribute_of(types.ModuleType("settings")),
    "an attribute of a class": lambda: attribute_of(type("Settings", (), {})),
    "an attribute of a function": lambda: attribute_of(lambda: None),
    "an attribute of another network": lambda: attribute_of(nn.Identity()),
    "a slot": lambda: attribute_of(Slotted()),
    "a thread-local": lambda: attribute_of(threading.local()),
    "a list of 100": lambda: item_of([0.0] * 100, 77),
    "a dict of 10,000": lambda: item_of(dict.fromkeys(range(10_000), 0.0), 7777),
    "a deque": lambda: item_of(collections.deque([0.0] * 3), 1),
    "a large array": lambda: item_of(np.zeros((300, 300)), (123, 45)),
    **{
        place.__name__.replace("_", " "): place
        for place in (
            *(in_a_closure, in_a_config_passed_to_a_helper, behind_a_property, in_a_default_argument),
            *(in_a_replaced_function, in_a_context_variable, behind_a_weak_reference, at_the_end_of_a_growing_list),
            *(in_an_optimizers_group, in_the_environment, in_a_tensor_that_is_filled, in_a_tensor_that_is_replaced),
            *(in_a_tensor_that_is_read_as_a_number, in_a_list_that_becomes_a_tensor, in_an_array_that_a_tensor_shares),
        )
    },
}


@pytest.mark.parametrize("place", PLACES)
def test_a_setting_is_read_on_each_call_wherever_it_is_kept(place):
    def set_up():
        read, write = PLACES[place]()
        return Scenario(lambda model, x: (model(x) * read()).sin().mean(), before_step=lambda n: write(WEIGHTS[n]))

    with mock.patch.dict(os.environ):
        assert len(assert_trains_like_eager(set_up).plans) <= 2


# Each of these scenarios reads `loss_weight` from another kind of code.


def a_method_other_than_forward():
    class Model(nn.Linear):
        def loss(self, x):
            return mean_sine(self, x) * loss_weight

    return Scenario(lambda model, x: model.loss(x), Model(4, 4))


def a_custom_backward():
    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return -loss_weight * gradient

    return Scenario(lambda model, x: mean_sine(model[2], Reversal.apply(model[0](x))))


def a_tensor_hook():
    def forward(model, x):
        hidden = model[0](x)
        hidden.register_hook(lambda gradient: gradient * loss_weight)
        return mean_sine(model[2], hidden)

    return Scenario(forward)


def a_forward_hook():
    scenario = Scenario()
    scenario.model[0].register_forward_hook(lambda _module, _args, output: output + loss_weight)
    return scenario


def a_backward_hook():
    scenario = Scenario()
    scenario.model[2].register_full_backward_hook(lambda _module, inputs, _outputs: (inputs[0] * loss_weight,))
    return scenario


def a_checkpointed_function():
    return Scenario(lambda model, x: checkpoint(lambda x: mean_sine(model, x + loss_weight), x, use_reentrant=False))


def a_parametrization():
    class Scaled(nn.Module):
        def forward(self, weight):
            return weight * loss_weight

    scenario = Scenario()
    nn.utils.parametrize.register_parametrization(scenario.model[0], "weight", Scaled())
    return scenario


READERS = [
    *(a_method_other_than_forward, a_custom_backward, a_tensor_hook, a_forward_hook, a_backward_hook),
    *(a_checkpointed_function, a_parametrization),
]


def with_changing_weight(reader):
    set_loss_weight(WEIGHTS[0])
    return dataclasses.replace(reader(), before_step=lambda number: set_loss_weight(WEIGHTS[number]))


@pytest.mark.parametrize("reader", READERS)
def test_a_setting_is_read_on_each_call_whatever_reads_it(reader):
    assert len(assert_trains_like_eager(lambda: with_changing_weight(reader)).plans) <= 2


# Each takes an output and a number between 0 and 1.
USES = {
    "mixup": lambda y, n: n * y + (1 - n) * y.flip(0),
    "temperature": lambda y, n: (y / n).softmax(-1),
    "through math": lambda y, n: y * math.cos(math.pi * n),
    "alpha": lambda y, n: torch.add(y, y.cos(), alpha=n),
    "exponent": lambda y, n: y.sigmoid() ** n,
    "bounds": lambda y, n: y.clamp(-n / 2, n / 2),
    "fill": lambda y, n: y.masked_fill(y < 0, n) + torch.full_like(y, n),
    "threshold": lambda y, n: y * (y > n - 0.5),
    "slope": lambda y, n: F.leaky_relu(y, n),
    "lerp": lambda y, n: y.lerp(y.cos(), n),
    "label smoothing": lambda y, n: F.cross_entropy(y, torch.arange(6) % 4, label_smoothing=n),
    "dropout rate": lambda y, n: F.dropout(y, n),
    "whole number": lambda y, n: y + int(n * 100),
}


def annealed(use, rows=6):
    settings = {}
    return Scenario(
        lambda model, x: USES[use](model(x), settings["number"]).sin().mean(),
        batches=[{"x": torch.randn(rows, 4)} for _ in range(6)],
        before_step=lambda number: settings.update(number=0.8 - 0.13 * number),
    )


@pytest.mark.parametrize("use", USES)
def test_a_number_that_keeps_changing_costs_one_more_plan(use):
    assert len(assert_trains_like_eager(lambda: annealed(use)).plans) <= 2


@pytest.mark.parametrize("use", [pytest.param("mixup", marks=pytest.mark.slow), "temperature"])
def test_a_number_keeps_changing_in_fused_kernels(use):
    assert len(assert_trains_like_eager(lambda: annealed(use, rows=4096), backend=None).plans) <= 2


def test_a_number_that_is_an_argument_costs_one_more_plan():
    def set_up():
        batches = [batch | {"share": random.random()} for batch in random_batches()]
        return Scenario(lambda model, x, share: USES["mixup"](model(x), share).sin().mean(), batches=batches)

    assert len(assert_trains_like_eager(set_up).plans) <= 2


def test_a_number_that_changes_keeps_its_precision():
    def set_up():
        settings = {}
        return Scenario(
            lambda model, x: ((model(x) + settings["offset"]) - 1e9).sin().mean(),
            nn.Linear(4, 4).double(),
            [{"x": torch.randn(6, 4).double()} for _ in range(4)],
            lambda number: settings.update(offset=1e9 + number / 3),
        )

    assert_trains_like_eager(set_up)


def hook_for_a_while(model, is_on):
    if is_on:
        model.handle = model[0].register_forward_hook(lambda _module, _args, output: output * 2)
    elif hasattr(model, "handle"):
        model.handle.remove()


# Each takes the model and a flag, and changes which ops it runs.
SWITCHES = {
    "an activation is replaced": lambda model, on: model.__setitem__(1, nn.GELU() if on else nn.Tanh()),
    "a method is replaced": lambda model, on: setattr(model[1], "forward", torch.sigmoid if on else torch.tanh),
    "a hook comes and goes": hook_for_a_while,
    "a child changes its mode": lambda model, on: model[3].train(not on),
    "a layer is frozen": lambda model, on: model[0].requires_grad_(not on),
    "dropout is turned off": lambda model, on: setattr(model[3], "p", 0.0 if on else 0.5),
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_going_back_to_an_earlier_setting_reuses_its_plan(switch):
    def set_up():
        model = models.mlp(4, 8, 4, between=nn.Tanh).append(nn.Dropout(0.5))
        return Scenario(model=model, before_step=lambda number: SWITCHES[switch](model, number % 2 == 1))

    assert len(assert_trains_like_eager(set_up).plans) <= 2


@pytest.mark.parametrize(
    "use",
    [
        lambda model, x, n: model(x)[:, : n + 1],
        lambda model, x, n: model(x)[:, n],
        lambda model, x, n: model(x).topk(n + 1).values,
        lambda model, x, n: model(x).softmax(n % 2),
        lambda model, x, n: functools.reduce(lambda x, _: model(x), range(n + 1), x),
    ],
    ids=["slice", "index", "top k", "dim", "rounds"],
)
def test_a_setting_may_choose_sizes_and_loops(use):
    def set_up():
        stage = []
        return Scenario(
            lambda model, x: use(model, x, stage[-1]).sin().mean(), before_step=lambda n: stage.append(n % 3)
        )

    assert_trains_like_eager(set_up)


def test_a_flag_of_torch_is_read_on_each_call():
    def set_up():
        return Scenario(
            lambda model, x: mean_sine(model, x.sin() if torch.is_anomaly_check_nan_enabled() else x),
            before_step=lambda number: torch.set_anomaly_enabled(False, check_nan=number % 2 == 0),
        )

    with torch.autograd.set_detect_anomaly(False):
        assert_trains_like_eager(set_up)


# Each gives a function that returns another number each time.
SOURCES = {
    "random": lambda: random.random,
    "numpy.random": lambda: functools.partial(np.random.beta, 2, 2),
    "a Random": lambda: random.Random(0).random,
    "a NumPy generator": lambda: np.random.default_rng(0).random,
    "a counter": lambda: itertools.count(2).__next__,
    "a cycle": lambda: itertools.cycle([0.5, 2.0, 3.0]).__next__,
    "a Python generator": lambda: (0.9**power for power in itertools.count()).__next__,
    "a queue": lambda: [0.1 * number for number in range(1, 20)].pop,
}


@pytest.mark.parametrize("source", SOURCES)
def test_each_call_draws_once(source):
    def set_up():
        class Model(nn.Linear):
            def forward(self, x):
                return super().forward(x) * Model.draw()

        def before_step(number):
            if number == 0:  # a Python generator cannot be wound back after the example
                Model.draw = SOURCES[source]()

        return Scenario(model=Model(4, 4), before_step=before_step, observe=lambda: Model.draw())

    assert len(assert_trains_like_eager(set_up).plans) <= 2


def test_a_generator_that_forward_makes_draws_anew():
    drawn = []

    def forward(model, x):
        drawn.append(np.random.default_rng().random())
        return model(x) * drawn[-1]

    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    step = snugfit.compile(model, (x,), forward=forward, backend="eager")
    for _ in range(4):
        oracle.assert_close(step(x), model(x) * drawn[-1])
    assert len(set(drawn)) == 4


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.calls, self.rows, self.by_size = 0, [], collections.Counter()
        self.generator = np.random.default_rng(0)

    def forward(self, x):
        self.calls += 1
        self.rows.append(len(x))
        self.by_size[len(x)] += 1
        noise = self.generator.random() + random.random() + np.random.rand() + torch.rand(4)
        return super().forward(x) * min(1.0, self.calls / 3) + noise

    def counts(self):
        return self.calls, list(self.rows), dict(self.by_size)


def test_counters_count_each_call_once_even_if_it_needs_a_new_plan():
    def set_up():
        model = Counting()
        batches = [{"x": torch.randn(rows, 4)} for rows in (6, 6, 3, 9, 1)]
        return Scenario(model=model, batches=batches, observe=model.counts)

    assert_trains_like_eager(set_up)


def test_compiling_leaves_counters_and_generators_as_they_were():
    def next_draws(model):
        return model.generator.random(), random.random(), np.random.rand(), torch.rand(()).item()

    model, x = Counting(), torch.randn(3, 4)
    oracle.seed_all(1)
    expected = next_draws(copy.deepcopy(model))
    oracle.seed_all(1)
    snugfit.compile(model, (x,), backend="eager")
    assert model.counts() == (0, [], {})
    assert next_draws(model) == expected


def test_a_first_call_may_differ_from_the_rest():
    def set_up():
        def forward(model, x):
            is_first, model.is_new = getattr(model, "is_new", True), False
            return mean_sine(model, x.cos() if is_first else x)

        return Scenario(forward)

    assert_trains_like_eager(set_up)


def test_hooks_of_backward_count_each_step_once():
    def set_up():
        counts = collections.Counter()

        def forward(model, x):
            hidden = model[0](x)
            hidden.register_hook(lambda _gradient: counts.update(["tensor"]))
            return mean_sine(model[2], hidden)

        scenario = Scenario(forward, observe=lambda: dict(sorted(counts.items())))
        scenario.model[2].register_full_backward_hook(lambda *_: counts.update(["module"]))
        return scenario

    assert len(assert_trains_like_eager(set_up).plans) == 1


def test_print_prints_on_each_call(capsys):
    def forward(model, x):
        print(f"{x.shape[0]:03d} rows of {tuple(x.shape)}")
        return model(x)

    step = snugfit.compile(nn.Linear(4, 4), (torch.randn(5, 4),), forward=forward, backend="eager")
    capsys.readouterr()
    for rows in (5, 3, 8):
        step(torch.randn(rows, 4))
    assert capsys.readouterr().out.splitlines() == ["005 rows of (5, 4)", "003 rows of (3, 4)", "008 rows of (8, 4)"]


def test_an_error_in_forward_reaches_the_caller_and_training_goes_on():
    def forward(model, x):
        hidden = model(x)
        if model.fails:
            raise KeyError("no such task")
        return hidden.sin().mean()

    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    model.fails = False
    reference, step = copy.deepcopy(model), snugfit.compile(model, (x,), forward=forward, backend="eager")
    model.fails = True
    with pytest.raises(KeyError, match="no such task"):
        step(x)
    model.fails = False
    oracle.assert_same_backward(step, reference, x, forward=forward)


def test_sizes_are_plain_ints_and_smaller_batches_reuse_the_plan():
    def set_up():
        seen = []

        def forward(model, x):
            seen[:] = [type(x.shape[0]) is int, isinstance(x.size(0), int), x.numel(), len(x), x.shape == (6, 4)]
            return model(x).view(x.shape[0] * 2, 2).sin().sum() / len(x)

        return Scenario(forward, batches=[{"x": torch.randn(rows, 4)} for rows in (6, 4, 5, 3)], observe=lambda: seen)

    assert len(assert_trains_like_eager(set_up).plans) == 1


def test_a_size_may_say_how_many_logits_to_keep():
    def forward(model, ids, answer):
        return model(ids, logits_to_keep=answer.shape[1]).logits.sin().sum()

    def set_up():
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**zoo.DECODER | {"num_hidden_layers": 1}))
        batches = [{"ids": torch.randint(99, (2, 9)), "answer": torch.randint(99, (2, count))} for count in (4, 3)]
        return Scenario(forward, model, batches)

    assert_trains_like_eager(set_up)


class Decayed(nn.Parameter):
    pass


def anchored(model):
    anchors = {model[0].weight: torch.ones(8, 4)}
    return lambda: [(p - anchors[p]) for p in model.parameters() if p in anchors]


def tagged(model):
    model[2].weight.is_penalized = True
    return lambda: [p for p in model.parameters() if getattr(p, "is_penalized", False)]


def of_a_class(model):
    model[0].bias = Decayed(model[0].bias.detach())
    return lambda: [p for p in model.parameters() if isinstance(p, Decayed)]


def known_by_id(model):
    chosen = {id(model[2].bias)}
    return lambda: [p for p in model.parameters() if id(p) in chosen]


def listed_beforehand(model):
    chosen = [model[0].weight, model[2].weight]
    return lambda: chosen


@pytest.mark.parametrize("choose", [anchored, tagged, of_a_class, known_by_id, listed_beforehand])
def test_parameters_are_the_users_own_objects(choose):
    def set_up():
        model = models.mlp(4, 8, 4)
        penalized = choose(model)
        return Scenario(lambda model, x: mean_sine(model, x) + sum(p.square().sum() for p in penalized()), model)

    assert len(assert_trains_like_eager(set_up).plans) == 1


def test_compiling_leaves_no_stand_in_behind_in_a_cache():
    @functools.lru_cache
    def table(width):
        return torch.arange(width).cos()

    def forward(model, x):
        return (model(x) * table(x.shape[1])).sin().mean()

    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    reference, step = copy.deepcopy(model), snugfit.compile(model, (x,), forward=forward, backend="eager")
    for _ in range(2):
        assert type(table(4)) is torch.Tensor
        assert table(4).tolist() == torch.arange(4).cos().tolist()
        oracle.assert_same_backward(step, reference, x, forward=forward)


def repeated_while_compiling_and_training(work, model):
    """The results of `work`, which another thread calls again and again."""
    results, errors, stop = [], [], threading.Event()

    def repeat():
        try:
            while not stop.wait(0.002):
                results.append(work())
        except Exception as error:
            errors.append(error)

    def forward(model, x):
        time.sleep(0.02)  # so that the other thread surely runs meanwhile
        return mean_sine(model, x)

    x, thread = torch.ones(3, 4), threading.Thread(target=repeat)
    thread.start()
    try:
        step = snugfit.compile(model, (x,), forward=forward, backend="eager")
        step(x).backward()
    finally:
        stop.set()
        thread.join()
    assert not errors
    assert len(results) > 2
    return results


@pytest.mark.parametrize("draw", [random.random, np.random.rand], ids=["random", "numpy.random"])
def test_another_threads_draws_are_not_disturbed(draw):
    model = nn.Linear(4, 4)
    oracle.seed_all(3)
    drawn = repeated_while_compiling_and_training(draw, model)
    oracle.seed_all(3)
    assert drawn == [draw() for _ in drawn]


def test_another_thread_may_run_the_same_model():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    expected = model(x).tolist()
    assert all(found == expected for found in repeated_while_compiling_and_training(lambda: model(x).tolist(), model))
