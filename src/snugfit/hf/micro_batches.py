"""Joins an update's micro-batches into one batch, where that is the same training."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from snugfit import api
from snugfit.capture.snapshot import Snapshot
from snugfit.errors import CaptureError
from snugfit.hf.forward import without_adapters

_FILL = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0, "labels": -100}
_SUM = 2  # ATen's number for that reduction


class MicroBatch(NamedTuple):
    inputs: dict[str, Any]
    num_items: Any  # the labels of the whole update, if the Trainer has counted them


def joined(batches: Sequence[MicroBatch], pad_token: int) -> MicroBatch | None:
    """Rows are padded at their ends. None, unless all are plain rows of tokens."""
    first = batches[0]
    is_alike = all(each.num_items is first.num_items and each.inputs.keys() == first.inputs.keys() for each in batches)
    if not (is_alike and all(_is_tokens(each.inputs) for each in batches)):
        return None
    lengths = {each.inputs["input_ids"].shape[1] for each in batches}
    if len(lengths) > 1 and "attention_mask" not in first.inputs:
        return None
    fill = _FILL | {"input_ids": pad_token}

    def padded(tensor: Tensor, name: str) -> Tensor:
        return nn.functional.pad(tensor, (0, max(lengths) - tensor.shape[1]), value=fill[name])

    inputs = {name: torch.cat([padded(each.inputs[name], name) for each in batches]) for name in first.inputs}
    return MicroBatch(inputs, first.num_items)


def has_independent_rows(model: nn.Module) -> bool:
    """Only transformers' own causal models are known to. A user's hook or layer may count calls, or mix rows."""
    base: Any = without_adapters(model)
    kind = type(base)
    if not (
        kind.__module__.startswith("transformers.") and kind.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    ):
        return False
    rope = str(getattr(base.config.get_text_config(), "rope_parameters", None))
    follows_longest_row = "dynamic" in rope or "longrope" in rope
    return not follows_longest_row and not Snapshot(model).functions


def sums_over_tokens(model: nn.Module, batch: MicroBatch) -> bool:
    """Whether the model's loss is only a sum of cross-entropies, over the update's count.

    Some models take that count and ignore it, and a mixture of experts may add a term for each call.
    """
    try:
        graph = api.trace(model, kwargs={**batch.inputs, "num_items_in_batch": batch.num_items}).graph
    except CaptureError:
        return False
    loss = graph.output_node().all_input_nodes[0]
    if not _is_call(loss, torch.ops.aten.div.Tensor):
        return False
    total: Any = loss.args[0]
    if not (_is_call(total, operator.getitem) and _is_call(total.args[0], torch.ops.aten.nll_loss_forward.default)):
        return False
    return total.args[0].args[3] == _SUM and getattr(loss.args[1], "name", None) == "num_items_in_batch"


def _is_call(node: Any, target: object) -> bool:
    return isinstance(node, fx.Node) and node.target is target


def _is_tokens(inputs: dict[str, Any]) -> bool:
    if not ({"input_ids", "labels"} <= inputs.keys() <= _FILL.keys()):
        return False
    shapes = {each.shape if isinstance(each, Tensor) else () for each in inputs.values()}
    return len(shapes) == 1 and len(shapes.pop()) == 2
