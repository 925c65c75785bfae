"""Transformers that were saved in another library's layout, converted to timm's."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from ood_models.errors import unknown_name

State = dict[str, torch.Tensor]

TRANSFORMERS_MODELS = {
    "dinov2": "vit_small_patch14_dinov2",
    "dinov2_with_registers": "vit_small_patch14_reg4_dinov2",
    "beit": "beit_base_patch16_224",
    "vit": "vit_base_patch16_224",
}
"""For each of the transformers library's model types, the timm model that is resized to match."""

_FIRST_LAYER = "embeddings.patch_embeddings.projection.weight"
_RENAMED = {
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.": "",
    r"^encoder\.layer\.": "blocks.",
    r"^encoder\.relative_position_bias": "rel_pos_bias",
    r"^layernorm": "norm",
    r"^pooler\.layernorm": "fc_norm",
    r"attention\.attention\.(relative_position_bias\.)?": "attn.",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.weights_out": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"lambda_(\d)": r"gamma_\1",
}


def to_timm_layout(state: State) -> State:
    """Convert a transformers-library DINOv2, BEiT or ViT to timm's names; others are unchanged.

    Only the backbone is kept.
    """
    prefixes = [name.removesuffix(_FIRST_LAYER) for name in state if name.endswith(_FIRST_LAYER)]
    if len(prefixes) != 1:
        return state
    renamed = {}
    for name, tensor in state.items():
        if name.startswith(prefixes[0]) and "pooler.dense" not in name:
            name = name.removeprefix(prefixes[0])
            for old, new in _RENAMED.items():
                name = re.sub(old, new, name)
            renamed[name] = tensor
    for block in [name.removesuffix("query.weight") for name in renamed if "query.weight" in name]:
        for kind in ("weight", "bias"):
            q, k, v = (renamed.pop(f"{block}{p}.{kind}", None) for p in ("query", "key", "value"))
            if q is not None and v is not None and k is not None:
                renamed[f"{block}qkv.{kind}"] = torch.cat([q, k, v])
            elif q is not None and v is not None:  # BEiT's keys have no bias.
                renamed |= {f"{block}q_bias": q, f"{block}v_bias": v}
    if "blocks.0.ls1.gamma" not in renamed:  # By this token timm knows DINOv2's own layout.
        renamed.pop("mask_token", None)
    return renamed


def transformers_architecture(config: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The timm model name and arguments that match a transformers-library `config.json`."""
    kind = config["model_type"]
    if kind not in TRANSFORMERS_MODELS:
        raise unknown_name("model_type in config.json:", kind, TRANSFORMERS_MODELS)
    args = {
        "patch_size": config["patch_size"],
        "embed_dim": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
    }
    if config.get("use_swiglu_ffn"):
        return TRANSFORMERS_MODELS[kind].replace("small", "giant"), args
    if kind in ("beit", "vit"):
        args["mlp_ratio"] = config["intermediate_size"] / config["hidden_size"]
    if kind == "beit":
        args["use_abs_pos_emb"] = config.get("use_absolute_position_embeddings", False)
        args["global_pool"] = "avg" if config.get("use_mean_pooling", True) else "token"
    return TRANSFORMERS_MODELS[kind], args


def from_beit_pretraining(state: State) -> State:
    """BEiT's pre-training-only weights in the layout of its fine-tuned ones; others unchanged.

    Each block gets a copy of the shared position bias, the token head and its LayerNorm go, and
    the LayerNorm after pooling starts afresh.
    """
    shared = state.get("rel_pos_bias.relative_position_bias_table")
    if shared is None:
        return state
    dropped = ("rel_pos_bias.", "mask_token", "lm_head.", "norm.", "cls_pt_")
    kept = {name: value for name, value in state.items() if not name.startswith(dropped)}
    for block in [name.removesuffix("qkv.weight") for name in kept if name.endswith("qkv.weight")]:
        kept[f"{block}relative_position_bias_table"] = shared.clone()
    width = state["cls_token"].shape[-1]
    return kept | {"fc_norm.weight": torch.ones(width), "fc_norm.bias": torch.zeros(width)}
