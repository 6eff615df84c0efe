"""The manual: its examples run as they are printed, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """The folder that the tutorial leaves. The Python examples work on its files."""
    folder, script = tmp_path_factory.mktemp("tutorial"), "".join(blocks(ROOT / "docs/tutorial.md", "sh"))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    run = subprocess.run(["sh", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return folder


@pytest.mark.examples
def test_the_tutorial_ends_in_a_report_and_in_predictions(tutorial):
    named = re.findall(r"`((?:bids|out|predictions)/[\w./]+)`", prose(ROOT / "docs/tutorial.md"))
    assert len(named) > 3
    assert [name for name in named if not (tutorial / name).exists()] == []
    auc = pd.read_csv(tutorial / "out/study/scores.tsv", sep="\t", index_col="model")["auc"]
    assert auc["auto"] > max(0.8, auc["only:confounds"], auc["only:missingness"])
    truth = pd.read_csv(tutorial / "bids2/participants.tsv", sep="\t")["diagnosis"]
    assert pd.read_csv(tutorial / "predictions/predictions.tsv", sep="\t")["prediction"].equals(truth)


EXPECTED = {
    "python.md": lambda found: found["auc"] > 0.75 and len(found["predictions"]) == 2,
    "models.md": lambda found: found["model"].tau_.sum() == pytest.approx(1),
    "deep-models.md": lambda found: found["model"].score(found["X"], found["y"]) > 0.75,
    "anatomical.md": lambda found: not found["found"].flags,
    "tractography.md": lambda found: found["networks"]["pico"].sum().gt(0).sum() > 10,
}


@pytest.mark.examples
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda own: own.name)
def test_the_python_examples(page, tutorial, monkeypatch):
    monkeypatch.chdir(tutorial)
    found = {}
    exec("".join(blocks(page, "python")), found)
    assert EXPECTED[page.name](found)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_the_benchmarks_that_are_named_exist():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
        for module in re.findall(r"python -m (benchmarks\.[\w.]+)", page.read_text()):
            if not (ROOT / f"{module.replace('.', '/')}.py").exists():
                broken.append(f"{page.name}: {module}")
    assert broken == []
