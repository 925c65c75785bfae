import io

import numpy as np
from PIL import Image

from ood_models.data.sources.known_datasets import CIFAR10
from ood_models.reports import figures
from ood_models.reports.methods import sweep_tables
from ood_models.reports.published import beside_benchmark, beside_sweep
from ood_models.reports.tables import Table, latex, markdown, percent, table_files

FACTS = {"backbone": "net", "image_size": 224, "train_images": 50_000, "test_images": 10_000}


def sweep(dataset, names, **facts):
    detectors = [{"detector": "knn", "network": "net", "mean": {"auroc": 0.5}}]
    classes = [{"name": name} for name in names]
    return beside_sweep(
        {
            "dataset": dataset,
            "classes": classes,
            "detectors": detectors,
            "provenance": FACTS | facts,
        }
    )


def test_published_figures_stand_only_beside_the_same_task():
    assert not sweep("cifar10", sorted(CIFAR10)[:9])
    assert "subset" not in sweep("cifar10", CIFAR10)[0].rows[0][2]
    assert "subset" in sweep("cifar10", CIFAR10, test_images=5000)[0].rows[0][2]
    for grouping, best in ("csi", "94.8"), ("standard", "98.4"):
        assert sweep("cifar100", range(20), superclasses=grouping)[0].rows[1][-1] == best


def test_a_benchmark_is_compared_on_the_sets_that_it_shares():
    names = ["cifar100", "textures32"]
    results = [{"network": "csi", "detector": "csi", "ood": name, "auroc": 0.5} for name in names]
    summary = {"dataset": "cifar10", "distance": dict.fromkeys(names), "results": results}
    summary["training"] = {"csi": {"network": "net"}}
    (table,) = beside_benchmark(
        summary | {"provenance": FACTS | {"ood_images": [], "known_as": "cifar10"}}
    )
    assert table.header[3:] == ["cifar100"]
    assert [row[-1] for row in table.rows[:4]] == ["50.00", "89.3", "99.4", "91.36"]


def test_names_stay_text_in_markdown_and_latex():
    tables = [Table("t", ["Class", "x"], [["<b>a|b_\\input{c}\n&", "1"]])]
    assert r"| \<b\>a\|b\_\\input{c} \& | 1 |" in markdown(tables, "h")
    assert r"b\_\textbackslash{}input\{c\} \& & 1 \\" in latex(tables)


def test_notes_go_with_every_exported_table():
    files = table_files(
        [Table("t", ["a"], [["1"]])] * 2, {"headline": "h", "notes": ["Label leak."]}
    )
    assert [each.count(b"Label leak.") for each in files.values()] == [1, 2]


def test_no_deviation_is_shown_where_the_seed_did_not_matter():
    shown = [percent({"auroc": 0.9, "auroc_sd": sd}, "auroc") for sd in (1e-17, 1e-6, 0.012)]
    assert shown == ["90.00", "90.00 ± <0.01", "90.00 ± 1.20"]


def test_figures_take_constant_scores_single_images_and_any_name():
    scores, names = np.ones(1), ["$\\bad", "_猫"]
    example = [(1.0, Image.new("RGB", (3, 1)))]
    point = {"wfc": 1, "cfc": 1, "max-norm": 0.5, "max-cosine": 0.5}
    drawn = [
        figures.roc_curves(dict.fromkeys(names, (scores, scores))),
        figures.distributions(dict.fromkeys(names, scores), 1.0, dict.fromkeys(names, example)),
        figures.tsne(dict.fromkeys(names, np.ones((2, 3)))),
        figures.reliability(dict.fromkeys(names, ((1, 0.5, 0.5),))),
        figures.collapse_against_auroc(dict.fromkeys(names, point)),
    ]
    assert {Image.open(io.BytesIO(png)).format for png in drawn} == {"PNG"}


def test_table_a4_has_each_class_beside_its_published_figure():
    names = [f"class {number:02}" for number in range(20)]

    def rows(count, grouping="csi"):
        against = [dict.fromkeys(set(names) - {name}) for name in names]
        classes = [
            {"name": names[n], "auroc": 0.5, "auroc_against": against[n]} for n in range(count)
        ]
        summary = {
            "classes": classes[::-1],
            "detectors": [{"detector": "goad", "classes": classes, "mean": {"auroc": 0.5}}],
            "training": {"goad": {"detector": "goad", "network": "net", "steps": 9, "seconds": 90}},
            "provenance": {"superclasses": grouping, "device": "cpu", "precision": "float32"},
        }
        by_class, means = sweep_tables(summary, brief=False)
        assert means.rows == [["goad", "net", by_class.rows[-1][1], "9", "1.5"]]
        return [row[1] for row in by_class.rows]

    assert rows(2) == ["50.00 (73.9)", "50.00 (69.2)", "50.00"]
    assert rows(20)[-2:] == ["50.00 (82.6)", "50.00 (74.5)"]
    assert set(rows(20, "standard")) == {"50.00"}
