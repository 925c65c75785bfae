"""Data in MVTec AD's layout, through a fit, a sweep and the logged model."""

import io
import shutil
from base64 import b64decode, b64encode
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mood.flows.fit import fit
from mood.flows.sweep import one_class_sweep
from mood.infra.tracking.mlflow_runs import client
from mood.infra.workspace.locations import run_folder
from ood_models.serving.export import export
from samples import category, encode, plate

pytestmark = [pytest.mark.services, pytest.mark.usefixtures("services")]
SPOTTED = encode(plate(9, spot=(8, 16, 24, 32)))


def test_a_fit_measures_the_test_split_and_its_model_returns_maps(backbone, tmp_path):
    from mlflow import pyfunc

    summary = fit(category(tmp_path / "p"), out=tmp_path / "d", backbone=backbone, patch_side=96)
    (ood,) = summary["ood"]
    assert [(k["name"], k["images"], k["caught"]) for k in ood["kinds"]] == [
        ("spot", 3, 1),
        ("stripe", 1, 1),
    ]
    assert (ood["masked"], ood["pixel_auroc"] > 0.97, ood["aupro"] > 0.9) == (3, True, True)
    assert "Heatmaps of test images" in Path(summary["report"]).read_text()
    logged = client().get_logged_model(summary["model_uri"].removeprefix("models:/"))
    model = pyfunc.load_model(logged.artifact_location)
    rows = model.predict(pd.DataFrame({"image": [b64encode(SPOTTED).decode(), ""]}), {"maps": True})
    found = np.load(io.BytesIO(b64decode(rows["map"][0])))
    assert (found.shape, found[24, 16] > 1, rows["map"][1]) == ((96, 96), True, None)


def test_a_folder_of_categories_is_swept_against_each_ones_defects(backbone, tmp_path):
    for name, count in ("lid", 20), ("tile", 22):
        category(tmp_path / name, count)
    shutil.copytree(tmp_path / "lid/test/spot", tmp_path / "lid/train/defect")
    summary = one_class_sweep(tmp_path, backbone=backbone, patches="bank")
    assert summary["provenance"]["train_images"] == 42
    assert [(row["name"], row["auroc"]) for row in summary["classes"]] == [("lid", 1), ("tile", 1)]
    assert "auroc_matrix.png" not in run_folder(summary["mlflow_run_id"]).names()
    lid = summary["defects"][0]
    assert ([k["name"] for k in lid["kinds"]], lid["masked"]) == (["lid/spot", "lid/stripe"], 3)
    (row,) = export(run_folder(summary["mlflow_run_id"]), "tile", None, None).rows([SPOTTED])
    assert row["is_ood"] and row["box_left"] < 16 < row["box_right"]
