"""Runs a stack of recurrent layers one at a time, since on fake tensors torch leaves out the dropout between them."""

import functools
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from snugfit._torch import pytree

RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class RecurrentDropout(TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in RECURRENT or kwargs or not isinstance(args[3], bool):  # the last is for packed sequences
            return function(*args, **(kwargs or {}))
        x, state, weights, has_biases, layers, rate, is_training, is_bidirectional, is_batch_first = args
        if not (rate and is_training and layers > 1):
            return function(*args)
        x, finals = x.transpose(0, 1) if is_batch_first else x, []
        for layer in range(layers):
            x = torch.dropout(x, rate, True) if layer else x
            share = functools.partial(_share, layer, layers)
            own_state, own_weights = pytree.tree_map(share, state), share(weights)
            x, *final = function(x, own_state, own_weights, has_biases, 1, 0.0, True, is_bidirectional, False)
            finals.append(final)
        return x.transpose(0, 1) if is_batch_first else x, *map(torch.cat, zip(*finals, strict=True))


def _share(layer: int, layers: int, items: Any) -> Any:
    count = len(items) // layers
    return items[layer * count : (layer + 1) * count]
