"""Where a network runs, and in which arithmetic."""

from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from typing import Self

import torch

from ood_models.errors import UserError, unknown_name
from ood_models.networks.network import Network
from ood_models.networks.weights import DINOV2_B, DINOV2_S

# Where int8 is known to keep the AUROC: the released DINOv2-S and DINOv2-B, from this size up.
INT8_SMALLEST_SIZE = 112
INT8_FINGERPRINTS = DINOV2_S, DINOV2_B
PRECISIONS = ("auto", "int8", "float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Runtime:
    """The device and the floating-point type in which networks run."""

    device: str
    precision: str
    int8: bool = False  # whether extraction may use int8; `for_network` settles it

    def for_network(self, network: Network, gradients: bool = False) -> Self:
        """This runtime, with int8 only for the weights and sizes that it is validated on."""
        suits = network.fingerprint in INT8_FINGERPRINTS and not gradients
        large = network.preprocessing.size >= INT8_SMALLEST_SIZE
        return replace(self, int8=self.int8 and suits and large)

    def effective_precision(self, network: Network, gradients: bool = False) -> str:
        """`int8` or the floating-point type: the name under which features are cached."""
        return "int8" if self.for_network(network, gradients).int8 else self.precision

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.precision)

    @property
    def uses_int8(self) -> bool:
        """Whether this process runs linear layers in int8. Checked on each node, as CPUs differ."""
        return self.int8 and _cpu_runs_int8()

    @property
    def uses_openvino(self) -> bool:
        """Whether transformer blocks are compiled, which pays only in int8 or native bfloat16."""
        quick = (self.device, self.precision) == ("cpu", "bfloat16") and _cpu_has_bfloat16()
        return self.uses_int8 or (quick and has_openvino())

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, self.dtype, enabled=self.precision != "float32")


@cache
def machine_cores() -> int:
    """PyTorch's thread count, asked once: a thread that starts during extraction is told 1."""
    return torch.get_num_threads()


@dataclass(frozen=True)
class Hardware:
    """What a job may use: this machine, or a cluster's workers."""

    runtime: Runtime
    cpus: int
    gpus: int
    local: bool = True

    @classmethod
    def here(cls, device: str = "auto", precision: str = "auto") -> Self:
        """This machine's."""
        runtime = choose_runtime(device, precision)
        gpus = torch.cuda.device_count() if runtime.device == "cuda" else 0
        return cls(runtime, machine_cores(), gpus)

    @property
    def devices(self) -> int:
        """How many GPUs there are or, on a CPU, how many cores."""
        return {"cuda": self.gpus, "mps": 1}.get(self.runtime.device, self.cpus)

    def workers(self, wanted: int | None) -> int:
        """How many workers train one network. More than this machine has would wait for ever."""
        if wanted is None:
            return max(self.gpus, 1) if self.local else 1
        if self.local and wanted > self.devices:
            kind = "cores" if self.runtime.device == "cpu" else "GPUs"
            raise UserError(
                f"--workers {wanted} needs as many {kind}, and this machine has {self.devices}."
            )
        return wanted


def choose_runtime(device: str = "auto", precision: str = "auto") -> Runtime:
    """Resolve `auto`: CUDA, else MPS, else the CPU, in the least precision that it runs natively.

    A saved detector may ask for `int8`, and gets the same.
    """
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if device == "auto":
        device = next(name for name in present if present[name])
    if not present[device]:
        raise UserError(f"PyTorch finds no {device} device here. Leave out --device.")
    if precision not in PRECISIONS:
        raise unknown_name("precision", precision, PRECISIONS)
    if precision not in ("auto", "int8"):
        return Runtime(device, precision)
    return Runtime(device, _fastest_precision(device), device == "cpu" and _cpu_runs_int8())


def _fastest_precision(device: str) -> str:
    if device == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if device == "mps":
        return "float16"
    return "bfloat16" if _cpu_has_bfloat16() else "float32"


def has_openvino() -> bool:
    """Whether OpenVINO is installed. `ood_models` also runs without it."""
    return find_spec("openvino") is not None


def _cpu_runs_int8() -> bool:
    """Without VNNI, int8's sums overflow."""
    return _cpu_has("avx512_vnni", "avx_vnni") and has_openvino()


def _cpu_has_bfloat16() -> bool:
    return _cpu_has("avx512_bf16", "amx_bf16")


def _cpu_has(*instructions: str) -> bool:
    return any(map(torch.cpu.get_capabilities().get, instructions))
