"""The science of MOOD: data, networks, detectors and metrics. It needs no running service."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ood_models.api import OODDetector
    from ood_models.probing import features_of

__all__ = ["OODDetector", "features_of"]
_HOMES = {"features_of": "probing", "OODDetector": "api"}


def __getattr__(name: str) -> Any:
    """PyTorch takes seconds to import, and `mood --help` imports this package."""
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(import_module(f"ood_models.{_HOMES[name]}"), name)
