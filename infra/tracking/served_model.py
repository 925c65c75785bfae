"""The MLflow model. MLflow copies this file into each one, so it imports nothing from `mood`."""

import io
from base64 import b64decode, b64encode
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel

from ood_models.data.decoding.decode import UnreadableImage
from ood_models.data.imageset import Encoded
from ood_models.patches.heatmap import Heatmap
from ood_models.serving.saved_detector import SavedDetector


def _decode(text: Any) -> Encoded:
    """The bytes of base64 text or a data URL, else an UnreadableImage. Never read as a path."""
    try:
        return b64decode("".join(text.rpartition(";base64,")[2].split()), validate=True)
    except (ValueError, AttributeError):
        return UnreadableImage("not base64 text")


def _encode(heatmap: Heatmap) -> str:
    """The map as a float16 .npy file, in base64."""
    np.save(file := io.BytesIO(), heatmap.pixels().astype(np.float16))
    return b64encode(file.getvalue()).decode()


class DetectorModel(PythonModel):
    """A saved detector behind MLflow's pyfunc interface."""

    def load_context(self, context: Any) -> None:
        """Load the detector, and set up the one thread on which all requests are scored."""
        trusted = context.model_config["trust_code"]  # True only if it was logged with code.
        self.detector = SavedDetector.load(context.artifacts["detector"], trusted)
        # Each thread that calls PyTorch gets its own thread pool, and two pools slow each other.
        self.worker = ThreadPoolExecutor(1)

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        """Score the base64 images in the `image` column. `params` may set `tpr` and `maps`."""
        params, columns = params or {}, list(self.detector.columns)
        scored = self.detector.results(map(_decode, model_input["image"]), params.get("tpr"))
        rows = [
            row | ({"map": _encode(heatmap)} if heatmap and params.get("maps") else {})
            for row, heatmap, _ in self.worker.submit(lambda: list(scored)).result()
        ]
        columns += ["map"] if self.detector.inspector else []
        # As objects, so that what is missing becomes JSON's null.
        return pd.DataFrame(
            [[row.get(c) for c in columns] for row in rows], columns=columns, dtype=object
        )


set_model(DetectorModel())
