"""Score the built-in T1w path against FreeSurfer, against DLMUSE and on shells of known thickness.

For DLMUSE, first run `brainbraid DATA/ixi OUT participant`, and pass `--ixi OUT`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from brainbraid.workflows import atlas
from brainbraid.workflows.anatomical.freesurfer.stats import read_stats
from brainbraid.workflows.anatomical.thickness import mean_thickness
from brainbraid.workflows.anatomical.tissues import denoise, fractions, tissue_scale
from brainbraid.workflows.anatomical.workflow import init_anatomical_wf
from brainbraid.workflows.images import Array, Image, load_image
from brainbraid.workflows.nodes import run_workflow
from brainbraid.workflows.registration import resample_labels
from brainbraid.workflows.scans import ANATOMY_FILES, Scan

NUCLEI = {10: 60, 49: 59, 11: 37, 50: 36, 12: 58, 51: 57, 13: 56, 52: 55, 17: 48, 53: 47, 18: 32, 54: 31}
"""Thalamus, caudate, putamen, pallidum, hippocampus and amygdala: FreeSurfer's number, and MUSE's."""

Rows = dict[str, str]


def dice(ours: Array, theirs: Array, pairs: dict[int, int]) -> float:
    either = (ours > 0) | (theirs > 0)
    a, b = ours[either], theirs[either]
    return float(
        np.mean(
            [2 * ((a == i) & (b == j)).sum() / ((a == i).sum() + (b == j).sum()) for i, j in pairs.items()]
        )
    )


def column(path: Path) -> pd.Series:
    return pd.read_csv(path, sep="\t", index_col=0).iloc[:, 0]


def against_freesurfer(subject: Path) -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        workflow = init_anatomical_wf(scans=(Scan(subject / "mri" / "brain.mgz"),))
        files = {
            d.modality or d.name: d.path for d in run_workflow(workflow, Path(folder))["product"].derivatives
        }
        labels = load_image(files[ANATOMY_FILES["atlas_dk"]], None).data
        volume, thickness = column(files["t1_volume_dk"]), column(files["t1_thickness"])
    truth = load_image(subject / "mri" / "aparc+aseg.mgz", None).data
    theirs = pd.Series(read_stats(subject).measures)
    cortex, nuclei = list(atlas.DK_CORTEX.values()), [atlas.DK_REGIONS[number] for number in NUCLEI]
    stems = [name.removeprefix("ctx-").replace("-", "_") for name in cortex]
    rows = {
        "Dice, 12 subcortical structures": f"{dice(labels, truth, {n: n for n in NUCLEI}):.3f}",
        "Dice, 68 cortical regions": f"{dice(labels, truth, {n: n for n in atlas.DK_CORTEX}):.3f}",
    }
    for name, a, b in (
        ("Subcortical volume", volume[nuclei], theirs[nuclei]),
        ("Cortical volume", volume[cortex], theirs[[f"{stem}_volume" for stem in stems]]),
        ("Thickness", thickness[cortex], theirs[[f"{stem}_thickness" for stem in stems]]),
    ):
        rows[f"{name}: r over regions; ratio of means"] = (
            f"{np.corrcoef(a, b)[0, 1]:.3f}; {a.mean() / b.mean():.2f}"
        )
    return rows


def against_dlmuse(ixi: Path, out: Path) -> Rows:
    muse = pd.read_csv(ixi / "derivatives" / "dlmuse" / "volumes.tsv", sep="\t", index_col=0)
    people = pd.read_csv(ixi / "participants.tsv", sep="\t", index_col=0)
    for person in people.index:
        anat = out / person / "anat"
        volume = column(anat / f"{person}_atlas-DK_desc-volume_morph.tsv")
        labels = load_image(anat / f"{person}_{ANATOMY_FILES['atlas_dk']}", None)
        mask = load_image(anat / f"{person}_{ANATOMY_FILES['mask']}")
        theirs = load_image(next((ixi / "derivatives" / "dlmuse" / person).rglob("*dseg.nii.gz")), None)
        people.loc[person, ["ventricles", "hippocampi", "mask", "thickness", "dice"]] = [
            volume.filter(regex="Ventricle|Inf-Lat-Vent").sum(skipna=False),
            volume.filter(like="Hippocampus").sum(skipna=False),
            mask.data.sum() * mask.voxel_volume,
            column(anat / f"{person}_atlas-DK_desc-thickness_morph.tsv").mean(),
            dice(labels.data, resample_labels(theirs, labels).data, NUCLEI),
        ]
    old, young = (people.thickness[people.group == group] for group in ("old", "young"))
    status = pd.read_csv(out / "status.tsv", sep="\t").query("scan == 'T1w'").status.value_counts()
    return {
        "Status": ", ".join(f"{count} {name}" for name, count in status.items()),
        "Ventricle volume: r": f"{people.ventricles.corr(muse['509']):.3f}",
        "Hippocampal volume: r": f"{people.hippocampi.corr(muse['47'] + muse['48']):.3f}",
        "Mask volume and intracranial volume: r": f"{people['mask'].corr(muse['702']):.3f}",
        "Dice, 12 subcortical structures: mean": f"{people.dice.mean():.3f}",
        "Thickness, young and old (mm)": f"{young.mean():.2f} and {old.mean():.2f} "
        f"(p = {stats.ttest_ind(young, old, equal_var=False).pvalue:.0e})",
    }


def shell_thickness(thickness: float, spacing: tuple[float, float, float], noise: float = 0.03) -> float:
    """Measure a noisy T1w of a white ball, 15 mm in radius, under a grey shell."""
    fine = 5
    axes = [(np.arange(int(48 / edge) * fine) + 0.5) * edge / fine - 23.7 for edge in spacing]
    radius = np.sqrt(sum(axis.astype(np.float32) ** 2 for axis in np.ix_(*axes)))
    levels = (0.25, 0.65, 1.0)
    sharp = np.array(levels, np.float32)[(radius < 15).astype(np.uint8) + (radius < 15 + thickness)]
    values = sharp.reshape([n for axis in axes for n in (len(axis) // fine, fine)]).mean(axis=(1, 3, 5))
    values += np.random.default_rng(0).normal(0, noise, values.shape)
    tissues = fractions(tissue_scale(denoise(values, values > 0.85), levels))
    return float(mean_thickness(Image(tissues, np.diag([*spacing, 1])), np.ones(values.shape, int), 2)[1])


def on_shells() -> Rows:
    return {
        f"Error (mm) at {' x '.join(map(str, spacing))} mm, for 1.5, 2.5 and 4 mm": ", ".join(
            f"{shell_thickness(thickness, spacing) - thickness:+.2f}" for thickness in (1.5, 2.5, 4)
        )
        for spacing in ((1, 1, 1), (0.9, 0.9, 1.2), (2, 2, 2))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--ixi", type=Path, help="brainbraid's output folder for DATA/ixi")
    parser.add_argument("--quick", action="store_true", help="the shells only")
    arguments = parser.parse_args()
    results = {"Shells": on_shells()}
    if not arguments.quick:
        results["FreeSurfer 6.0"] = against_freesurfer(arguments.data.resolve() / "freesurfer/v6.0/subject1")
    if arguments.ixi:
        results["DLMUSE on IXI"] = against_dlmuse(arguments.data / "ixi", arguments.ixi)
    print("| Reference | Measure | Result |\n| --- | --- | --- |")
    for reference, rows in results.items():
        for name, value in rows.items():
            print(f"| {reference} | {name} | {value} |")


if __name__ == "__main__":
    main()
