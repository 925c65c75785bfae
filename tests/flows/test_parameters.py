from pathlib import Path

import pytest

from mood.flows.parameters import resolve
from ood_models.errors import UserError
from ood_models.settings import SweepSettings


def test_flags_win_over_config_over_preset_over_defaults(tmp_path):
    config = tmp_path / "c.toml"
    config.write_bytes(
        b'\xef\xbb\xbfpreset = "paper"\r\ncrop = false\r\nseed = 3\r\nimage-size = 448'
    )
    settings = resolve(SweepSettings, {"config": config, "seed": [0], "tpr": None})
    assert (settings.seed, settings.crop, settings.image_size) == ((0,), False, 448)
    assert (settings.superclasses, settings.tpr) == ("csi", 0.95)


def test_values_arrive_as_each_interface_spells_them():
    given = {"dataset": Path("a/b"), "classes": [3, "3", "x"], "detector": "knn"}
    settings = resolve(SweepSettings, given)
    assert (settings.dataset, settings.classes, settings.detector) == ("a/b", ("3", "x"), ("knn",))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tpr": 95}, "such as 0.95"),
        ({"tpr": float("nan")}, "between 0 and 1"),
        ({"train_per_class": 0}, "--train-per-class must be above 0"),
        ({"image_size": "big"}, "--image-size is such as 224"),
        ({"preset": "fats"}, "Did you mean 'fast'"),
        ({"backbon": "x"}, "Did you mean 'backbone'"),
        ({"superclasses": "x"}, "'standard' or 'csi'"),
        ({"config": "absent.toml"}, "Cannot read absent.toml"),
    ],
)
def test_a_wrong_setting_names_the_fix(given, message):
    with pytest.raises(UserError, match=message):
        resolve(SweepSettings, given)
