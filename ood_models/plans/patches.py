"""Whether and how to look for local defects, chosen from the normal images alone."""

import numpy as np

from ood_models.data.imageset import ImageSet
from ood_models.errors import UserError
from ood_models.evaluation.patch_fitting import PatchPlan
from ood_models.inference.patch_features import gives_patches
from ood_models.inference.runtime import Hardware, choose_runtime
from ood_models.networks.network import Network
from ood_models.patches.inspector import make_patch_detector
from ood_models.patches.view import MOST_PIXELS, Sample, View
from ood_models.settings.base import PatchSettings

SMALLEST_SIDE = 128  # Images of less than this square's area have no patches by default.


def plan_patches(
    settings: PatchSettings, train: ImageSet, network: Network, hardware: Hardware, usual: bool
) -> PatchPlan | None:
    """The patch detector and its view, or None. `usual` is false if the user chose the detector."""
    align = {"auto": None, "always": True, "never": False}[settings.align]
    asked = settings.patches != "auto" or settings.patch_side or settings.patch_weight or align
    if settings.patches == "none" or not (asked or usual):
        return None
    make_patch_detector(spec := "bank" if settings.patches == "auto" else settings.patches)
    if (settings.patch_side or 0) ** 2 > MOST_PIXELS:
        raise UserError(f"--patch-side can be at most {int(MOST_PIXELS**0.5):,}.")
    sample, steps = Sample.of(train, network.preprocessing), network.preprocessing
    if not len(sample.shapes):
        return None
    if not asked and np.median(sample.shapes.prod(axis=1)) < SMALLEST_SIDE**2:
        return None
    if steps.width or not gives_patches(network.skeleton()):
        if asked:
            raise UserError(f"{network.name} gives no square grid of patches. Pass --patches none.")
        return None
    view = View.choose(sample, steps.size, settings.patch_reduction, settings.patch_side, align)
    here = hardware.runtime if hardware.local else choose_runtime("auto", settings.precision)
    return PatchPlan(spec, view, here, settings.patch_weight)
