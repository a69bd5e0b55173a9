"""The models and batches that are measured. Dropout is off, and weights are random unless the name is a hub's."""

import itertools
import types
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import transformers
from torch import Tensor, nn

from tests.support.zoo import without_dropout


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    batch: Callable[[], dict[str, Tensor]]  # for one rank
    layer: str  # the class that the peers checkpoint and shard
    has_words: bool = False  # whether its loss can be chunked by hand
    has_rows: bool = False  # and its batch, of several rows that are independent

    def suits(self, recipe: str) -> bool:
        return (self.has_words or "chunked" not in recipe) and (self.has_rows or "accumulate" not in recipe)


def language_model(
    config: transformers.PreTrainedConfig, layer: str, rows: int, length: int, dtype: torch.dtype
) -> Workload:
    def model() -> nn.Module:
        built = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        built.loss_type = "ForCausalLM"  # or GPT-2 logs a warning, at which torch.compile splits its graph
        return built

    def batch() -> dict[str, Tensor]:
        return dict.fromkeys(("input_ids", "labels"), torch.randint(config.vocab_size, (rows, length)))

    return Workload(model, batch, layer, has_words=True, has_rows=rows > 1)


def llama(layers: int, width: int, words: int, rows: int, length: int, dtype: torch.dtype = torch.float32) -> Workload:
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 128}
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=words, **sizes, **heads, use_cache=False)
    return language_model(config, "LlamaDecoderLayer", rows, length, dtype)


def in_dtype(workload: Workload, dtype: str | None) -> Workload:
    return replace(workload, model=lambda: workload.model().to(getattr(torch, dtype))) if dtype else workload


def with_frozen_matrices(workload: Workload) -> Workload:
    """Only the norms are trained. As with adapters, backward runs through every layer and has little to send."""

    def model() -> nn.Module:
        built = workload.model()
        for weight in built.parameters():
            weight.requires_grad_(weight.ndim == 1)
        return built

    return replace(workload, model=model)


def gpt2(layers: int, width: int, words: int, rows: int, length: int) -> Workload:
    config = transformers.GPT2Config(
        vocab_size=words,
        n_layer=layers,
        n_embd=width,
        n_head=width // 64,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0
    return language_model(config, "GPT2Block", rows, length, torch.float32)


def resnet_50(rows: int, side: int) -> Workload:
    return Workload(
        lambda: transformers.ResNetForImageClassification(transformers.ResNetConfig()),
        _images(rows, side),
        "ResNetBottleNeckLayer",
    )


def _encoder_sizes(layers: int, width: int) -> dict[str, float]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 4 * width}
    return sizes | {"num_attention_heads": width // 64, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def bert(layers: int, width: int, rows: int, length: int) -> Workload:
    config = transformers.BertConfig(vocab_size=8192, **_encoder_sizes(layers, width))
    return Workload(
        lambda: transformers.BertForMaskedLM(config),
        lambda: dict.fromkeys(("input_ids", "labels"), torch.randint(config.vocab_size, (rows, length))),
        "BertLayer",
        has_rows=True,
    )


def vit(layers: int, width: int, rows: int, side: int) -> Workload:
    config = transformers.ViTConfig(image_size=side, **_encoder_sizes(layers, width))
    return Workload(
        lambda: transformers.ViTForImageClassification(config), _images(rows, side), "ViTLayer", has_rows=True
    )


class UNetLevel(nn.Sequential):
    def __init__(self, inputs: int, outputs: int) -> None:
        pairs = ((inputs, outputs), (outputs, outputs))
        super().__init__(
            *(each for pair in pairs for each in (nn.Conv2d(*pair, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()))
        )


class UNet(nn.Module):
    """It labels each pixel."""

    def __init__(self, levels: int, width: int) -> None:
        super().__init__()
        widths = [width << level for level in range(levels + 1)]
        self.down = nn.ModuleList(UNetLevel(*pair) for pair in itertools.pairwise([3, *widths]))
        self.up = nn.ModuleList(UNetLevel(wide + narrow, narrow) for wide, narrow in itertools.pairwise(widths[::-1]))
        self.out = nn.Conv2d(width, 4, 1)

    def forward(self, pixel_values: Tensor, labels: Tensor) -> types.SimpleNamespace:
        skips = [self.down[0](pixel_values)]
        for level in self.down[1:]:
            skips.append(level(nn.functional.max_pool2d(skips[-1], 2)))
        image = skips.pop()
        for level in self.up:
            image = level(torch.cat([nn.functional.interpolate(image, scale_factor=2), skips.pop()], 1))
        return types.SimpleNamespace(loss=nn.functional.cross_entropy(self.out(image), labels))


def u_net(levels: int, width: int, rows: int, side: int) -> Workload:
    return Workload(lambda: UNet(levels, width), _images(rows, side, labels=(side, side)), "UNetLevel", has_rows=True)


class Mlp(nn.Sequential):
    def forward(self, x: Tensor, labels: Tensor) -> types.SimpleNamespace:
        return types.SimpleNamespace(loss=nn.functional.cross_entropy(super().forward(x), labels))


def mlp(layers: int, width: int, rows: int) -> Workload:
    return Workload(
        lambda: Mlp(*[each for _ in range(layers) for each in (nn.Linear(width, width), nn.ReLU())][:-1]),
        lambda: {"x": torch.randn(rows, width), "labels": torch.randint(width, (rows,))},
        "Linear",
    )


def pretrained(name: str, auto_class: str, layer: str, batch: Callable[[], dict[str, Tensor]]) -> Workload:
    def model() -> nn.Module:
        built = getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32)
        for part in built.modules():
            if isinstance(part, transformers.PreTrainedModel):
                part.config.use_cache = False
        if layer == "GPT2Block":
            built.loss_type = "ForCausalLM"
        return without_dropout(built)

    return Workload(model, batch, layer)


def _words(rows: int, length: int) -> Callable[[], dict[str, Tensor]]:
    return lambda: dict.fromkeys(("input_ids", "labels"), torch.randint(30_000, (rows, length)))


def _speech(rows: int, length: int) -> Callable[[], dict[str, Tensor]]:
    return lambda: {"input_features": torch.randn(rows, 80, 3000), "labels": torch.randint(30_000, (rows, length))}


def _images(rows: int, side: int, labels: tuple[int, ...] = ()) -> Callable[[], dict[str, Tensor]]:
    return lambda: {"pixel_values": torch.randn(rows, 3, side, side), "labels": torch.randint(2, (rows, *labels))}


PRETRAINED = (
    ("openai-community/gpt2", "AutoModelForCausalLM", "GPT2Block", _words(2, 256)),
    ("google-bert/bert-base-uncased", "AutoModelForMaskedLM", "BertLayer", _words(4, 128)),
    ("google-t5/t5-small", "AutoModelForSeq2SeqLM", "T5Block", _words(4, 128)),
    ("google/vit-base-patch16-224", "AutoModelForImageClassification", "ViTLayer", _images(4, 224)),
    ("microsoft/resnet-50", "AutoModelForImageClassification", "ResNetBottleNeckLayer", _images(8, 224)),
    ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", "WhisperEncoderLayer", _speech(2, 64)),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", "LlamaDecoderLayer", _words(1, 512)),
)
WORKLOADS = {
    "cpu": {
        "llama": llama(layers=8, width=256, words=8192, rows=4, length=512),
        "llama-long": llama(layers=8, width=256, words=8192, rows=1, length=2048),
        "gpt2": gpt2(layers=6, width=256, words=16384, rows=4, length=512),
        "resnet": resnet_50(rows=8, side=160),
        "bert": bert(layers=6, width=256, rows=8, length=256),
        "vit": vit(layers=6, width=256, rows=16, side=160),
        "u-net": u_net(levels=3, width=32, rows=4, side=128),
        "llama-deep": llama(layers=80, width=128, words=4096, rows=2, length=256),
        "heavy": llama(layers=24, width=512, words=32768, rows=2, length=512),
        "wide": llama(layers=6, width=512, words=8192, rows=2, length=512),
        "wide-frozen": with_frozen_matrices(llama(layers=6, width=512, words=8192, rows=2, length=256)),
        "wide-short": llama(layers=6, width=512, words=8192, rows=1, length=128),
        **{f"mlp-{width}": mlp(layers=5, width=width, rows=64) for width in (64, 256, 512, 1024)},
        **{name: pretrained(name, *rest) for name, *rest in PRETRAINED},
    },
    "cuda": {
        "llama": llama(layers=16, width=2048, words=32000, rows=1, length=4096, dtype=torch.bfloat16),
        "llama-long": llama(layers=16, width=2048, words=32000, rows=1, length=32768, dtype=torch.bfloat16),
        "heavy": llama(layers=24, width=2048, words=128256, rows=2, length=1024, dtype=torch.bfloat16),
        "gpt2": gpt2(layers=12, width=768, words=50257, rows=8, length=1024),
        "resnet": resnet_50(rows=128, side=224),
    },
}
