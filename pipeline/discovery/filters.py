"""The ``--bids-filter-file``: for each kind of scan, the entities that its name must have."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from brainbraid.pipeline.discovery.files import read_json
from brainbraid.pipeline.errors import NoInputError, UsageError
from brainbraid.pipeline.kinds import KINDS
from brainbraid.workflows.scans import ScanError

Query = Mapping[str, tuple[str | None, ...]]
"""The values allowed for each entity. ``None`` allows its absence, and ``"*"`` any value."""

_OTHER_APPS_KINDS = ("t2w", "flair", "bold", "sbref", "roi", "asl", "mask")
_SHORT_NAMES = {
    "subject": "sub",
    "session": "ses",
    "acquisition": "acq",
    "ceagent": "ce",
    "tracer": "trc",
    "reconstruction": "rec",
    "direction": "dir",
    "inversion": "inv",
    **{
        name: name
        for name in ("task", "run", "echo", "flip", "mt", "part", "chunk", "space", "desc", "suffix")
    },
}
_IMPLIED = ("datatype", "extension")


def read_filters(path: Path) -> dict[str, Query]:
    """Read a filter file such as ``{"t1w": {"acquisition": "MPRAGE", "run": [1, 2]}}``."""
    if not path.is_file():
        raise NoInputError(f"The filter file {path} does not exist.")
    try:
        return parse_filters(read_json(path), path.name)
    except ScanError as error:
        raise UsageError(str(error)) from error


def parse_filters(filters: Mapping[str, Any], source: str = "The filter") -> dict[str, Query]:
    """Check the queries, and bring them to short entity names and tuples of text."""
    queries: dict[str, Query] = {}
    ours = [*map(str.lower, KINDS), "fmap"]
    for kind, query in filters.items():
        if kind.lower() in _OTHER_APPS_KINDS and kind.lower() not in ours:
            continue
        if kind.lower() not in ours or not isinstance(query, Mapping):
            raise UsageError(
                f"{source}: expected one of {', '.join(ours)} with an object of entities, "
                f"but found {kind!r}: {query!r}."
            )
        parsed = {}
        for name, allowed in query.items():
            if name in _IMPLIED:
                continue
            key = _SHORT_NAMES.get(name, str(name))
            if key not in _SHORT_NAMES.values():
                raise UsageError(f"{source}: {name!r} is not an entity. Use {', '.join(_SHORT_NAMES)}.")
            values = allowed if isinstance(allowed, list | tuple) else [allowed]
            parsed[key] = tuple(
                None if value is None else str(value).removeprefix(f"{key}-") for value in values
            )
        queries[kind.lower()] = parsed
    return queries


def matches(entities: Mapping[str, str | None], query: Query) -> bool:
    """Say whether a file's entities satisfy a query."""
    return all(any(_allows(key, value, entities.get(key)) for value in query[key]) for key in query)


def _allows(key: str, wanted: str | None, found: str | None) -> bool:
    if wanted is None or found is None:
        return wanted is found
    if key in ("run", "echo", "flip", "inv", "chunk"):
        wanted, found = wanted.lstrip("0"), found.lstrip("0")
    if key == "trc" and wanted != "*":
        wanted, found = tracer_label(wanted), tracer_label(found)
    # A scan whose parts were joined has all their labels.
    return wanted in ("*", found) or (key == "acq" and wanted in found.split("+"))


def tracer_label(name: str) -> str:
    """Reduce a tracer's name to lower-case letters and digits."""
    return "".join(letter for letter in name.lower() if letter.isascii() and letter.isalnum())
