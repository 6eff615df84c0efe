"""Judge whether the connectomes in an output folder are plausible.

Most weight should stay within a hemisphere, and a region should be linked to its twin in the other
hemisphere more strongly than to the other regions there. The exit status is 1 if a matrix fails either.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd


def judge(matrix: pd.DataFrame) -> tuple[float, float, int, int]:
    """The share of weight within hemispheres, the twins' gain, the twins linked and the regions n/a."""
    left = [name for name in matrix.index if name.startswith("Left_")]
    right = [name.replace("Left_", "Right_", 1) for name in left]
    across = matrix.loc[left, right].to_numpy()
    within = sum(np.nansum(matrix.loc[side, side].to_numpy()) for side in (left, right)) / 2
    twins = np.eye(len(left), dtype=bool)
    gain = np.nanmean(across[twins]) / np.nanmean(across[~twins])
    linked, missing = (across[twins] > 0).sum(), matrix.isna().all().sum()
    return float(within / (within + np.nansum(across))), float(gain), int(linked), int(missing)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the output folder of the participant level")
    paths = sorted(parser.parse_args().out.glob("sub-*/**/*atlas-HO113_desc-*_relmat.tsv"))
    print(
        "| Scan | Tracker | Within a hemisphere | Twins over other crossings | Twins linked | Regions n/a |"
    )
    print("| --- " * 6 + "|")
    plausible = bool(paths)
    for path in paths:
        scan, tracker = path.name.removesuffix("_relmat.tsv").split("_atlas-HO113_desc-")
        within, gain, linked, missing = judge(pd.read_csv(path, sep="\t", index_col=0))
        plausible &= within > 0.5 and gain > 1
        print(f"| {scan} | {tracker} | {within:.2f} | {gain:.1f} | {linked} | {missing} |")
    sys.exit(not plausible)


if __name__ == "__main__":
    main()
