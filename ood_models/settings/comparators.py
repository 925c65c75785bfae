"""The methods that the papers compare against, as data: each one's network and schedules."""

from dataclasses import dataclass
from typing import Any

TINY = {"epochs": 2, "batch_size": 8}


@dataclass(frozen=True)
class Comparator:
    """A published method. Its name is that of its recipe, its schedule and its detector too."""

    about: str
    recipe: dict[str, Any]  # its loss, with any options
    architectures: str  # the paper's, the fast preset's and the tiny preset's
    paper: dict[str, Any]
    fast: dict[str, Any]  # what differs from `paper`

    def architecture(self, preset: str) -> str:
        """The network that it trains from random weights."""
        paper, fast, tiny = self.architectures.split()
        return {"fast": fast, "tiny": tiny}.get(preset, paper)

    def schedules(self, name: str) -> dict[str, dict[str, Any]]:
        """Its three schedules, by name."""
        fast = self.paper | self.fast
        tiny = fast | TINY | {"batch_size": min(fast["batch_size"], TINY["batch_size"])}
        return {name: self.paper, f"{name}-fast": fast, f"{name}-tiny": tiny}


_ADAM = {"optimizer": "adam", "lr": 1e-3, "decay": "none", "warmup": 0.0, "weight_decay": 0.0}
_ADAM |= {"augment": "none", "batch_size": 128, "epochs": 200}
_SGD = {"optimizer": "sgd", "lr": 0.1, "warmup": 0.0, "weight_decay": 5e-4, "batch_size": 64}
_CSI = {"optimizer": "lars", "lr": 1.0, "weight_decay": 1e-6, "augment": "simclr"}
_CSI |= {"batch_size": 128, "epochs": 1000, "warmup": 10 / 1000}
_SSD = {"optimizer": "sgd", "nesterov": False, "lr": 0.5, "weight_decay": 1e-4}
_SSD |= {"augment": "supcon", "batch_size": 512, "epochs": 510, "warmup": 10 / 510}
# A short run needs many small steps, and a rate that falls.
_SHORT = {"optimizer": "adam", "lr": 5e-3, "decay": "cosine", "warmup": 0.05, "weight_decay": 0.0}
_SMALL = "encoder-64-{0} encoder-32-{0} encoder-4-{0}"
_SHORTER = "encoder-32-128 encoder-4-16"  # On a CPU it is three times as quick as WRN-10-1.

COMPARATORS = {
    "oc-svm": Comparator(
        "A one-class SVM on an autoencoder's codes.",
        {"loss": "autoencoder"},
        _SMALL.format(256),
        _ADAM,
        {"epochs": 30},
    ),
    "dagmm": Comparator(
        "An autoencoder with a Gaussian mixture over its codes and errors.",
        {"loss": "dagmm"},
        _SMALL.format(5),
        _ADAM | {"batch_size": 256},
        {"epochs": 30, "batch_size": 128},
    ),
    "dsebm": Comparator(
        "An energy that is learned by denoising.",
        {"loss": "dsebm"},
        _SMALL.format(256),
        _ADAM,
        {"epochs": 20},
    ),
    "adgan": Comparator(
        "A GAN, whose generator is searched for each image.",
        {"loss": "wgan"},
        "encoder-64-1 encoder-16-1 encoder-2-1",
        _ADAM | {"lr": 1e-4, "momentum": 0.0, "beta2": 0.9, "epochs": 570},
        {"epochs": 20, "batch_size": 64, "lr": 5e-4},
    ),
    "geom": Comparator(
        "Tell 72 flips, shifts and turns apart, and model the softmaxes.",
        {"loss": "geom"},
        f"wrn-10-4 {_SHORTER}",
        _ADAM | {"epochs": 3 * 72, "weight_decay": 5e-4},
        _SHORT | {"batch_size": 64},
    ),
    "rot": Comparator(
        "Tell four turns apart.",
        {"loss": "rot"},
        f"wrn-16-4 {_SHORTER}",
        _SGD | {"epochs": 5 * 9},
        _SHORT | {"batch_size": 16},
    ),
    "rot-trans": Comparator(
        "Tell four turns and nine shifts apart.",
        {"loss": "rot-trans"},
        f"wrn-16-4 {_SHORTER}",
        _SGD | {"epochs": 5 * 9},
        _SHORT | {"batch_size": 16, "augment": "none"},
    ),
    "goad": Comparator(
        "Gather the features of each of 72 views around a centre.",
        {"loss": "goad"},
        f"wrn-10-4 {_SHORTER}",
        _ADAM | {"epochs": 16, "batch_size": 4},
        _SHORT | {"epochs": 4, "lr": 2e-3, "head_lr_scale": 20.0},
    ),
    "csi": Comparator(
        "Contrastive learning in which an image's own turns are negatives.",
        {"loss": "csi"},
        f"resnet18-32 {_SHORTER}",
        _CSI,
        _SHORT | {"epochs": 24, "batch_size": 16, "lr": 2e-3, "augment": "supcon"},
    ),
    "ssd": Comparator(
        "SimCLR's features, and the distance from one Gaussian.",
        {"loss": "simclr"},
        f"resnet50-32 {_SHORTER}",
        _SSD,
        _SHORT | {"epochs": 30, "batch_size": 64, "lr": 2e-3},
    ),
    "ssd-plus": Comparator(
        "SupCon's features, and the distance from one Gaussian. Needs labels.",
        {"loss": "supcon"},
        f"resnet50-32 {_SHORTER}",
        _SSD,
        _SHORT | {"epochs": 30, "batch_size": 64, "lr": 2e-3},
    ),
    "knn-plus": Comparator(
        "SupCon's features, and the distance to the k-th neighbour. Needs labels.",
        {"loss": "supcon", "temperature": 0.1},
        f"resnet18-32 {_SHORTER}",
        _SSD | {"batch_size": 1024},
        _SHORT | {"epochs": 30, "batch_size": 64, "lr": 2e-3},
    ),
    "godin": Comparator(
        "Generalized ODIN: a cosine classifier that learns its temperature. Needs labels.",
        {"loss": "godin"},
        f"resnet34-32 {_SHORTER}",
        _SGD | {"epochs": 300, "decay": "steps", "weight_decay": 1e-4, "nesterov": False},
        {"epochs": 50},
    ),
    "rot-labelled": Comparator(
        "A classifier that also tells four turns apart. Needs labels.",
        {"loss": "rot-labelled"},
        f"wrn-40-2 {_SHORTER}",
        _SGD | {"epochs": 100, "batch_size": 128, "dropout": 0.3},
        _SHORT | {"epochs": 14, "batch_size": 32, "dropout": 0.0},
    ),
    "csi-labelled": Comparator(
        "SupCon on each class in each turn, read by MSP over the turns. Needs labels.",
        {"loss": "csi-labelled", "temperature": 0.07},
        f"resnet18-32 {_SHORTER}",
        _CSI | {"epochs": 700, "warmup": 10 / 700},
        _SHORT | {"epochs": 6, "batch_size": 16, "lr": 2e-3, "augment": "supcon"},
    ),
}
