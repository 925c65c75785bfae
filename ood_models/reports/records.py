"""What a flow's subflows hand to its report: references to the scores that they wrote."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import pyarrow as pa

from ood_models.evaluation.fitting import FeatureSet, Fitting, read_measurements
from ood_models.evaluation.measured import Measurement
from ood_models.storage.artifact import Artifact

Summary = dict[str, Any]


def setup(summary: Summary) -> str:
    text = "{backbone} at {image_size} px; {train_images:,} training, {test_images:,} test images."
    return text.format_map(summary["provenance"])


@dataclass(frozen=True)
class Scored:
    """One fitted detector, and the test sets that it has scored."""

    fitting: Fitting
    tests: dict[str, FeatureSet]

    @property
    def artifact(self) -> Artifact:
        return self.fitting.scores(self.tests)

    def measured(self) -> dict[str, Measurement]:
        return read_measurements(self.artifact)

    def table(self) -> pa.Table:
        return self.artifact.read_table("scores.parquet")

    def with_errors(self, table: pa.Table, constants: Mapping[str, Any]) -> pa.Table:
        """Its rows, then one for each unreadable image, all behind the `constants` columns."""
        errors = [
            {"set": name, "id": image, "error": why}
            for name, each in self.tests.items()
            for image, why in each.load().unreadable.items()
        ]
        schema = pa.schema(dict.fromkeys(("set", "id", "error"), pa.string()))
        parts = [table, pa.Table.from_pylist(errors, schema)]
        table = pa.concat_tables(parts, promote_options="default")
        for position, (name, value) in enumerate(constants.items()):
            table = table.add_column(position, name, pa.repeat(value, len(table)))
        return table


@dataclass(frozen=True)
class ClassScores:
    name: str
    seed: int
    by_detector: dict[str, Scored]
    extracted: int
    failed: dict[str, str]  # why each other detector has no scores

    @property
    def first(self) -> Scored:
        return next(iter(self.by_detector.values()))

    @property
    def sets(self) -> Iterator[FeatureSet]:
        yield from (*self.first.fitting.sets, *self.first.tests.values())


@dataclass(frozen=True)
class ArmScores(ClassScores):
    classes: Artifact  # predictions and diagnostics


R = TypeVar("R", bound=ClassScores)


def split_failures(
    outcomes: Sequence[tuple[str, R | BaseException]],
) -> tuple[list[R], dict[str, str]]:
    """From each named run's result or error: the results to report, and why the rest failed.

    What failed under one seed is left out under all, so that every mean has the same seeds.
    """
    failed = {name: str(each) for name, each in outcomes if isinstance(each, BaseException)}
    done = [each for name, each in outcomes if isinstance(each, ClassScores) and name not in failed]
    failed |= {f"{r.name} with {spec}": why for r in done for spec, why in r.failed.items()}
    results = []
    for result in done:
        kept = {
            d: s for d, s in result.by_detector.items() if f"{result.name} with {d}" not in failed
        }
        results += [replace(result, by_detector=kept)] if kept else []
    return results, failed
