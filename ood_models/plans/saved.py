"""Jobs that start from saved detectors: evaluating and updating."""

from dataclasses import dataclass, replace
from typing import Any

from ood_models.data.datasets import TEST, TRAIN, open_path
from ood_models.data.imageset import ImageSet
from ood_models.data.packs import concatenate
from ood_models.features.references import ImageLists
from ood_models.plans.base import Environment, Plan, image_facts
from ood_models.serving.evaluate import OOD, Examples
from ood_models.serving.saved_detector import SavedDetector, check_destination, local_folder
from ood_models.serving.update import to_remove
from ood_models.settings import EvaluateSettings, UpdateSettings


@dataclass(frozen=True, kw_only=True)
class SavedPlan(Plan[Any]):
    """`images.train` holds the normal images to evaluate on, or those to add."""

    folders: dict[str, str]  # by the name that the user gave, so that an alias is read once

    def detectors(self) -> dict[str, SavedDetector]:
        """Each one, loaded for the job's device."""
        return _load(self.folders, self.settings)

    def examples(self) -> Examples:
        """An evaluation's images."""
        return Examples(ImageSet.load(self.images.train), ImageSet.load(self.images.tests[OOD]))


def _load(
    folders: dict[str, str], settings: EvaluateSettings | UpdateSettings
) -> dict[str, SavedDetector]:
    return {
        name: replace(SavedDetector.load(folder, settings.trust_code), device=settings.device)
        for name, folder in folders.items()
    }


def plan_evaluate(settings: EvaluateSettings, here: Environment) -> SavedPlan:
    """Open the detectors, and divide the images into normal and OOD."""
    folders = {name: str(local_folder(name)) for name in settings.detectors}
    detectors = list(_load(folders, settings).values())
    given = settings.normal, settings.ood, settings.labelled
    found = Examples.of(detectors, *([open_path(name, TEST) for name in each] for each in given))
    facts = image_facts(normal=found.normal, ood=found.ood)
    images = here.lists(found.normal, **{OOD: found.ood})
    return _plan(settings, here, folders, detectors, images, facts, list(found.normal.notes))


def plan_update(settings: UpdateSettings, here: Environment) -> SavedPlan:
    """Check that the detector can be updated, and list the images to add."""
    check_destination(settings.out, settings.overwrite)
    folders = {settings.detector: str(local_folder(settings.detector))}
    (saved,) = _load(folders, settings).values()
    to_remove(saved, settings.remove)
    add = concatenate([open_path(name, TRAIN) for name in settings.add] or [ImageSet.empty()])
    return _plan(
        settings, here, folders, [saved], here.lists(add), image_facts(added=add), list(add.notes)
    )


def _plan(
    settings: EvaluateSettings | UpdateSettings,
    here: Environment,
    folders: dict[str, str],
    detectors: list[SavedDetector],
    images: ImageLists,
    facts: dict[str, Any],
    notes: list[str],
) -> SavedPlan:
    return SavedPlan(
        settings=settings,
        dataset="",
        hardware=here.hardware,
        network=detectors[0].networks[0],
        images=images,
        facts=facts | {"detector_ids": [each.id for each in detectors]},
        notes=notes,
        purpose="evaluation" if images.tests else "training",
        folders=folders,
    )
