"""HTML pages that are one file each, open offline and show users' text as text."""

import base64
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from brainbraid.pipeline.atomic import write_text
from brainbraid.pipeline.formats import version


def write_page(path: Path, template: str, **content: Any) -> None:
    write_text(path, _environment().get_template(template).render(version=version("brainbraid"), **content))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("brainbraid.pipeline"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["cell"] = _cell
    return environment


def embed(image: bytes, ending: str = ".png") -> str:
    """Return a picture as a data address."""
    kind = "png" if ending == ".png" else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def _cell(value: object) -> object:
    if value is None or value != value:
        return "n/a"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3f}"
    return value
