"""Faster inference for ViT and BEiT: the same function, with constants folded into the weights."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.layers import Attention, Mlp
from timm.models import beit, vision_transformer
from torch import nn
from torch.nn import functional

from ood_models.inference.runtime import Runtime
from ood_models.networks.architectures import unfuse_attention


def optimise_for_inference(
    model: Any, runtime: Runtime, gradients: bool = False, taps: Sequence[int] = ()
) -> Any:
    """Freeze the model, move it to the runtime's device and swap in faster blocks, in place.

    On a CPU the weights take the runtime's type. Other devices run under autocast. With `gradients`
    the blocks stay in PyTorch, so that the input can be differentiated. With `taps`, a plain
    transformer's blocks give the outputs of those numbered blocks, side by side.
    """
    model.requires_grad_(False).to(runtime.device).to(memory_format=torch.channels_last)
    if is_plain_transformer(model):
        needed = model.blocks[: max(taps) + 1] if taps else model.blocks
        blocks: list[Any] = [_FoldedBlock(block) for block in needed]
        blocks[-1].class_token_only = model.global_pool == "token" and not taps
        if runtime.uses_openvino and not gradients:
            # OpenVINO is installed only on x86.
            from ood_models.inference.openvino_blocks import CompiledBlocks

            blocks = [CompiledBlocks(blocks, runtime.precision, runtime.uses_int8, taps)]
        elif taps:
            blocks = [_TappedBlocks(blocks, taps)]
        model.blocks = nn.Sequential(*blocks)
    if runtime.device == "cpu" and runtime.precision != "float32":
        unfuse_attention(model.to(runtime.dtype))
    return model


def is_plain_transformer(model: Any) -> bool:
    """Whether this is a timm ViT or BEiT with only the standard parts that `_FoldedBlock` knows."""
    kind = type(model)
    if kind is vision_transformer.VisionTransformer:
        usual: tuple[type, ...] = vision_transformer.Block, Attention, Mlp
    elif kind is beit.Beit and model.rel_pos_bias is None:
        usual = beit.Block, beit.Attention, Mlp
    else:
        return False
    for block in model.blocks:
        parts = block, getattr(block, "attn", None), getattr(block, "mlp", None)
        if tuple(map(type, parts)) != usual:
            return False
        extras = [getattr(block.attn, name, None) for name in ("q_norm", "norm", "gate")]
        if any(type(each) not in (type(None), nn.Identity) for each in (*extras, block.mlp.norm)):
            return False
        if type(block.mlp.act) is not nn.GELU or block.mlp.act.approximate != "none":
            return False
        norms = block.norm1, block.norm2
        if not all(isinstance(each, nn.LayerNorm) and each.bias is not None for each in norms):
            return False
    return True


def _fold_scale(linear: Any, scale: Any = None, bias: Any = None) -> nn.Linear:
    """Change the layer in place to give scale·(x·Wᵀ + b). `bias`, if given, replaces b."""
    zeros = linear.weight.new_zeros(linear.out_features)
    bias = next(each for each in (bias, linear.bias, zeros) if each is not None)
    if scale is not None:
        linear.weight.mul_(scale[:, None])
        bias = bias * scale
    linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear


class _TappedBlocks(nn.Module):
    """Runs blocks in turn, and joins the outputs of those whose numbers are in `taps`."""

    def __init__(self, blocks: Sequence[nn.Module], taps: Sequence[int]) -> None:
        super().__init__()
        self.blocks, self.taps = nn.ModuleList(blocks), taps

    def forward(self, x: torch.Tensor, shared_rel_pos_bias: None = None) -> torch.Tensor:
        outputs = []
        for number, block in enumerate(self.blocks):
            x = block(x)
            outputs += [x] if number in self.taps else []
        return torch.cat(outputs, -1)


class _FoldedBlock(nn.Module):
    """A ViT or BEiT block with scales folded into its weights, and position bias precomputed."""

    class_token_only = False  # In the last block, if no other token's output is read.
    position_bias: torch.Tensor | None

    def __init__(self, block: Any) -> None:
        super().__init__()
        attention, qkv_bias, position_bias = block.attn, None, None
        if hasattr(block, "gamma_1"):  # BEiT's
            scales = block.gamma_1, block.gamma_2
            if attention.q_bias is not None:
                qkv_bias = torch.cat([attention.q_bias, attention.k_bias, attention.v_bias])
            if attention.window_size:
                position_bias = attention._get_rel_pos_bias()
        else:
            scales = getattr(block.ls1, "gamma", None), getattr(block.ls2, "gamma", None)
        query_scale = attention.qkv.weight.new_ones(attention.qkv.out_features)
        query_scale[: attention.proj.in_features] = attention.scale
        self.register_buffer("position_bias", position_bias)
        self.heads, self.fused_attn = attention.num_heads, True
        self.norm1, self.norm2 = block.norm1, block.norm2
        self.qkv = _fold_scale(attention.qkv, query_scale, qkv_bias)
        self.proj = _fold_scale(attention.proj, scales[0])
        self.fc1 = _fold_scale(block.mlp.fc1)
        self.fc2 = _fold_scale(block.mlp.fc2, scales[1])

    def forward(self, x: torch.Tensor, shared_rel_pos_bias: None = None) -> torch.Tensor:
        """(N, tokens, d) to the same shape, or to (N, 1, d) if `class_token_only`."""
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.class_token_only:
            x, q = x[:, :1], q[:, :, :1]
        bias = None if self.position_bias is None else self.position_bias[:, :, : q.shape[2]]
        if self.fused_attn:
            mixed = functional.scaled_dot_product_attention(q, k, v, bias, scale=1)
        else:
            mixed = (q @ k.mT if bias is None else (q @ k.mT).add_(bias)).softmax(-1) @ v
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.fc2(functional.gelu(self.fc1(self.norm2(x))))
