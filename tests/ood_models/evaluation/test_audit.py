"""Auditing data in which each problem was planted."""

import numpy as np

from ood_models import audit
from ood_models.evaluation.audit import Audit
from samples import class_folders, features, picture


def test_each_planted_problem_is_found_and_no_other():
    random = np.random.default_rng(0)
    labels, splits = np.arange(400) % 4, np.arange(400) // 300
    rows = 3 + 2 * np.eye(4, 64)[labels] * 4 + random.normal(size=(400, 64))
    rows[[10, 11]] = random.normal(size=(2, 64))
    rows[[24, 348]] = rows[[20, 40]] + random.normal(0, 0.05, (2, 64))
    labels[[50, 351]] = 0
    groups = np.arange(400).astype(str)
    groups[399] = groups[3]
    found = Audit.of(features(rows, labels), splits, groups, np.ones(400, bool))
    listed = {name: np.flatnonzero(each).tolist() for name, each in vars(found).items()}
    assert (listed["outlier"], listed["duplicate"]) == ([10, 11], [24, 348])
    assert (listed["wrong_label"], listed["leak"]) == ([50, 351], [348, 399])
    assert found.suggested[[50, 351]].tolist() == [2, 3]
    assert found.leaked_from[[348, 399]].tolist() == [40, 3]


def test_a_dataset_is_read_with_all_its_splits(backbone, tmp_path, recwarn):
    root = class_folders(tmp_path / "data")
    (root / "test/red/copy.png").write_bytes(picture(0, 3))
    (root / "train/red/green.png").write_bytes(picture(1, 500))
    (root / "train/blue/broken.png").write_bytes(b"text")
    rows = {row["path"]: row for row in audit(root, backbone=backbone)}
    assert len(rows) == 3 * 34 + 2 and "broken.png" in str(recwarn.pop(UserWarning).message)
    assert rows[str(root / "test/red/copy.png")]["leaked_from"] == str(root / "train/red/0003.png")
    wrong = [
        (row["path"], row["suggested_label"]) for row in rows.values() if row["is_wrong_label"]
    ]
    assert wrong == [(str(root / "train/red/green.png"), "green")]
