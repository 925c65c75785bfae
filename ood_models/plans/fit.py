"""One detector from the user's own images."""

from dataclasses import dataclass, replace

import numpy as np

from ood_models.data.datasets import TEST, TRAIN, Source, inspection_tests, open_images, open_path
from ood_models.data.decoding.decode import UnreadableImage, decode
from ood_models.data.imageset import ImageSet
from ood_models.data.packs import concatenate
from ood_models.data.sources.verdicts import is_good, split_ood_and_normal
from ood_models.data.split import fewest_to_cross_fit, hold_out, make_split
from ood_models.detectors import check_needs
from ood_models.errors import UserError, list_names
from ood_models.evaluation.lift import FEWEST_BAD, MOST_BAD
from ood_models.evaluation.patch_fitting import PatchPlan
from ood_models.features.references import BAD
from ood_models.networks.network import Network
from ood_models.plans import choices
from ood_models.plans.base import Environment, Plan
from ood_models.plans.patches import plan_patches
from ood_models.serving.saved_detector import check_destination
from ood_models.settings import FitSettings
from ood_models.settings.methods import feature_detectors

SMALLEST_CLASS = 10


@dataclass(frozen=True, kw_only=True)
class FitPlan(Plan[FitSettings]):
    """Each --ood set is among the tests as `ood NAME`, and its normal part as `normal NAME`."""

    detector: str
    patches: PatchPlan | None


def plan_fit(settings: FitSettings, source: Source, here: Environment) -> FitPlan:
    """Open the data that `mood fit` names, and plan the fit with `plan_detector`."""
    if not (settings.dataset and settings.out):
        raise UserError(
            "Name the normal images, and with --out the folder to save the detector in."
        )
    check_destination(settings.out, settings.overwrite)
    train = open_images(source, TRAIN, keep_anomalous=bool(settings.arch))
    held_out = open_images(here.find(settings.calibration), TEST) if settings.calibration else None
    sources = {name: here.find(name) for name in settings.ood}
    ood = {
        n: open_images(s, TEST).first_per_class(settings.test_per_class) for n, s in sources.items()
    }
    if not ood and (own := inspection_tests(source)):
        sources, ood = {"test": source}, {"test": own.first_per_class(settings.test_per_class)}
    plan = plan_detector(settings, train, held_out, here)
    tests = dict(plan.images.tests)
    lists = filter(None, (plan.images.train, plan.images.held_out, *tests.values()))
    known = {name for each in lists for name in ImageSet.load(each).digests}
    notes = choices.label_leak(plan.network, ood) + choices.notes_on(plan.network, *ood.values())
    for name, images in ood.items():
        if seen := len(images) - len(fresh := images.without(known)):
            notes.append(f"{seen:,} images of {name} were fitted on, and are left out.")
        parts = split_ood_and_normal(
            fresh, train.classes, sources[name].path.is_relative_to(source.path)
        )
        for kind, part in zip(("ood", "normal"), parts, strict=True):
            if len(part):
                tests[f"{kind} {name}"] = part.save(here.store)
    notes = list(dict.fromkeys(plan.notes + notes))
    return replace(plan, dataset=source.name, images=replace(plan.images, tests=tests), notes=notes)


def plan_detector(
    settings: FitSettings,
    train: ImageSet,
    held_out: ImageSet | None,
    here: Environment,
    network: Network | None = None,
    bad: ImageSet | None = None,
) -> FitPlan:
    """Choose the network and the detector. Any `network` and `bad` replace the settings'."""
    seed, tpr = settings.seed[0], settings.tpr
    train = train.first_per_class(settings.train_per_class)
    if bad is None and settings.bad:
        bad = concatenate([open_path(name, TEST) for name in settings.bad])
    known_bad = {} if bad is None else {BAD: _known_bad(bad, train, held_out)}
    if held_out is not None:
        held_out = choices.calibration_images(held_out, train, tpr)
    elif settings.arch or (network and network.classes):
        raise UserError(
            "Pass --calibration DATA: normal images that your classifier never saw. A threshold "
            "set on its training images would flag far too many fresh ones."
        )
    else:
        make_split(train.groups, train.labels, seed, tpr)

    if network:
        steps = choices.with_pixel_range(network.preprocessing, train)
        network = replace(network.copied_to(here.store), preprocessing=steps)
    elif settings.arch:
        labelled = train.classes if len(train.classes) > 1 else ()
        network = choices.own_classifier(settings, settings.arch, train, labelled, here.store)
    else:
        network = choices.starting_network(settings, None, train, seed, here)
    seen = network.seen()
    if held_out is not None and seen & set(held_out.digests):
        raise UserError("The network was trained on some images in --calibration. Remove them.")
    if held_out is None and seen & set(train.digests):
        train, held_out = hold_out(train, seed, tpr, seen)

    classes = sum(count >= SMALLEST_CLASS for count in train.counts().values())
    spec = settings.detector or feature_detectors(classes, bool(seen and network.classes))[0]
    detector = check_needs(spec, head=bool(network.classes))
    if len(train) < (needed := fewest_to_cross_fit(detector.fewest_images)):
        raise UserError(f"{spec} needs {needed} images, and there are {len(train)}.")
    images, usual = (
        here.lists(train, held_out, **known_bad),
        not (settings.detector or settings.arch),
    )
    patches = plan_patches(settings, train, network, here.hardware, usual)
    facts = {"detector": spec, "train_fingerprint": train.fingerprint}
    return FitPlan(
        settings=settings,
        dataset="",
        hardware=here.hardware,
        network=network,
        images=images,
        facts=facts | (patches.facts if patches else {"patches": "none"}),
        notes=choices.notes_on(network, train, held_out, *known_bad.values()),
        detector=spec,
        patches=patches,
    )


def _known_bad(bad: ImageSet, *normal: ImageSet | None) -> ImageSet:
    """Check the images of --bad, and keep one of any copies."""
    digests = {name for each in normal if each for name in each.digests}
    wrong = np.array(list(map(is_good, bad.classes)))[bad.labels] & (len(bad.classes) > 1)
    if (wrong := wrong | np.isin(bad.digests, list(digests))).any():
        raise UserError(f"--bad has images that are also normal: {list_names(bad.ids[wrong], 3)}.")
    bad = bad.take(np.sort(np.unique(bad.digests, return_index=True)[1]))
    if not FEWEST_BAD <= len(bad) <= MOST_BAD:
        raise UserError(
            f"--bad takes {FEWEST_BAD} to {MOST_BAD} distinct images, not {len(bad):,}: each is "
            "tested against the others."
        )
    for name, data in zip(bad.ids, bad.encoded(), strict=True):
        try:
            decode(data)
        except UnreadableImage as reason:
            raise UserError(f"{name}, in --bad, is unreadable: {reason}.") from None
    return bad
