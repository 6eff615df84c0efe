"""The files of the image keep in step with the package."""

import json
import runpy
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def test_the_descriptor_is_that_of_the_parser():
    describe = runpy.run_path(str(ROOT / "containers" / "descriptor.py"))["describe"]
    assert json.loads((ROOT / "containers" / "boutiques.json").read_text()) == describe(), "make descriptor"


def test_the_lock_file_satisfies_every_dependency():
    pins = dict(line.split("==") for line in (ROOT / "containers" / "requirements.txt").read_text().split())
    for text in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        wanted = Requirement(text)
        assert wanted.specifier.contains(pins.get(canonicalize_name(wanted.name), "0"), True), "make lock"
