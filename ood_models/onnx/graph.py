"""Writing a saved detector as an ONNX file."""

import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from ood_models.detectors import DETECTORS, Detector
from ood_models.detectors.known_bad import KnownBad
from ood_models.errors import UserError, list_names
from ood_models.evaluation.calibration import Calibration
from ood_models.inference.folded_blocks import optimise_for_inference
from ood_models.inference.runtime import Runtime
from ood_models.onnx import whole
from ood_models.onnx.patches import Patches
from ood_models.patches.heatmap import WORST_CELLS
from ood_models.patches.inspector import lessened
from ood_models.serving.saved_detector import SavedDetector
from ood_models.storage.destination import explain_write_errors, staging

OPSET = 20
LARGEST_BYTES = 2_000_000_000  # Protocol Buffers hold no more in one file.


class Graph(nn.Module):
    """From an (H, W, 3) uint8 image to its score, p-value, decision and any (H, W) map."""

    def __init__(self, saved: SavedDetector) -> None:
        super().__init__()
        network, self.saved = saved.networks[0], saved
        self.model = optimise_for_inference(network.build(), Runtime("cpu", "float32"))
        self.state = {name: torch.tensor(each) for name, each in saved.detector.state.items()}
        self.patches = Patches(saved.inspector, network) if saved.inspector else None

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        saved, state, pixels = self.saved, self.state, image.permute(2, 0, 1).float()
        inputs = whole.network_input(pixels, saved.networks[0].preprocessing)
        embedding, detector = self.model(inputs)[0].double(), _base(saved.detector)
        score, maps = whole.SCORES[type(detector)](detector, state, embedding), []
        if detector is not saved.detector:
            matches = whole.unit(embedding) @ state["bad_filters"] + state["bad_offsets"]
            score = torch.maximum(score, matches.max())
        if self.patches and saved.inspector:
            (cells, heatmap), join = self.patches(pixels), saved.inspector.join
            count = min(WORST_CELLS, self.patches.tiling.cells**2)
            both = score, cells.flatten().topk(count).values.mean().double()
            weights = 1 / join.weight, join.weight
            parts = zip(both, join.centres, join.spreads, weights, strict=True)
            score = torch.maximum(*(lessened((x - mid) / unit, w) for x, mid, unit, w in parts))
            maps.append(heatmap)
        p_value, is_ood = _decide(saved.calibration, saved.tpr, score, embedding)
        return score.float(), p_value.float(), is_ood, *maps


def _base(detector: Detector) -> Detector:
    return detector.base if isinstance(detector, KnownBad) else detector


def _decide(
    calibration: Calibration, tpr: float, score: Tensor, embedding: Tensor
) -> tuple[Tensor, Tensor]:
    """The p-value and the decision, as `Calibration.decide` gives them."""

    def p_value(of: Calibration) -> Tensor:
        return (1 + (torch.tensor(of.scores) >= score).double().sum()) / (len(of.scores) + 1)

    found, is_ood = p_value(calibration), score > calibration.threshold(tpr)
    for label, own in calibration.by_class.items():
        belongs = (torch.tensor(calibration.means) @ embedding.float()).argmax() == label
        found = torch.maximum(found, p_value(own) * belongs)
        is_ood = is_ood & ~(belongs & (score <= calibration.class_threshold(label, tpr)))
    return found, is_ood


def _check(saved: SavedDetector) -> None:
    """Refuse, by name, what the graph cannot hold."""
    steps = saved.networks[0].preprocessing
    if type(_base(saved.detector)) not in whole.SCORES:
        known = list_names(name for name, kind in DETECTORS.items() if kind in whole.SCORES)
        raise UserError(f"{saved.spec} cannot be exported to ONNX. These can: {known}.")
    if steps.has_own_range:
        raise UserError(
            "This detector was fitted on pixels deeper than 8 bits, and ONNX's input is uint8."
        )
    if steps.interpolation not in ("bicubic", "bilinear", "dct"):
        raise UserError(f"The interpolation {steps.interpolation} cannot be exported to ONNX.")


def export_onnx(saved: SavedDetector, file: str | Path, overwrite: bool = False) -> None:
    """Write the graph, in float32. The file appears whole."""
    from onnx_ir.passes.common import DeduplicateHashedInitializersPass

    _check(saved)
    out = Path(file).expanduser().absolute()
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise UserError(f"--onnx must name a .onnx file, not {str(file)!r}.")
    if out.exists() and not overwrite:
        raise UserError(f"{out} exists. Pass --overwrite to replace it.")
    graph, any_size = Graph(saved).eval(), torch.export.Dim.DYNAMIC
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph,
                (torch.zeros(97, 131, 3, dtype=torch.uint8),),
                input_names=["image"],
                output_names=["score", "p_value", "is_ood", *["map"] * bool(saved.inspector)],
                dynamic_shapes=({0: any_size, 1: any_size},),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(f"PyTorch cannot export {saved.networks[0].name} to ONNX.") from error
    assert program is not None
    # The whole image and the patches are read with the same weights.
    DeduplicateHashedInitializersPass()(program.model)
    program.model.metadata_props.update(id=saved.id, detector=saved.spec, tpr=str(saved.tpr))
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They name this machine's files.
    weights = (each.const_value for each in program.model.graph.initializers.values())
    if sum(each.nbytes for each in weights if each) > LARGEST_BYTES:
        raise UserError(f"{saved.networks[0].name} is too large for one ONNX file.")
    with staging(out) as work, explain_write_errors(out):
        (work / out.name).write_bytes(program.model_proto.SerializeToString())
        (work / out.name).replace(out)
