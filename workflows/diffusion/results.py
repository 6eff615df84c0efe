"""The steps that turn a clean scan into derivatives and the pictures of its page."""

from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine

from brainbraid.workflows.diffusion.connectomes import track_scan
from brainbraid.workflows.diffusion.figures import draw_network, plot_motion
from brainbraid.workflows.diffusion.gradients import write_gradients
from brainbraid.workflows.diffusion.masking import grow
from brainbraid.workflows.diffusion.merging import CleanScan, motion_table
from brainbraid.workflows.diffusion.motion import Motion
from brainbraid.workflows.diffusion.regions import BUILT_IN, Regions
from brainbraid.workflows.diffusion.runs import Run, anatomical_volumes
from brainbraid.workflows.diffusion.series import write_series
from brainbraid.workflows.diffusion.settings import DiffusionSettings
from brainbraid.workflows.diffusion.tracking.edges import Parcellation
from brainbraid.workflows.figures import mosaic
from brainbraid.workflows.images import load_image
from brainbraid.workflows.products import Derivative, Figure, Product
from brainbraid.workflows.registration import resample, resample_labels
from brainbraid.workflows.scans import ScanError
from brainbraid.workflows.threads import each

MAX_STEP = 3.0
"""A scan is flagged if its mean framewise displacement is over this many mm."""


def report_correction(
    runs: tuple[Run, ...],
    motions: tuple[Motion, ...],
    clean: CleanScan,
    mask: Path,
    correct: bool,
    folder: Path,
) -> Product:
    """Save the clean scan, and show the motion and what the correction changed."""
    dwi, brain = clean.image(), load_image(mask, None).data > 0
    table = motion_table(runs, motions)
    write_gradients(clean.gradients, dwi.affine, folder / "dwi.bval", folder / "dwi.bvec")
    near, rows = grow(brain, dwi.spacing, 4.0), range(len(clean.gradients))
    top = max(each(lambda row: float(dwi.data[..., row].max()), rows))
    saved = write_series(folder / "dwi.nii.gz", dwi, len(rows), lambda row: dwi.data[..., row] * near, top)
    about = {"Description": "The diffusion scan that was tracked, merged and cut to the brain."}
    derivatives = [
        Derivative("desc-preproc_dwi.bval", folder / "dwi.bval", about),
        Derivative("desc-preproc_dwi.bvec", folder / "dwi.bvec", about),
        Derivative("desc-preproc_dwi.nii.gz", saved, about),
    ]
    if not correct:
        return Product(tuple(derivatives), facts={"Motion correction": "none"})

    table.to_csv(folder / "motion.tsv", sep="\t", index=False, na_rep="n/a", float_format="%.5g")
    units = {
        "Description": "Each volume's position relative to the first of its run, in world axes.",
        "Units": {"trans": "mm", "rot": "degrees", "eddy": "%", "framewise_displacement": "mm"},
    }
    derivatives.append(Derivative("desc-motion_timeseries.tsv", folder / "motion.tsv", units))
    shell = anatomical_volumes(runs[0].gradients)
    worst = shell[np.argmax(np.nan_to_num(table["framewise_displacement"].to_numpy()[shell]))]
    figures = [
        Figure(
            "Volumes and motion",
            plot_motion(folder / "motion.png", table),
            "Relative to the first volume of each run. Translation along the phase-encoding axis "
            "includes the shift by eddy currents.",
        )
    ]
    for title, image in (("Before correction", runs[0].image()), ("After correction", dwi)):
        volume = image.like(np.array(image.data[..., worst]))
        picture = mosaic(folder / f"{title[0]}.jpg", volume, mask=brain, outlines=[brain])
        caption = f"Volume {worst + 1}, which moved most. The red line is the corrected brain."
        figures.append(Figure(title, picture, caption))
    step = float(np.nan_to_num(table["framewise_displacement"].mean()))
    blind = [run.name for run in runs if run.phase is None]
    done = "head motion and linear eddy currents, with the gradients rotated"
    if blind:
        done = f"head motion alone in {', '.join(blind)}: the sidecar gives no phase-encoding axis"
    return Product(
        tuple(derivatives),
        tuple(figures),
        (f"The head moved much: {step:.1f} mm from one volume to the next, on average.",) * (step > MAX_STEP),
        {"Motion correction": done},
        {"mean_framewise_displacement": step},
    )


def make_networks(
    clean: CleanScan, atlases: tuple[Regions, ...], mask: Path, settings: DiffusionSettings, folder: Path
) -> Product:
    """Run the trackers, and save their matrices and the tensor's maps."""
    dwi, brain = clean.image(), load_image(mask, None).data > 0
    parcellations = {
        one.atlas: Parcellation(load_image(one.labels, None), dict(one.names)) for one in atlases
    }
    tracking = track_scan(
        dwi,
        clean.gradients,
        brain,
        parcellations,
        settings,
        noise=clean.noise,
        tractograms=folder if settings.save_tractograms else None,
    )
    if not tracking.networks:
        reasons = " ".join(tracking.skipped.values())
        raise ScanError(f"None of the trackers asked for can run on this scan. {reasons}")
    derivatives = [
        Derivative(
            f"model-tensor_param-{name}_dwimap.nii.gz",
            dwi.like(values).save(folder / f"{name}.nii.gz"),
            {"Description": description, "Units": units},
        )
        for name, values, description, units in (
            ("fa", tracking.fa, "Fractional anisotropy.", "1"),
            ("md", tracking.md, "Mean diffusivity.", "mm^2/s"),
        )
    ]
    colours = dwi.like(np.abs(tracking.principal) * tracking.fa[..., None])
    figures = [
        Figure(
            "Colour FA",
            mosaic(folder / "colour.jpg", colours, mask=brain),
            "Red runs left to right, green back to front, and blue up and down.",
        )
    ]
    for name, parcellation in parcellations.items():
        labels = parcellation.labels
        fa, inside = resample(dwi.like(tracking.fa), labels), resample_labels(dwi.like(brain), labels)
        picture = mosaic(folder / f"{name}.jpg", fa, mask=inside.data, labels=labels.data)
        figures.append(
            Figure(f"The {name} atlas on FA", picture, "The regions should lie on the grey matter.")
        )

    flags = list(tracking.skipped.values())
    for tracker, network in tracking.networks.items():
        for regions in atlases:
            matrix, gone = network.matrices[regions.atlas], list(regions.uncovered)
            matrix.loc[gone, :] = matrix.loc[:, gone] = np.nan
            name = f"atlas-{regions.atlas}_desc-{tracker}_relmat.tsv"
            matrix.to_csv(folder / name, sep="\t", na_rep="n/a", float_format="%.6g", index_label="region")
            modality = f"connectome_{tracker}" + ("" if regions.atlas == BUILT_IN else f"_{regions.atlas}")
            derivatives.append(Derivative(name, folder / name, network.metadata, modality))
        if settings.save_tractograms:
            about = {
                "Description": f"The streamlines of {tracker}, in the scan's world space.",
                "Units": "mm",
            }
            derivatives.append(Derivative(f"desc-{tracker}_tractogram.tck", folder / f"{tracker}.tck", about))
        if network.streamlines < 0.05 * network.seeds:
            flags.append(f"{tracker} kept only {network.streamlines} streamlines from {network.seeds} seeds.")
    points = apply_affine(dwi.affine, np.argwhere(brain))

    def show(tracker: str) -> Figure:
        network = tracking.networks[tracker]
        picture = draw_network(folder / f"{tracker}.jpg", network.sample, points, network.matrices[BUILT_IN])
        caption = (
            f"A sample of {network.streamlines:,} streamlines, {network.mean_length:.0f} mm long on average. "
            "The matrix has the left regions first, spans four decades, and is grey where n/a."
        )
        return Figure(tracker, picture, caption)

    figures += each(show, tracking.networks)
    metrics = {
        "median_fa": float(np.median(tracking.fa[brain])),
        "brain_ml": float(brain.sum() * dwi.voxel_volume / 1000),
    }
    return Product(tuple(derivatives), tuple(figures), tuple(flags), tracking.facts, metrics)
