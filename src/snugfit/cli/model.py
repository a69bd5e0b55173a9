"""Opens a causal language model and its tokenizer, and refuses what is not one."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from snugfit.cli import builtin
from snugfit.cli.job import JobError


def quieten_transformers(keep_bars: bool) -> None:
    """Each rank would repeat its warnings, and those that matter here are errors below."""
    transformers.logging.set_verbosity_error()
    if not keep_bars:
        transformers.logging.disable_progress_bar()


def load_config(name: str | None, seq: int) -> PreTrainedConfig:
    if name is not None:
        _check_path(name)
    with _opening(f"{name} as a model's folder or hub name"):
        config = builtin.config() if name is None else AutoConfig.from_pretrained(name, trust_remote_code=False)
    if not _is_causal(config):
        raise JobError(
            f"{name} is not a causal language model, such as GPT-2 or Llama: its type is {config.model_type}"
        )
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    if 0 < positions < seq:
        raise JobError(f"--seq {seq} is more than the model's {positions} positions")
    return config


def load_tokenizer(name: str | None) -> PreTrainedTokenizerBase:
    if name is None:
        return builtin.tokenizer()
    with _opening(f"the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Where it finds no files, transformers may build a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise JobError(f"cannot open the tokenizer of {name}: its files are missing")
    return tokenizer


def load_model(name: str | None, config: PreTrainedConfig, device: torch.device) -> PreTrainedModel:
    """In float32 whatever the checkpoint holds, since 16-bit weights would round most of AdamW's updates away."""
    if name is None:
        return AutoModelForCausalLM.from_config(config).to(device).train()
    with _opening(f"the weights of {name}"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        model, found = loaded
        model.to(device)
    if missing := found["missing_keys"]:
        raise JobError(f"{name} is not a whole causal language model: it has no weights for {min(missing)}")
    return model.train()


def _check_path(name: str) -> None:
    """Transformers would take a wrong path for a hub name, and complain about its spelling."""
    if os.path.isdir(name):
        if not os.path.isfile(os.path.join(name, "config.json")):
            raise JobError(f"the folder {name} holds no model: it has no config.json")
    elif os.path.isfile(name):
        raise JobError(f"{name} is a file, and MODEL is a folder or a hub name. A text to train on goes after --text")
    elif os.path.isabs(name) or name.startswith("."):
        raise JobError(f"cannot open {name}: there is no such folder")


def _is_causal(config: PreTrainedConfig) -> bool:
    """Transformers also puts a causal head on BERT, which would see the answers, and on the decoder half of BART."""
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        return False
    return type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING or getattr(config, "is_decoder", False)


@contextlib.contextmanager
def _opening(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, JSON, safetensors and tokenizers share no narrower class
        raise JobError(f"cannot open {what}: {error}") from error
