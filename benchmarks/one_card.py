"""Large Llamas on one card, on paper: float32 weights under autocast, AdamW, and one row of tokens.

python -m benchmarks.one_card CARD HOST_MEMORY LAYERS WIDTH HIDDEN [--tokens N] [--clipping]
"""

import argparse
from dataclasses import replace

import torch

import snugfit
from benchmarks.contenders import OPTIMIZER
from benchmarks.lazy import lazily, llama
from snugfit.units import parse_bytes


def mixed_precision(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    with torch.autocast(tokens.device.type, torch.bfloat16):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("card")
    parser.add_argument("host_memory", type=parse_bytes)
    for name in ("layers", "width", "hidden"):
        parser.add_argument(name, type=int)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--clipping", action="store_true")
    options = parser.parse_args()
    model = lazily(llama(options.layers, options.width, options.hidden, options.width // 128), "per_tensor")
    card = replace(snugfit.Device.named(options.card), host_memory=options.host_memory)
    print(f"{sum(each.numel() for each in model.parameters()):,} parameters")
    plan = snugfit.plan(
        model,
        (torch.zeros(1, options.tokens, dtype=torch.int64),),
        cluster=snugfit.Cluster((), card),
        forward=mixed_precision,
        optimizer=OPTIMIZER,
        train_step=True,
        max_grad_norm=1.0 if options.clipping else None,
    )
    print(plan)


if __name__ == "__main__":
    main()
