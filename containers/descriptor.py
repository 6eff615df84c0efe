"""Print the Boutiques descriptor of the BIDS App, made from the parser. `make descriptor` stores it."""

import argparse
import json
from importlib.metadata import metadata
from pathlib import Path
from typing import Any

from brainbraid.pipeline import errors
from brainbraid.pipeline.options import command_arguments

# The ids that BIDS Apps share.
_IDS = {"bids": "bids_dir", "out": "output_dir", "level": "analysis_level"}
# Boutiques wants a File to exist beforehand, and these need not.
_MADE = ("out", "work_dir")
_OUTPUTS = {
    "results": "",
    "status": "/status.tsv",
    "features": "/features",
    "report": "/study/report.html",
}


def describe_input(action: argparse.Action) -> dict[str, Any]:
    flag = next(iter(action.option_strings), None)
    name = flag[2:].replace("-", "_") if flag else _IDS[action.dest]
    entry = {"id": name, "name": name.replace("_", " "), "value-key": f"[{name.upper()}]", "type": "String"}
    if action.nargs == 0:
        entry["type"] = "Flag"
    elif action.type is Path and action.dest not in _MADE:
        entry["type"] = "File"
    elif action.type is int or action.metavar == "N":
        entry |= {"type": "Number", "integer": True}
    extras = {
        "description": action.help,
        "command-line-flag": flag,
        "list": action.nargs == "+",
        "value-choices": list(action.choices or ()),
    }
    return entry | {"optional": bool(flag)} | {key: value for key, value in extras.items() if value}


def describe() -> dict[str, Any]:
    package = metadata("brainbraid")
    inputs = [describe_input(action) for action in command_arguments("run")]
    return {
        "name": "brainbraid",
        "description": package["Summary"],
        "tool-version": package["Version"],
        "schema-version": "0.5",
        "command-line": " ".join(["brainbraid run", *(entry["value-key"] for entry in inputs)]),
        "container-image": {"type": "docker", "image": "brainbraid", "entrypoint": True},
        "inputs": inputs,
        "output-files": [
            {"id": name, "name": name, "path-template": f"[OUTPUT_DIR]{path}", "optional": bool(path)}
            for name, path in _OUTPUTS.items()
        ],
        "error-codes": [
            {"code": error.exit_status, "description": error.__doc__}
            for error in errors.BrainbraidError.__subclasses__()
            if error.__module__ == errors.__name__
        ],
        "tags": {"domain": "neuroimaging", "application-type": "bids"},
    }


if __name__ == "__main__":
    print(json.dumps(describe(), indent=2))
