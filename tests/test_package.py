"""What holds for the package as a whole."""

import doctest
import importlib
import os
import pkgutil
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ("models", "workflows", "pipeline")


@pytest.mark.parametrize("layer", LAYERS)
def test_the_examples_in_docstrings(layer):
    package = importlib.import_module(f"brainbraid.{layer}")
    names = [module.name for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    assert len(names) > 10
    assert [name for name in names if doctest.testmod(importlib.import_module(name)).failed] == []


def test_the_wheel_holds_every_file_of_the_layers(tmp_path):
    source = tmp_path / "source"
    for layer in LAYERS:
        shutil.copytree(ROOT / layer, source / layer, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {f"brainbraid/{path.relative_to(source)}" for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("brainbraid/")} == expected


def test_nipype_and_pydra_do_not_call_home(tmp_path):
    code = """
import sys
calls = []
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        calls.append(arguments)
        raise OSError("no network")
sys.addaudithook(refuse)
from brainbraid.pipeline.study import tasks
from brainbraid.workflows.nodes import ports
ports("inputnode", ["scan"])
tasks.Submitter(cache_root=".")
print(calls)
"""
    environment = {name: value for name, value in os.environ.items() if not name.endswith(("NO_ET", "CI"))}
    run = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert run.stdout == "[]\n", run.stderr
