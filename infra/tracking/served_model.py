"""The MLflow model. MLflow copies this file into each one, so it imports nothing from `mood`."""

from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel

from ood_models.data.decoding.decode import UnreadableImage
from ood_models.data.imageset import Encoded
from ood_models.serving.saved_detector import Row, SavedDetector


def _decoded(text: Any) -> Encoded:
    """Base64, or a data URL. It is never read as a path."""
    try:
        return b64decode("".join(text.rpartition(";base64,")[2].split()), validate=True)
    except (ValueError, AttributeError):
        return UnreadableImage("not base64 text")


class Served(PythonModel):
    def load_context(self, context: Any) -> None:
        trusted = context.model_config["trust_code"]  # True only if it was logged with code.
        self.bundle = SavedDetector.load(context.artifacts["detector"], trusted)
        # Each thread that calls PyTorch gets a team of its own, and two teams slow each other.
        self.worker = ThreadPoolExecutor(1)

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        judged = self.bundle.rows(map(_decoded, model_input["image"]), (params or {}).get("tpr"))
        rows: list[Row] = self.worker.submit(lambda: list(judged)).result()
        columns = [
            "score",
            "p_value",
            "is_ood",
            "error",
            *(["class"] if self.bundle.classes else []),
        ]
        # As objects, so that what is missing becomes JSON's null.
        return pd.DataFrame(
            [[row.get(c) for c in columns] for row in rows], columns=columns, dtype=object
        )


set_model(Served())
