"""What a flow's subflows hand to its report: references to the scores that they wrote."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import pyarrow as pa

from ood_models.evaluation.fitting import Fitting
from ood_models.evaluation.measured import Measurement
from ood_models.storage.artifact import Artifact

Summary = dict[str, Any]


def setup(summary: Summary) -> str:
    """A sentence on the network and the image counts."""
    text = "{backbone} at {image_size} px; {train_images:,} training, {test_images:,} test images."
    own = " Each comparator has its own network." * ("own_networks" in summary["provenance"])
    return text.format_map(summary["provenance"]) + own


@dataclass(frozen=True)
class Scored:
    """One fitted detector, and the test sets that it has scored."""

    fitting: Fitting

    @property
    def network(self) -> str:
        """The name and input size of the network that it reads."""
        network = self.fitting.features.networks[0]
        return f"{network.name}, {network.preprocessing.sides} px"

    def measured(self) -> dict[str, Measurement]:
        """The metrics against each OOD set or, in a sweep, of the normal class."""
        found = self.fitting.scores.read_json("metrics.json")["measured"]
        return {name: Measurement(**each) for name, each in found.items()}

    def table(self) -> pa.Table:
        """A row for each test image."""
        return self.fitting.scores.read_table("scores.parquet")

    def with_errors(self, table: pa.Table, constants: Mapping[str, Any]) -> pa.Table:
        """Its rows, then one for each unreadable image, all behind the `constants` columns."""
        errors = [
            {"set": name, "id": image, "error": why}
            for name, each in self.fitting.sets.tests.items()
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
    """The detectors' scores under one seed, for a sweep's normal class or a benchmark's arm."""

    name: str
    seed: int
    by_detector: dict[str, Scored]
    extracted: int
    failed: dict[str, str]  # why each other detector has no scores

    @classmethod
    def of(
        cls,
        name: str,
        seed: int,
        outcomes: Mapping[str, Scored | Exception],
        extracted: int,
        *more: Any,
    ) -> Self:
        """From each detector's scores or error. If all failed, the first error is raised."""
        scores = {spec: each for spec, each in outcomes.items() if isinstance(each, Scored)}
        errors = {spec: each for spec, each in outcomes.items() if isinstance(each, Exception)}
        if not scores:
            raise next(iter(errors.values()))
        return cls(name, seed, scores, extracted, {k: str(v) for k, v in errors.items()}, *more)

    @property
    def first(self) -> Scored:
        """The first detector's scores, which the figures show."""
        return next(iter(self.by_detector.values()))


@dataclass(frozen=True)
class ArmScores(ClassScores):
    """A benchmark arm's scores, with what its network makes of the classes."""

    classes: Artifact  # predictions and diagnostics


@dataclass(frozen=True)
class Results:
    """A sweep's or a benchmark's summary, with the scores behind it."""

    summary: Summary
    scores: list[Any]  # ClassScores or ArmScores


def by_class(results: Sequence[ClassScores]) -> list[ClassScores]:
    """A sweep's results, with all the methods' detectors joined for each class and seed."""
    joined: dict[tuple[str, int], ClassScores] = {}
    for each in results:
        earlier = joined.get((each.name, each.seed), each)
        joined[each.name, each.seed] = replace(
            each, by_detector=earlier.by_detector | each.by_detector
        )
    return list(joined.values())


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
