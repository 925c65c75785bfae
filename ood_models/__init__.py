"""The science of MOOD: data, networks, detectors and metrics. It needs no running service."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ood_models.api import OODDetector, audit, features_of
    from ood_models.estimator import EmbeddingDetector

__all__ = ["EmbeddingDetector", "OODDetector", "audit", "features_of"]


def __getattr__(name: str) -> Any:
    """Import the API on first use: PyTorch takes seconds, and `mood --help` needs none of it."""
    if name not in __all__:
        raise AttributeError(name)
    module = "estimator" if name == "EmbeddingDetector" else "api"
    return getattr(import_module(f"ood_models.{module}"), name)
