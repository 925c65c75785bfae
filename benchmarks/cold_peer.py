"""`python -m benchmarks.cold_peer DATA BACKBONE TRAIN TEST` prints a sweep's mean AUROC.

It extracts once with timm under autocast, and gives pytorch-ood L2-normalised features.
"""

import sys

import numpy as np
import torch
from pytorch_ood.detector import Mahalanobis
from sklearn.metrics import roc_auc_score

from benchmarks.extraction import timm_loop
from ood_models.data.datasets import Source, open_dataset
from ood_models.data.imageset import ImageSet
from ood_models.networks.resolve import resolve_network

BATCH = 8  # On a CPU, 4 to 16 are about as quick, and larger ones slower.


def main(folder: str, backbone: str, *sizes: str) -> None:
    data, network = open_dataset(Source.at(folder), "standard"), resolve_network(backbone)
    train, test = map(ImageSet.first_per_class, (data.train, data.test), map(int, sizes))
    fitted, tested = (
        torch.nn.functional.normalize(torch.from_numpy(timm_loop(each, network, BATCH, True)))
        for each in (train, test)
    )
    found = []
    for label in np.unique(train.labels):
        normal = fitted[train.labels == label]
        detector = Mahalanobis(None).fit_features(normal, torch.zeros(len(normal)).long())
        found.append(roc_auc_score(test.labels != label, detector.predict_features(tested)))
    print(np.mean(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
