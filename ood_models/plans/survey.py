"""Reading a whole dataset with a network, to embed or to audit it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ood_models.data.datasets import Source, open_splits
from ood_models.data.imageset import ImageSet
from ood_models.data.packs import concatenate
from ood_models.features.cache import Extracted
from ood_models.plans import choices
from ood_models.plans.base import Environment, Plan, image_facts
from ood_models.reports import audit, embed
from ood_models.reports.table_files import check_table
from ood_models.settings import AuditSettings, EmbedSettings


@dataclass(frozen=True, kw_only=True)
class SurveyPlan(Plan[EmbedSettings]):
    """`images.train` holds every split's images, one split after another."""

    splits: dict[str, int]  # how many each has
    out: Path | None

    def splits_of(self, found: Extracted) -> list[str]:
        """The split of each readable image."""
        readable = np.isin(ImageSet.load(self.images.train).digests, found.images.digests)
        return np.repeat(list(self.splits), list(self.splits.values()))[readable].tolist()


def plan_survey(settings: EmbedSettings, source: Source, here: Environment) -> SurveyPlan:
    """Check --out, list every split and choose the network."""
    if not isinstance(settings, AuditSettings):
        out: Path | None = check_table(
            settings.out, "embeddings", embed.SCHEMA.names, (), [".parquet"]
        )
    else:
        out = check_table(settings.out, "findings", audit.SCHEMA.names) if settings.out else None
    splits = open_splits(source)
    images = concatenate(list(splits.values()))
    network = choices.starting_network(settings, None, images, 0, here)
    return SurveyPlan(
        settings=settings,
        dataset=source.name,
        hardware=here.hardware,
        network=network,
        images=here.lists(images),
        facts=image_facts(all=images),
        notes=choices.notes_on(network, images),
        splits={split: len(each) for split, each in splits.items()},
        purpose=settings.COMMAND,
        out=out,
    )
