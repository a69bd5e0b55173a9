"""Ways to train one workload: snugfit, PyTorch's own tools, and DeepSpeed."""

import copy
import functools
import gc
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import snugfit
from benchmarks.workloads import Workload
from snugfit.cost import meter

OPTIMIZER = functools.partial(torch.optim.AdamW, lr=1e-4, fused=True)
# An expert adds `chunked`, a loss that never holds all the logits, and `accumulate`, a row at a time.
PEERS_ALONE = ("eager", "checkpoint", "compile", "compile+checkpoint")
PEERS_ALONE += ("checkpoint+chunked", "accumulate", "accumulate+checkpoint+chunked")
PEERS_ON_A_MESH = ("ddp", "fsdp", "fsdp+checkpoint", "fsdp+compile", "deepspeed", "no-communication")


def loss_of(model: nn.Module, **batch: Tensor) -> Tensor:
    return model(**batch).loss


def chunked_loss_of(model: nn.Module, input_ids: Tensor, labels: Tensor, tokens: int = 256) -> Tensor:
    def summed(states: Tensor, words: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model.get_output_embeddings()(states).float(), words, reduction="sum")

    states, words = model.base_model(input_ids).last_hidden_state[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    runs = (slice(start, start + tokens) for start in range(0, len(words), tokens))
    return sum(checkpoint(summed, states[run], words[run], use_reentrant=False) for run in runs) / len(words)


class Contender:
    """A model with its optimizer and batch, and a function that gives the loss."""

    loss: Callable[..., Tensor]
    engine: Any = None  # DeepSpeed's, which owns backward and the optimizer
    train: snugfit.TrainStep | None = None  # and so does this

    def __init__(self, workload: Workload, device: torch.device, mesh: DeviceMesh | None) -> None:
        self.workload, self.device, self.mesh = workload, device, mesh
        torch.manual_seed(0)
        with device:
            self.model = workload.model().train()
            torch.manual_seed(1 + mesh.get_rank() if mesh else 1)
            self.batch = workload.batch()
        self.micro_batches = [self.batch]
        # Weights, gradients and two moments. A peak less this is the working memory.
        self.state_bytes = 4 * sum(weight.nbytes for weight in self.model.parameters()) // (mesh.size() if mesh else 1)

    def twin(self) -> "Contender":
        """On one device it shares the weights and the optimizer, so that all contenders fit on a GPU together."""
        if self.mesh:
            return Contender(self.workload, self.device, self.mesh)
        twin = copy.copy(self)
        twin.model = copy.deepcopy(self.model, {id(weight): weight for weight in self.model.parameters()})
        twin.optimizer = self.optimizer
        return twin

    def as_peer(self, recipe: str) -> "Contender":
        parts, model = recipe.split("+"), self.model
        if recipe == "deepspeed":
            return self._with_zero_3()
        if recipe == "no-communication":  # the floor: our own kernels, with each rank training a copy by itself
            self.mesh = None
            return self.as_snugfit(None)
        for layer in [module for module in model.modules() if type(module).__name__ == self.workload.layer]:
            if "checkpoint" in parts:
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
            if "fsdp" in parts and "compile" in parts:
                layer.compile()
            if "fsdp" in parts:
                fully_shard(layer, mesh=self.mesh)
        if "fsdp" in parts:
            fully_shard(model, mesh=self.mesh)
        if "ddp" in parts:
            model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        self.loss = functools.partial(chunked_loss_of if "chunked" in parts else loss_of, model)
        if "release" in parts:
            self._update_in_hooks()
        if "accumulate" in parts:
            rows = range(len(self.batch["labels"]))
            self.micro_batches = [{name: value[row : row + 1] for name, value in self.batch.items()} for row in rows]
        if "compile" in parts and "fsdp" not in parts:
            # Dynamo would otherwise leave each checkpointed layer of a transformers model out of its graph.
            torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
            self.loss = torch.compile(self.loss)
        return self

    def as_snugfit(self, budget: int | None, **options: Any) -> "Contender":
        self.loss = self._within(budget, snugfit.compile, optimizer=OPTIMIZER, **options)
        return self

    def as_whole_step(self, budget: int | None, **options: Any) -> "Contender":
        self.loss = self.train = self._within(budget, snugfit.train_step, optimizer=self.optimizer, **options)
        return self

    def _within(self, budget: int | None, build: Callable[..., Any], **options: Any) -> Any:
        """At the budget, or at the smallest that can be met if that is more."""
        options |= {"kwargs": self.batch, "forward": loss_of, "mesh": self.mesh}
        try:
            return build(self.model, memory=budget, **options)
        except snugfit.BudgetError as refusal:
            return build(self.model, memory=refusal.minimum, **options)

    def _update_in_hooks(self) -> None:
        """Each weight has an optimizer of its own. The hooks stay on the weights, so those must not be a twin's."""
        self.in_hooks = optimizers = {weight: OPTIMIZER([weight]) for weight in self.model.parameters()}

        def update(weight: Tensor) -> None:
            optimizers[weight].step()
            weight.grad = None

        for weight in optimizers:
            weight.register_post_accumulate_grad_hook(update)

    def _with_zero_3(self) -> "Contender":
        import deepspeed

        config = {
            "train_micro_batch_size_per_gpu": len(self.batch["labels"]),
            "zero_optimization": {
                "stage": 3,
                "reduce_bucket_size": 3_000_000,
                "stage3_prefetch_bucket_size": 3_000_000,
            },
            "zero_allow_untested_optimizer": True,
            "gradient_clipping": 0.0,
        }
        self.engine, *_ = deepspeed.initialize(model=self.model, optimizer=self.optimizer, config=config)
        self.loss = functools.partial(loss_of, self.engine)
        return self

    @functools.cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        return OPTIMIZER(self.model.parameters())

    def step(self) -> float:
        if self.train:
            return float(self.train(**self.batch))
        total = 0.0
        for batch in self.micro_batches:
            loss = self.loss(**batch) / len(self.micro_batches)
            self.engine.backward(loss) if self.engine else loss.backward()
            total += loss.detach()
        if self.engine:
            self.engine.step()
        else:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return float(total)

    def peak(self) -> int:
        """The tensors that it keeps between steps, plus the most that a step adds. Call it after a first step."""
        resident = _tensor_bytes(self)
        if hasattr(getattr(self.loss, "args", [None])[0], "reducer"):  # DDP keeps its buckets of gradients
            resident += sum(parameter.nbytes for parameter in self.model.parameters())
        if self.device.type == "cpu":
            return resident + meter.rise(self.step)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.step()
        return resident + torch.cuda.max_memory_allocated() - before


def _tensor_bytes(root: object) -> int:
    """Of every storage that an object can reach, so that a tool's own buffers count."""
    storages, seen, pending = {}, {}, [root]
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, type | types.ModuleType | types.FunctionType):
            continue
        seen[id(item)] = item
        if type(item) in (Tensor, nn.Parameter):
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        pending += gc.get_referents(item)
    return sum(storages.values())
