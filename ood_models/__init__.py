"""The science of MOOD: data, networks, detectors and metrics. It needs no running service."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ood_models.api import OODDetector, features_of

__all__ = ["OODDetector", "features_of"]


def __getattr__(name: str) -> Any:
    """Import the API on first use: PyTorch takes seconds, and `mood --help` needs none of it."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module("ood_models.api"), name)
