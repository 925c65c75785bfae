"""The manual's commands: all of them parse, and the quick ones run as they are written."""

import math
import re
import runpy
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch
from typer.testing import CliRunner

import running
from mood.flows.catalog import FLOWS
from mood.flows.cli import app, commands, session
from mood.flows.parameters import resolve
from ood_models import OODDetector
from ood_models.detectors import make_detector
from ood_models.features.embeddings import Features, Head
from ood_models.networks.resolve import resolve_network
from ood_models.settings import ScoreSettings
from ood_models.settings.recipes import make_recipe
from samples import flat_folder

ROOT = Path(__file__).parents[1]
MANUAL = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
# On a line of a code block or, with at least one flag, quoted in a table of commands.
COMMAND = r"(?m)^mood .+|(?<=\| `)mood (?:sweep|benchmark) \w+ --[^`]+"
COMMANDS = re.findall(COMMAND, MANUAL.replace("\\\n", ""))


def python_block(holding):
    (block,) = (b for b in re.findall(r"(?s)```python\n(.*?)```", MANUAL) if holding in b)
    return block


@pytest.fixture
def photos(tmp_path, monkeypatch):
    flat_folder(tmp_path / "photos/normal", 0, 20)
    flat_folder(tmp_path / "photos/new", 1, 3)
    monkeypatch.chdir(tmp_path)


def test_every_command_has_known_flags_and_valid_settings(monkeypatch, photos):
    Path("best.toml").touch()
    kinds = {name: entry.settings for name, entry in FLOWS.items()}
    monkeypatch.setattr(commands, "run", lambda name, given, _: resolve(kinds[name], given))
    monkeypatch.setattr(commands, "score", lambda given, _: resolve(ScoreSettings, given))
    monkeypatch.setattr(session, "session", lambda name: sys.exit(0))  # Parsed, and not run.
    assert len(COMMANDS) > 30
    for line in [*COMMANDS, *(f"mood {name} {entry.example}" for name, entry in FLOWS.items())]:
        result = CliRunner().invoke(app, shlex.split(line, comments=True)[1:])
        assert result.exit_code == 0, (line, result.output, result.exception)


@pytest.mark.services
def test_the_two_commands_for_your_own_images(photos, tmp_path):
    for start in ("mood fit photos/normal", "mood score detector"):
        line = next(line for line in COMMANDS if line.startswith(start))
        done = running.mood(tmp_path / "home", *shlex.split(line, comments=True)[1:])
        assert done.returncode == 0, done.stderr
    assert "3 of 3 images are OOD" in done.stdout


def test_the_five_lines_of_python(photos):
    exec(python_block("OODDetector("), names := {})
    assert names["is_ood"].tolist() == [True] * 3


def test_one_call_gives_a_classifiers_arrays(photos):
    torch.save(timm.create_model("resnet18", num_classes=2).state_dict(), "model.pth")
    exec(python_block("features_of"), names := {})
    assert names["found"].logits.shape == (23, 2)


def test_the_estimators_example():
    exec(python_block("make_pipeline"), names := {})
    assert 0.9 < (names["verdicts"] == 1).mean() < 0.99


def test_the_api_page_is_what_the_docstrings_give():
    assert runpy.run_path(ROOT / "docs/api.py")["page"]() == (ROOT / "docs/api.md").read_text()


def test_every_link_has_its_page_and_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, _, anchor in (
            link.partition("#") for link in re.findall(r"\]\((.+?)\)", page.read_text())
        ):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            headings = re.findall(r"(?m)^#+ (.+)", target.read_text()) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_example_readout_and_objective(photos, backbone):
    Path("mirrored.py").write_text(python_block("class Mirrored("))
    detector = OODDetector(backbone=backbone, detector="mirrored.py:MirroredKNN")
    assert detector.fit("photos/normal").predict("photos/new").all()

    Path("poly.py").write_text(python_block("class Poly"))
    recipe, network = make_recipe("poly.py:Poly:epsilon=2"), resolve_network(str(backbone))
    made = recipe.objective(replace(network, classes=("a", "b")), network.build(), recipe.options)
    loss = made.loss(None, torch.zeros(1, 2), torch.tensor([0]), 0)
    assert loss.item() == pytest.approx(math.log(2) + 1)


def test_the_example_detector(photos):
    Path("mine.py").write_text(python_block("class Margin"))
    rows = torch.tensor([[3.0, 0], [1, 2]]).numpy()
    features = Features(rows, rows[:, 0], head=Head(torch.eye(2).numpy(), 0 * rows[0]))
    assert make_detector("mine.py:Margin:power=2").fit(features).score(features).tolist() == [
        -9,
        -1,
    ]
