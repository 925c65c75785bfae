"""Known bad images: what they gain, and that they cost nothing."""

import numpy as np
import pytest

from ood_models import OODDetector
from ood_models.detectors import load_detector, make_detector
from ood_models.detectors.known_bad import KnownBad, Likeness
from ood_models.errors import UserError
from ood_models.evaluation.lift import Lift
from ood_models.storage.artifact import Artifact
from samples import features, picture, plate


def draws(seed, count, along=None, by=0):
    """Rows whose noise varies in strength, which hides a deviation along one axis."""
    random = np.random.default_rng(seed)
    rows = 5 + random.normal(size=(count, 200)) * random.uniform(0.6, 1.4, (count, 1))
    rows[:, along] += by
    return features(rows)


def lift_for(bad):
    base, fit, held_out = make_detector("mahalanobis"), draws(0, 600), draws(1, 200)
    likeness = Likeness(base.fit(fit), bad.embeddings.tolist()).fit(fit)
    np.fill_diagonal(matches := likeness.matches(bad), -np.inf)
    normal = np.stack([base.score(held_out), likeness.score(held_out)])
    lift = Lift.of(normal, np.stack([base.score(bad), matches.max(1)]), 0.95)
    return lift, base, KnownBad(base, likeness.examples, lift.scale, lift.offset).fit(fit), held_out


def test_their_kind_is_caught_more_often_and_nothing_else_changes(store):
    lift, base, helped, held_out = lift_for(draws(2, 5, 0, 12))
    helped.save(Artifact(store, "d"))
    loaded = load_detector("mahalanobis", Artifact(store, "d"))
    assert lift.helps

    def caught(detector, images):
        return detector.score(images) > np.sort(detector.score(held_out))[190]

    own, other, normal = draws(3, 500, 0, 12), draws(4, 500, 1, 12), draws(5, 2000)
    assert (~caught(loaded, own)).sum() < 0.5 * (~caught(base, own)).sum()
    assert (caught(loaded, other) >= caught(base, other)).all()
    assert caught(loaded, normal).mean() - caught(base, normal).mean() < 0.003


def test_unrelated_ones_are_not_used():
    assert not lift_for(draws(2, 5))[0].helps


def faint(seed, top):
    pixels = plate(seed, (48, 48))
    pixels[top : top + 8, 16:24, 0] += 30
    return pixels


def test_patches_learn_a_faint_defect_wherever_it_is(backbone, tmp_path):
    normal = [plate(seed, (48, 48)) for seed in range(30)]
    plain, taught = (
        OODDetector(backbone=backbone, precision="float32", patches="bank:size=512").fit(
            normal, bad=bad
        )
        for bad in (None, [faint(100 + n, 8 * n) for n in range(5)])
    )
    taught.save(tmp_path / "d")
    taught, fresh = OODDetector.load(tmp_path / "d"), [faint(n, n % 40) for n in range(200, 240)]
    assert taught.info()["known_bad"] == 5
    assert (~taught.predict(fresh)).sum() < 0.5 * (~plain.predict(fresh)).sum()
    assert taught.predict([plate(seed, (48, 48)) for seed in range(300, 340)]).mean() < 0.15
    assert taught.update(add=plate(999, (48, 48))).predict(fresh).mean() > 0.5


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([picture(1, 0)] * 2, "2 to 100 distinct"),
        ([picture(1, 0), picture(0, 0)], "also normal"),
        ([picture(1, 0), b"text"], "unreadable"),
    ],
)
def test_bad_images_that_cannot_serve_are_refused(backbone, bad, message):
    with pytest.raises(UserError, match=message):
        OODDetector(backbone=backbone).fit([picture(0, n) for n in range(20)], bad=bad)
