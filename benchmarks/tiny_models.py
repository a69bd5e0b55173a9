"""Tiny versions of published architectures: each one's default configuration, with its sizes made small."""

import copy
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as hf
from safetensors.torch import save_model
from torch import Tensor, nn

from tests.support import zoo


def _all(value: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


# Configurations have many names for one thing.
SMALL = {
    **_all(zoo.WORDS, "vocab_size decoder_vocab_size"),
    **_all(32, "hidden_size d_model n_embd emb_dim dim embedding_size word_embed_proj_dim pooler_hidden_size"),
    **_all(48, "intermediate_size d_ff ffn_dim n_inner d_inner dff hidden_dim ffn_hidden_size"),
    **_all(48, "encoder_ffn_dim decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size"),
    **_all(2, "num_hidden_layers n_layer n_layers num_layers num_key_value_heads num_experts_per_tok"),
    **_all(1, "encoder_layers decoder_layers num_decoder_layers"),
    **_all(4, "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads"),
    **_all(4, "num_local_experts num_experts n_routed_experts rotary_dim"),
    **_all(8, "head_dim d_kv d_head patch_size num_mel_bins"),
    **_all(64, "max_position_embeddings n_positions"),
    **_all(32, "image_size projection_dim"),
    **zoo.SPECIAL_TOKENS,
    "use_cache": False,
}
IMAGE_TOKEN = zoo.WORDS - 1
TOKENS_PER_IMAGE = 4
TEXT = zoo.DECODER | zoo.SPECIAL_TOKENS | {"head_dim": 8}
VISION = zoo.ENCODER | {"image_size": 32, "patch_size": 16}
STAGES = {"depths": [1, 1], "hidden_sizes": [16, 32]}
OWN_SETTINGS: dict[str, dict[str, Any]] = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "deepseek_v3": {"num_key_value_heads": 4, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 1}
    | _all(8, "q_lora_rank kv_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim"),
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 4},
    "mobilebert": _all(16, "embedding_size intra_bottleneck_size"),
    "longformer": {"attention_window": 4, "num_hidden_layers": 1},
    "m2m_100": {"encoder_layers": 4, "decoder_layers": 2},  # enough for LayerDrop to skip some within three steps
    "whisper": {"max_source_positions": 20, "apply_spec_augment": True},
    "llava": {"text_config": TEXT, "vision_config": VISION, "image_token_index": IMAGE_TOKEN},
    "paligemma": {
        "text_config": TEXT,
        "vision_config": VISION | {"vision_use_head": False},
        "image_token_index": IMAGE_TOKEN,
    },
    "gemma3": {
        "text_config": TEXT | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": VISION | {"patch_size": 8, "vision_use_head": False},
        "image_token_index": IMAGE_TOKEN,
        "mm_tokens_per_image": TOKENS_PER_IMAGE,
    },
    "qwen2_5_vl": {
        "text_config": TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        "vision_config": _all(32, "hidden_size intermediate_size out_hidden_size")
        | {"depth": 2, "num_heads": 4, "patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1]},
        "image_token_id": IMAGE_TOKEN,
    },
    "swin": {"depths": [2, 1], "num_heads": [2, 4], "embed_dim": 16, "patch_size": 4, "window_size": 4},
    "swinv2": {"depths": [2, 1], "num_heads": [2, 4], "embed_dim": 16, "patch_size": 4, "window_size": 4},
    "convnext": STAGES | {"num_stages": 2, "patch_size": 4},
    "convnextv2": STAGES | {"num_stages": 2, "patch_size": 4},
    "resnet": STAGES,
    "regnet": STAGES | {"groups_width": 8},
    "mobilenet_v1": {"depth_multiplier": 0.25, "image_size": 64},
    "poolformer": STAGES | {"num_encoder_blocks": 2},
    "segformer": STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "sr_ratios": [2, 1]},
}


class Task(NamedTuple):
    build: Callable[[str], nn.Module]  # given an architecture
    batch: Callable[[int, int], dict[str, Tensor]]  # given rows and a length
    architectures: str
    loss: Callable[..., Tensor] = zoo.own_loss


def from_config(auto_class: Any) -> Callable[[str], nn.Module]:
    return lambda architecture: auto_class.from_config(tiny_config(architecture))


def tiny_config(architecture: str) -> hf.PreTrainedConfig:
    defaults = hf.AutoConfig.for_model(architecture).to_dict()
    settings = {name: value for name, value in SMALL.items() if name in defaults} | OWN_SETTINGS.get(architecture, {})
    if defaults.get("is_encoder_decoder"):
        settings["decoder_start_token_id"] = 1
    return hf.AutoConfig.for_model(architecture, **copy.deepcopy(settings))  # configurations write to nested ones


def captions(image_tokens: Tensor, length: int) -> dict[str, Tensor]:
    """Padded text in which each row has its number of image tokens, from a position that differs by row."""
    rows, positions = len(image_tokens), torch.arange(length)
    starts = torch.randint(1, 3, (rows, 1))
    is_image = (starts <= positions) & (positions < starts + image_tokens[:, None])
    is_used = positions < length - torch.randint(2, (rows, 1))
    ids = torch.randint(3, IMAGE_TOKEN, (rows, length)).masked_fill(is_image, IMAGE_TOKEN)
    return {"input_ids": ids, "attention_mask": is_used.long(), "labels": ids.masked_fill(is_image | ~is_used, -100)}


def captioned_images(rows: int, length: int) -> dict[str, Tensor]:
    return captions(torch.full([rows], TOKENS_PER_IMAGE), length) | {"pixel_values": torch.randn(rows, 3, 32, 32)}


def typed_captioned_images(rows: int, length: int) -> dict[str, Tensor]:
    batch = captioned_images(rows, length)
    return batch | {"token_type_ids": (batch["input_ids"] == IMAGE_TOKEN).long()}


def captioned_patches(rows: int, length: int) -> dict[str, Tensor]:
    """Images whose sizes differ by row and shrink with the length. Four patches make a token."""
    sides = [(4, 6), (6, 2), (2, 4), (4, 4)] if length > 10 else [(4, 4), (2, 2), (2, 6), (4, 2)]
    grids = torch.tensor([(1, *sides[row % len(sides)]) for row in range(rows)])
    patches = grids.prod(1)
    batch = captions(patches // 4, length)
    return batch | {
        "pixel_values": torch.randn(int(patches.sum()), 3 * 2 * 2 * 2),  # channels, frames, height and width
        "image_grid_thw": grids,
        "mm_token_type_ids": (batch["input_ids"] == IMAGE_TOKEN).int(),
    }


def sentence_ranker(_architecture: str) -> nn.Module:
    """A BERT with mean pooling, inside its loss, which is the module that the library's trainer calls."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    with tempfile.TemporaryDirectory() as folder:  # the library builds only from saved models
        bert = hf.AutoModel.from_config(tiny_config("bert"))
        bert.config.save_pretrained(folder)
        save_model(bert, f"{folder}/model.safetensors")  # `save_pretrained` would write on rank 0 alone
        hf.BertTokenizer().save_pretrained(folder)
        return MultipleNegativesRankingLoss(SentenceTransformer(folder, device="cpu", local_files_only=True))


def sentence_pairs(rows: int, length: int) -> dict[str, Tensor]:
    queries, answers = zoo.padded_tokens(rows, length - 3), zoo.padded_tokens(rows, length)
    return {
        "queries": queries["input_ids"],
        "query_mask": queries["attention_mask"],
        "answers": answers["input_ids"],
        "answer_mask": answers["attention_mask"],
    }


def ranking_loss(model: nn.Module, queries: Tensor, query_mask: Tensor, answers: Tensor, answer_mask: Tensor) -> Tensor:
    columns = [(queries, query_mask), (answers, answer_mask)]
    return model([{"input_ids": ids, "attention_mask": mask} for ids, mask in columns], labels=None)


def monai_unet(_architecture: str) -> nn.Module:
    from monai.networks.nets import UNet

    return UNet(spatial_dims=3, in_channels=1, out_channels=3, channels=(4, 8, 8), strides=(2, 2), num_res_units=1)


def volumes(rows: int, _length: int) -> dict[str, Tensor]:
    return {"image": torch.randn(rows, 1, 8, 8, 8), "label": torch.randint(3, (rows, 1, 8, 8, 8))}


def dice_loss(model: nn.Module, image: Tensor, label: Tensor) -> Tensor:
    from monai.losses import DiceLoss

    return DiceLoss(to_onehot_y=True, softmax=True)(model(image), label)


TASKS = {
    "Causal language": Task(
        from_config(hf.AutoModelForCausalLM),
        zoo.padded_tokens,
        "biogpt bloom codegen cohere deepseek_v3 falcon gemma gemma2 gemma3_text glm4 gpt2 gpt_bigcode gpt_neo "
        "gpt_neox gpt_oss gptj granite llama mamba mamba2 mistral mixtral mpt nemotron olmo2 olmoe opt phi phi3 qwen2 "
        "qwen2_moe qwen3 qwen3_moe smollm3 stablelm starcoder2 xglm",
    ),
    "Masked language": Task(
        from_config(hf.AutoModelForMaskedLM),
        zoo.padded_tokens,
        "albert bert convbert deberta-v2 distilbert electra longformer mobilebert modernbert mpnet roberta roformer",
    ),
    "Sequence to sequence": Task(
        from_config(hf.AutoModelForSeq2SeqLM),
        zoo.translations,
        "bart blenderbot longt5 m2m_100 marian mbart mt5 pegasus t5",
    ),
    "Images": Task(
        from_config(hf.AutoModelForImageClassification),
        zoo.images,
        "beit convnext convnextv2 dinov2 mobilenet_v1 poolformer regnet resnet segformer swin swinv2 vit",
    ),
    "Speech": Task(from_config(hf.AutoModelForSpeechSeq2Seq), zoo.speech, "whisper"),
    "Images and text": Task(from_config(hf.AutoModelForImageTextToText), captioned_images, "llava"),
    "Images and text, with token types": Task(
        from_config(hf.AutoModelForImageTextToText), typed_captioned_images, "gemma3 paligemma"
    ),
    "Images of any size and text": Task(from_config(hf.AutoModelForImageTextToText), captioned_patches, "qwen2_5_vl"),
    "Sentence embeddings": Task(sentence_ranker, sentence_pairs, "sentence-transformers", ranking_loss),
    "Segmentation": Task(monai_unet, volumes, "monai-unet", dice_loss),
}
TASK_OF = {name: task for task in TASKS.values() for name in task.architectures.split()}


def build(architecture: str) -> nn.Module:
    torch.manual_seed(0)
    return TASK_OF[architecture].build(architecture).train()
