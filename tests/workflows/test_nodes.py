import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from nipype import Workflow

from brainbraid.workflows.nodes import ports, run_workflow, step
from brainbraid.workflows.scans import Scan, ScanError


@dataclass(frozen=True)
class Settings:
    times: int


def repeat(scan: Scan, settings: Settings, extra: None, folder: Path):
    if not scan.path.read_text():
        raise ScanError("empty scan")
    (folder / "out.txt").write_text(scan.path.read_text() * settings.times)
    return folder / "out.txt", os.urandom(8).hex()


def run(path, times):
    workflow = Workflow("repeat_wf")
    inputnode = ports("inputnode", ["scan", "extra"], scan=Scan(path), extra=None)
    node = step(repeat, ["file", "token"], settings=Settings(times))
    outputnode = ports("outputnode", ["file", "token"])
    workflow.connect(inputnode, "scan", node, "scan")
    workflow.connect(inputnode, "extra", node, "extra")
    workflow.connect([(node, outputnode, [("file", "file"), ("token", "token")])])
    return run_workflow(workflow, path.parent / "work")


def test_a_step_is_redone_only_when_content_or_settings_change(tmp_path):
    path = tmp_path / "scan.txt"
    path.write_text("a")
    first = run(path, 2)
    assert first["file"].read_text() == "aa"
    path.touch()
    assert run(path, 2)["token"] == first["token"]
    assert run(path, 3)["file"].read_text() == "aaa"
    path.write_text("b")
    assert run(path, 3)["file"].read_text() == "bbb"


def test_a_relative_path_is_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scan.txt").write_text("a")
    assert run(Path("scan.txt"), 2)["file"].read_text() == "aa"


def test_a_step_raises_its_own_error(tmp_path):
    (tmp_path / "scan.txt").touch()
    with pytest.raises(ScanError, match=r"^empty scan$"):
        run(tmp_path / "scan.txt", 1)
