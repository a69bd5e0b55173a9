"""Fine-tune a causal language model on a text file, within a memory budget.

python examples/finetune.py distilbert/distilgpt2 book.txt --batch 8 --memory 2GiB
torchrun --nproc-per-node 2 examples/finetune.py distilbert/distilgpt2 book.txt --memory 1.2GiB
"""

import argparse
import itertools
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer

import snugfit

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="a hub name or a folder")
parser.add_argument("text", type=Path, help="a UTF-8 file, which is read whole")
parser.add_argument("--memory", help="the budget for each device, such as 24GiB")
parser.add_argument("--batch", type=int, default=4, help="rows in a step, on each rank")
parser.add_argument("--seq", type=int, default=128, help="tokens in a row")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument("--backend", choices=["inductor", "eager"])
parser.add_argument("--save", type=Path, help="a folder for the trained model")
args = parser.parse_args()

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
mesh = init_device_mesh(device, (ranks,)) if ranks > 1 else None

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer.encode(args.text.read_text(encoding="utf-8-sig"), add_special_tokens=False))
if len(tokens) < args.seq:
    parser.error(f"{args.text} has {len(tokens)} tokens, and one row takes {args.seq}")
rows = tokens.unfold(0, args.seq, args.seq)
sampler = DistributedSampler(rows, ranks, rank)
loader = DataLoader(rows, args.batch, sampler=sampler)


def batches():
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        for ids in loader:
            ids = ids.to(device)
            yield {"input_ids": ids, "labels": ids}


model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_kernels=False).to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
step = snugfit.train_step(
    model,
    optimizer,
    kwargs=next(batches()),  # the largest batch: a smaller one, as at the end of an epoch, reuses its plan
    memory=args.memory,
    mesh=mesh,
    # With the loss inside the plan, the logits need never exist whole.
    forward=lambda model, **batch: model(**batch, use_cache=False).loss,
    backend=args.backend,
)
if rank == 0:
    print(step.plan)

for number, batch in enumerate(itertools.islice(batches(), args.steps), 1):
    loss = step(**batch)  # forward, backward and the update
    if rank == 0:
        print(f"step {number}  loss {loss.item():.4f}")

if args.save:
    weights = step.full_state_dict()
    if rank == 0:
        model.save_pretrained(args.save, state_dict=weights)
        tokenizer.save_pretrained(args.save)
if mesh is not None:
    dist.destroy_process_group()
