from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from ood_models.evaluation.diagnostics import best_temperature, collapse, ece
from ood_models.features.embeddings import Head
from samples import features

WEIGHT = np.random.default_rng(0).normal(size=(4, 10))
LABELS = np.arange(200) % 4


def collapse_of(rows):
    return collapse(replace(features(rows, LABELS), head=Head(WEIGHT, np.zeros(4))))


def test_all_measures_are_zero_at_perfect_collapse():
    zeros = {"wfc": 0, "wfc_unit": 0, "cfc": 0}
    assert collapse_of(7 * WEIGHT[LABELS]) == pytest.approx(zeros, abs=1e-6)
    assert collapse_of(WEIGHT[::-1][LABELS])["cfc"] > 1


def test_lengths_that_a_cosine_head_ignores_do_not_count():
    unit = WEIGHT / np.linalg.norm(WEIGHT, axis=1, keepdims=True)
    aligned = replace(features(unit[LABELS], LABELS), head=Head(WEIGHT, np.zeros(4), "cosine"))
    assert collapse(aligned)["cfc"] < 1e-6 < 0.1 < collapse_of(unit[LABELS])["cfc"]
    stretched = collapse_of(unit[LABELS] * np.linspace(1, 9, 200)[:, None])
    assert stretched["wfc_unit"] < 1e-6 < 0.01 < stretched["wfc"]


def test_wfc_is_equation_2():
    rows = (
        (WEIGHT[LABELS] + np.random.default_rng(1).normal(size=(200, 10)))
        .astype("f4")
        .astype(float)
    )
    means = np.array([rows[k == LABELS].mean(axis=0) for k in range(4)])
    within, between = np.cov((rows - means[LABELS]).T, bias=True), np.cov(means.T, bias=True)
    expected = np.trace(within @ np.linalg.pinv(between, rtol=1e-10)) / 4
    assert collapse_of(rows)["wfc"] == pytest.approx(expected)


def test_ece_by_hand():
    logits = np.log([[0.9, 0.1]] * 4 + [[0.38, 0.62]] * 4)
    labels = np.array([0, 0, 1, 1, 1, 1, 1, 0])
    assert ece(logits, labels) == pytest.approx((0.4 + 0.13) / 2)


def test_scaling_finds_the_temperature_that_made_the_logits():
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, (20_000, 5))
    labels = random.multinomial(1, softmax(logits, axis=1)).argmax(axis=1)
    assert best_temperature(3 * logits, labels) == pytest.approx(3, rel=0.05)
