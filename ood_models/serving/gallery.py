"""A page of the most unusual images, each beside the normal ones nearest to it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from ood_models.data.datasets import TRAIN, Source, open_images
from ood_models.data.imageset import ImageSet
from ood_models.detectors.knn import nearest, unit_rows
from ood_models.errors import UserError
from ood_models.features.extraction import extract, feature_cache, read_features
from ood_models.inference.runtime import choose_runtime
from ood_models.patches.heatmap import Heatmap
from ood_models.progress import Progress
from ood_models.reports.page import GENERATOR, ImageRow, pictures, render_page
from ood_models.serving.saved_detector import SavedDetector
from ood_models.storage.artifact import make_key

NEIGHBOURS = 4
NEXT_STEP = (
    "Compare each framed image with the normal ones after it. A lower p is more unusual: it is "
    "about the share of normal images that score as high. If a flagged one is normal, add it with "
    "mood update --add."
)


@dataclass(frozen=True)
class Gallery:
    """The HTML page that `mood score --gallery` writes, and the normal images to search."""

    detector: SavedDetector
    file: Path
    normal: ImageSet

    @classmethod
    def of(cls, detector: SavedDetector, file: str, normal: str | None) -> Self:
        """Check that `file` may be written, and open the normal images.

        They are those at `normal`, or else the detector's training images that still exist: a saved
        detector holds only their paths.
        """
        page = Path(file).expanduser().absolute()
        if page.exists() and not (page.is_file() and GENERATOR in page.read_bytes()):
            raise UserError(f"{page} exists and is not a gallery. Name another file.")
        if normal:
            return cls(detector, page, open_images(Source.at(normal), TRAIN))
        locations = [(path, row) for path, row in detector.normal if Path(path).is_file()]
        if not locations:
            raise UserError("The detector's training images are not here. Name some with --normal.")
        paths, rows = zip(*locations, strict=True)
        files, sources = np.unique(paths, return_inverse=True)
        ids = np.array(
            [Path(p).name + (f"#{row}" if row >= 0 else "") for p, row in locations], dtype=object
        )
        images = ImageSet(
            ids, np.zeros(len(ids), int), ("",), tuple(files.tolist()), sources, np.array(rows)
        )
        return cls(detector, page, images)

    def write(
        self,
        headline: str,
        unusual: list[tuple[dict[str, Any], ImageSet, list[Heatmap]]],
        store: str,
        progress: Progress,
    ) -> str:
        """Write the page for the `unusual` (row, image, any heatmap), and return its path."""
        networks = self.detector.networks[:1]
        runtime = choose_runtime(self.detector.device, self.detector.precision)
        # A saved detector only claims to be the network that it names, so it may read that
        # network's cached features, but writes to a cache of its own.
        own = f"{store}/features/{make_key(self.detector.key, networks[0].weights)}"
        if feature_cache(store, networks[0], runtime).missing(self.normal.digests.tolist()):
            extract([self.normal], networks[0], runtime, store := own, progress)
        extract([image for _, image, _ in unusual], networks[0], runtime, own, progress)
        normal = read_features(self.normal, networks, runtime, store)
        pixel_range = networks[0].preprocessing.pixel_range
        bank, strips = unit_rows(normal.features), []
        for row, image, heatmaps in unusual:
            query = read_features(image, networks, runtime, own).features.embeddings
            near = nearest(query, bank, min(NEIGHBOURS, len(bank)))[1][0]
            verdict = "OOD" if row["is_ood"] else "normal"
            caption = f"{verdict}, p = {row['p_value']:.3g}"
            shown = pictures(image, [0], [caption], pixel_range, heatmaps)
            shown += pictures(normal.images, near, normal.images.ids[near], pixel_range)
            strips.append(ImageRow(row["path"], shown, leads=True))
        about = {"headline": f"{headline}.", "next_step": NEXT_STEP}
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.file.write_bytes(
            render_page(about, [], [], {"Each unusual image, then its nearest normal ones": strips})
        )
        return str(self.file)
