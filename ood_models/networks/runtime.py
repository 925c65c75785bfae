"""Where a network runs, and in which arithmetic."""

from dataclasses import dataclass

import torch

from ood_models.errors import UserError


@dataclass(frozen=True)
class Runtime:
    device: str
    precision: str

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.precision)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, self.dtype, enabled=self.precision != "float32")


def choose_runtime(device: str = "auto", precision: str = "auto") -> Runtime:
    """`auto` is CUDA, else MPS, else the CPU, in the 16-bit type that it has instructions for."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if device == "auto":
        device = next(name for name in present if present[name])
    if not present[device]:
        raise UserError(f"PyTorch finds no {device} device here. Leave out --device.")
    return Runtime(device, _fastest_precision(device) if precision == "auto" else precision)


def _fastest_precision(device: str) -> str:
    if device == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if device == "mps":
        return "float16"
    features = torch.cpu.get_capabilities()
    return "bfloat16" if features.get("avx512_bf16") or features.get("amx_bf16") else "float32"
