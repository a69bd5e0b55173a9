"""The limit on a model's layers, so that a slip in a config is refused and does not fill the machine's memory."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers.modeling_layers import GradientCheckpointingLayer

MOST_LAYERS = 1000
# As in n_layer, num_layers_per_stack, num_blocks, decoder_layers and depths, but not vocab_size_per_layer_input.
_DEPTH = re.compile(
    r"(\w+_)?(n|num)_(\w+_)?(layers?|blocks|stages|loops)(_per_\w+)?|(?!max_)(\w+_)?(layers|depths?|cycles)"
)


def check_settings(settings: Any, path: str = "") -> None:
    """Before a config is made of them, since some make a list with an entry for each layer."""
    if isinstance(settings, dict):
        for key, value in settings.items():
            check_settings(value, f"{path}.{key}" if path else key)
    elif isinstance(settings, list):
        for value in settings:
            check_settings(value, path)
    elif isinstance(settings, int | float) and settings > MOST_LAYERS and _DEPTH.fullmatch(path.rpartition(".")[2]):
        raise ValueError(f"its {path} is {settings:,}, and the limit is {MOST_LAYERS:,} layers")


@contextlib.contextmanager
def limited() -> Iterator[None]:
    """Counts layers as they are made, since a depth may also be a product, or the length of a list or a pattern."""
    layers: dict[type, set[nn.Module]] = defaultdict(set)

    def count(parent: nn.Module, _name: str, _child: nn.Module | None) -> None:
        if isinstance(parent, GradientCheckpointingLayer):
            layers[type(parent)].add(parent)
            if len(layers[type(parent)]) > MOST_LAYERS:
                raise ValueError(f"it has more than {MOST_LAYERS:,} layers, which is the limit")

    with register_module_module_registration_hook(count):
        yield
