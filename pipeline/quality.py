"""The quality-control pages: one per person, and one for the cohort."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from brainbraid.pipeline.atomic import remove_drafts
from brainbraid.pipeline.pages import embed, write_page
from brainbraid.pipeline.people import levels
from brainbraid.pipeline.records import Record

OUTLIER_DEVIATIONS = 3.5  # the usual limit for the modified z-score (Iglewicz and Hoaglin)
FEWEST_SCANS = 8
_MAD_TO_SD = 1.4826
_ROWS_SHOWN = 30
"""Of a table on the group page. The rest are folded away."""


def write_participant_page(out: Path, label: str, records: Sequence[Record]) -> None:
    paths = [figure["path"] for record in records for figure in record.figures]
    pictures = {
        path: embed((out / path).read_bytes(), Path(path).suffix) if (out / path).exists() else ""
        for path in paths
    }
    write_page(out / f"sub-{label}.html", "participant.html", label=label, records=records, pictures=pictures)


def write_group_page(
    out: Path, people: pd.DataFrame, records: Sequence[Record], modalities: pd.DataFrame, notes: Sequence[str]
) -> None:
    sites = levels(people["site"]).fillna("n/a") if "site" in people else pd.Series("all", people.index)
    site_of = sites.to_dict()
    by_visit, counts = defaultdict(list), Counter[tuple[str, str, str]]()
    for record in records:
        by_visit[record.scan.visit].append(record)
        counts[site_of.get(record.scan.visit, "n/a"), record.scan.kind, record.status] += 1
    by_site = defaultdict(list)
    for visit, site in site_of.items():
        by_site[site].append((visit, by_visit[visit]))
    remove_drafts(out, ".group.html")
    write_page(
        out / "group.html",
        "group.html",
        people=people.index.get_level_values(0).nunique(),
        visits=len(people),
        sites=dict(sorted(by_site.items())),
        counts=counts,
        kinds=sorted({record.scan.kind for record in records if record.status != "absent"}),
        failed=[record for record in records if record.status == "failed"],
        flagged=[record for record in records if record.status == "flagged"],
        outliers=find_outliers(records, site_of).to_dict("records"),
        pages={path.stem for path in out.glob("sub-*.html")},
        modalities=modalities,
        notes=notes,
        limit=OUTLIER_DEVIATIONS,
        fewest=FEWEST_SCANS,
        shown=_ROWS_SHOWN,
    )


def find_outliers(records: Sequence[Record], sites: dict[tuple[str, str], str]) -> pd.DataFrame:
    """Compare each quality measure with those of the same kind of scan at the same site. Worst first."""
    rows = [
        (*about, *measure)
        for record in records
        for scan in [record.scan]
        for about in [(sites.get(scan.visit, "n/a"), f"{scan.kind} {scan.tracer}", scan.visit[0], scan.name)]
        for measure in record.metrics.items()
    ]
    table = pd.DataFrame(rows, columns=["site", "kind", "participant_id", "scan", "measure", "value"])
    table["value"] = table["value"].astype(float)
    peers = table.groupby(["site", "kind", "measure"]).ngroup()
    table["median"] = table["value"].groupby(peers).transform("median")
    deviation = table["value"] - table["median"]
    spread = _MAD_TO_SD * deviation.abs().groupby(peers).transform("median")
    table["z"] = deviation / spread.where(spread > 0)
    enough = table["value"].groupby(peers).transform("count") >= FEWEST_SCANS
    return table[enough & (table["z"].abs() > OUTLIER_DEVIATIONS)].sort_values("z", key=abs, ascending=False)
