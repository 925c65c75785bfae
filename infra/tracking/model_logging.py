"""A saved detector as an MLflow model."""

import re
import shlex
import tempfile
from base64 import b64encode
from importlib.metadata import version
from pathlib import Path

import numpy as np

import ood_models
from mood.infra import workspace
from mood.infra.tracking.mlflow_runs import DESCRIPTION, Run, client, tracking_uri
from ood_models.data.decoding.decode import png
from ood_models.inference.runtime import has_openvino
from ood_models.reports import info
from ood_models.reports.tables import escape_markdown
from ood_models.serving.saved_detector import SavedDetector

MLFLOW_TYPES = {"bool": "boolean", "int64": "long"}  # where Arrow's names differ
REQUIREMENTS = (
    "filelock",
    "imagecodecs",
    "mlflow",
    "numpy",
    "pandas",
    "pillow",
    "pyarrow",
    "pydicom",
    "safetensors",
    "scipy",
    "threadpoolctl",
    "tifffile",
    "timm",
    "torch",
    "torchvision",
)


def log_model(run: Run, detector: SavedDetector, folder: Path) -> str:
    """Log the detector saved in `folder` as an MLflow pyfunc model, and return the model's URI.

    The model carries its own copy of `ood_models`.
    """
    import pandas as pd
    from mlflow import pyfunc
    from mlflow.entities import LoggedModelOutput
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    outputs = {name: MLFLOW_TYPES.get(kind, kind) for name, kind in detector.columns.items()}
    params = [ParamSpec("tpr", "double", detector.tpr)]
    if detector.inspector:
        outputs["map"], params = "string", [*params, ParamSpec("maps", "boolean", False)]
    signature = ModelSignature(
        Schema([ColSpec("string", "image")]),
        Schema([ColSpec(kind, name, required=False) for name, kind in outputs.items()]),
        ParamSchema(params),
    )
    grey = b64encode(png(np.full((8, 8, 3), 128, np.uint8))).decode()  # None of the user's images.
    requirements = [f"{n}=={version(n).partition('+')[0]}" for n in REQUIREMENTS]
    if has_openvino():
        requirements.append(f"openvino=={version('openvino')}; platform_machine == 'x86_64'")
    with tempfile.TemporaryDirectory() as scratch:
        pyfunc.save_model(
            saved := str(Path(scratch, "model")),
            python_model=str(Path(__file__).with_name("served_model.py")),
            code_paths=[str(Path(ood_models.__file__).parent)],
            artifacts={"detector": str(folder)},
            model_config={"trust_code": detector.runs_code},
            signature=signature,
            input_example=pd.DataFrame({"image": [grey]}),
            pip_requirements=requirements,
        )
        mlflow = client()
        facts = {row[0]: row[1] for row in info.tables(info.describe(detector))[0].rows}
        name = re.sub(r"[^\w-]", "_", folder.name)
        model = mlflow.create_logged_model(run.experiment_id, name, run.run_id, params=facts)
        mlflow.set_logged_model_tags(
            model.model_id, {DESCRIPTION: about(detector, model.model_uri)}
        )
        mlflow.log_outputs(run.run_id, [LoggedModelOutput(model.model_id, 0)])
        mlflow.log_model_artifacts(model.model_id, saved)
        mlflow.finalize_logged_model(model.model_id, "READY")
    return model.model_uri


def about(detector: SavedDetector, uri: str) -> str:
    """In Markdown: what the model at `uri` was fitted on, its threshold, and how to call it."""
    facts = info.describe(detector)
    where = f" in {facts['data']}" if facts["data"] else ""
    fitted = (
        f"Fitted on {facts['images']:,} normal images{where}. An image is OOD if it scores above "
        f"{facts['threshold']:.4g}, which keeps {100 * detector.tpr:g}% of normal ones."
    )
    return f"""{escape_markdown(fitted)}

```sh
mood score {uri} IMAGES --out scores.csv
mlflow models serve --env-manager local -p 5001 -m {uri}
```

The server takes `{{"inputs": {{"image": ["BASE64"]}}}}` at `/invocations`, and gives each image's
`score`, `p_value` and `is_ood`.
"""


def serving_command(uri: str) -> str:
    """The shell command that serves the logged model over HTTP."""
    place = shlex.quote(workspace.without_credentials(tracking_uri()))
    return f"MLFLOW_TRACKING_URI={place} mlflow models serve --env-manager local -p 5001 -m {uri}"
