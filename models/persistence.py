"""Saved models: a folder with ``model.json`` and ``arrays.safetensors``.

Nothing is pickled. Loading builds only the classes of `registry.ESTIMATORS` and scikit-learn's `Pipeline`,
and gives them only data. In the JSON, None, numbers, text and lists stand for themselves, and every other
value is an object whose "type" says what it is.
"""

import hashlib
import json
import math
import os
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load as load_arrays
from safetensors.numpy import save as dump_arrays
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from brainbraid.models.registry import ESTIMATORS, estimator_class

FORMAT = "brainbraid-model"
# Raise this whenever a fitted attribute of any estimator changes its name or meaning.
FORMAT_VERSION = 1
DESCRIPTION = "model.json"
ARRAYS = "arrays.safetensors"

Arrays = dict[str, NDArray[Any]]


class ModelFileError(ValueError):
    """A saved model is absent, damaged, or from a newer version."""


def save_model(estimator: BaseEstimator, folder: str | os.PathLike[str]) -> None:
    """Save a brainbraid estimator, or a Pipeline of them, fitted or not."""
    arrays: Arrays = {}
    model = _encode(estimator, arrays, type(estimator).__name__)
    blob = dump_arrays(arrays)
    description = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "brainbraid_version": version("brainbraid"),
        "sha256": _checksum(model, blob),
        "model": model,
    }
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in ((ARRAYS, blob), (DESCRIPTION, json.dumps(description).encode())):
        partial = folder / f".{name}.{os.getpid()}"
        partial.write_bytes(content)
        partial.replace(folder / name)


def load_model(folder: str | os.PathLike[str]) -> Any:
    """Load what `save_model` wrote. Raises `ModelFileError` if that cannot be done faithfully."""
    folder = Path(folder)
    try:
        description = json.loads((folder / DESCRIPTION).read_bytes())
        _check_format(description, folder)
        blob = (folder / ARRAYS).read_bytes()
        if _checksum(description["model"], blob) != description["sha256"]:
            raise ValueError("its files do not match their checksum")
        model = _decode(description["model"], load_arrays(blob))
        if not isinstance(model, BaseEstimator):
            raise ValueError("it holds no estimator")
        return model
    except ModelFileError:
        raise
    except OSError as error:
        raise ModelFileError(
            f"Cannot read {error.filename}: {error.strerror}. "
            f"A saved model is a folder with {DESCRIPTION} and {ARRAYS}."
        ) from error
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, SafetensorError) as error:
        raise ModelFileError(
            f"The saved model in {folder} is damaged: {error}. Copy it again, or fit it again."
        ) from error


def _check_format(description: Any, folder: Path) -> None:
    if not isinstance(description, dict) or description.get("format") != FORMAT:
        raise ModelFileError(f"{folder / DESCRIPTION} does not describe a brainbraid model.")
    if description["format_version"] > FORMAT_VERSION:
        raise ModelFileError(
            f"The model in {folder} was saved by brainbraid {description.get('brainbraid_version')} in "
            f"format {description['format_version']}, and this version reads format {FORMAT_VERSION}. "
            "Upgrade brainbraid."
        )


def _checksum(model: Any, blob: bytes) -> str:
    return hashlib.sha256(json.dumps(model).encode() + blob).hexdigest()


def _allowed_class(name: str) -> Any:
    if name == "Pipeline":
        return Pipeline
    return estimator_class(name) if name in ESTIMATORS else None


def _encode(value: Any, arrays: Arrays, path: str) -> Any:
    """Turn a value into JSON, moving numeric arrays to `arrays`. `path` locates it for errors."""

    def tagged(kind: str, **parts: Any) -> dict[str, Any]:
        return {"type": kind} | {key: _encode(part, arrays, path) for key, part in parts.items()}

    def named(items: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _encode(item, arrays, f"{path}.{name}") for name, item in items.items()}

    match value:
        case np.generic():
            return _encode(value.item(), arrays, path)
        case float() if not math.isfinite(value):
            return tagged("float", text=str(value))
        case None | str() | int() | float():
            return value
        case list():
            return [_encode(item, arrays, path) for item in value]
        case tuple():
            return tagged("tuple", items=list(value))
        case Mapping():
            return tagged("dict", keys=list(value), values=list(value.values()))
        case np.ndarray() if value.dtype.kind in "biuf":
            key = str(len(arrays))
            arrays[key] = np.array(value, order="C")
            return tagged("array", key=key)
        case np.ndarray() if value.dtype.kind in "OU":
            kind = "objects" if value.dtype.kind == "O" else "strings"
            return tagged(kind, items=value.ravel().tolist(), shape=list(value.shape))
        case pd.Index():
            return tagged("index", items=value.tolist(), name=value.name)
        case pd.Series():
            return tagged("series", values=value.to_numpy(), index=value.index, name=value.name)
        case pd.DataFrame():
            values = [column.to_numpy() for _, column in value.items()]
            return tagged("frame", values=values, index=value.index, columns=value.columns)
        case BaseEstimator() if _allowed_class(type(value).__name__) is type(value):
            parameters = value.get_params(deep=False)
            if isinstance(value, Pipeline):
                parameters = {"steps": value.steps}  # its `memory` is a path that a fit would unpickle from
            state = {name: item for name, item in vars(value).items() if _is_state(name)}
            return tagged("estimator", name=type(value).__name__) | {
                "parameters": named(parameters),
                "state": named(state),
            }
    raise TypeError(
        f"Cannot save {path}, which holds a {type(value).__name__}. A saved model is made of brainbraid "
        "estimators, Pipelines, numpy arrays, pandas tables and plain values."
    )


def _is_state(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def _decode(node: Any, arrays: Arrays) -> Any:
    if isinstance(node, list):
        return [_decode(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    if node["type"] == "estimator":
        return _decode_estimator(node, arrays)
    parts = {key: _decode(part, arrays) for key, part in node.items()}
    match node["type"]:
        case "float":
            return float(parts["text"])
        case "tuple":
            return tuple(parts["items"])
        case "dict":
            return dict(zip(parts["keys"], parts["values"], strict=True))
        case "array":
            return arrays[parts["key"]].copy()
        case "objects":
            return np.fromiter(parts["items"], dtype=object).reshape(parts["shape"])
        case "strings":
            return np.array(parts["items"], dtype=str).reshape(parts["shape"])
        case "index":
            return pd.Index(parts["items"], name=parts["name"])
        case "series":
            return pd.Series(parts["values"], index=parts["index"], name=parts["name"])
        case "frame":
            frame = pd.DataFrame(dict(enumerate(parts["values"])), index=parts["index"])
            return frame.set_axis(parts["columns"], axis=1)
    raise ValueError(f"it holds a value of unknown type {node['type']!r}")


def _decode_estimator(node: dict[str, Any], arrays: Arrays) -> Any:
    cls = _allowed_class(node["name"])
    if cls is None:
        raise ModelFileError(
            f"The saved model holds a {node['name']!r}, which is no estimator of this version of brainbraid. "
            "If a newer version saved it, upgrade."
        )
    parameters = {name: _decode(item, arrays) for name, item in node["parameters"].items()}
    estimator = Pipeline(parameters["steps"]) if cls is Pipeline else cls(**parameters)
    for name, item in node["state"].items():
        if not _is_state(name):
            raise ValueError(f"{name!r} is no fitted attribute of {node['name']}")
        vars(estimator)[name] = _decode(item, arrays)
    return estimator
