"""The folder that `mood score --maps` fills."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from ood_models.data.decoding.decode import Encoded, decode
from ood_models.data.decoding.depth import PixelRange
from ood_models.data.imageset import WHOLE_FILE, ImageSet
from ood_models.errors import UserError
from ood_models.patches.heatmap import Heatmap
from ood_models.storage.destination import folder_path

LARGEST_JPEG = 65_000  # pixels a side


@dataclass(frozen=True)
class MapFolder:
    """Mirrors the folders below `root`: `a/1.png` gets `a/1.png.map.npy` and `….overlay.jpg`."""

    folder: str
    root: str  # the deepest folder that holds every scored file

    @classmethod
    def of(cls, name: str, paths: Sequence[str], sets: Sequence[ImageSet]) -> Self:
        """Check the folder `name` against the `paths` being scored, which hold these `sets`."""
        folder = folder_path(name)
        if any(folder.is_relative_to(Path(each).expanduser().resolve()) for each in paths):
            raise UserError(
                f"{folder} is among the images, so a later run would score its overlays. Name a "
                "folder outside them for --maps."
            )
        homes = {Path(os.path.normpath(file)).parent for each in sets for file in each.files}
        return cls(str(folder), os.path.commonpath(homes))

    def write(
        self, images: ImageSet, row: int, data: Encoded, heatmap: Heatmap, pixels: PixelRange | None
    ) -> None:
        """Write the map and the overlay of the image at `row`, whose content is `data`."""
        name = os.path.relpath(images.files[images.sources[row]], self.root)
        name += "" if images.rows[row] == WHOLE_FILE else f"#{images.rows[row]}"
        Path(self.folder, name).parent.mkdir(parents=True, exist_ok=True)
        np.save(Path(self.folder, f"{name}.map.npy"), heatmap.pixels())
        image = Image.fromarray(decode(data, None, pixels))
        image.thumbnail((LARGEST_JPEG, LARGEST_JPEG))
        heatmap.over(image).save(Path(self.folder, f"{name}.overlay.jpg"), quality=90)
