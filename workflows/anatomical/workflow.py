"""The built-in T1w workflow, which needs no FreeSurfer."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from nipype import Workflow

from brainbraid.workflows.anatomical.extraction import brain_mask
from brainbraid.workflows.anatomical.labels import segment
from brainbraid.workflows.anatomical.measures import measure
from brainbraid.workflows.anatomical.quality import review
from brainbraid.workflows.anatomical.template_fit import fit_template
from brainbraid.workflows.anatomical.tissues import denoise, fit_bias, tissue_scale
from brainbraid.workflows.images import Array, Image, load_image, read_header
from brainbraid.workflows.nodes import ports, step
from brainbraid.workflows.products import Derivative, Product
from brainbraid.workflows.registration import Transform, register, resample, resample_labels
from brainbraid.workflows.registration.grids import shrink
from brainbraid.workflows.registration.transform import field_of_view
from brainbraid.workflows.scans import ANATOMY_FILES, Scan, ScanError

_SAME_HEAD = 0.6
"""The least registration quality between two runs, which share far more than two contrasts do."""


def init_anatomical_wf(*, scans: tuple[Scan, ...]) -> Workflow:
    """Build the workflow from the runs of one T1w protocol to labels, volumes and cortical thickness."""
    inputnode = ports("inputnode", ["scans"], scans=scans)
    outputnode = ports("outputnode", ["product"])
    average = step(average_runs, ("t1w", "product"))
    extract = step(extract_brain, ("mask", "product"), name_of_scan=scans[0].path.name)
    fit = step(register_template, ("transform", "product"), name_of_scan=scans[0].path.name)
    label = step(label_brain, ("product",))
    collect = step(_collect, ("product",))
    workflow = Workflow("anatomical")
    workflow.connect(inputnode, "scans", average, "scans")
    for node in (extract, fit, label):
        workflow.connect(average, "t1w", node, "t1w")
    for node in (fit, label):
        workflow.connect(extract, "mask", node, "mask")
    workflow.connect(fit, "transform", label, "transform")
    for node, field in ((average, "runs"), (extract, "mask"), (fit, "fit"), (label, "labels")):
        workflow.connect(node, "product", collect, field)
    workflow.connect(collect, "product", outputnode, "product")
    return workflow


def average_runs(scans: tuple[Scan, ...], folder: Path) -> tuple[Path, Product]:
    """Average the runs on the first one's grid, leaving out any that does not align with it."""
    first, *others = (_load_t1w(scan.path) for scan in scans)
    flags = [note for scan in scans for note in read_header(scan.path).notes]
    total, count, used = first.data.copy(), np.ones(first.shape, np.float32), 1
    for scan, run in zip(scans[1:], others, strict=True):
        found = register(first, run)
        if found.quality < _SAME_HEAD:
            flags.append(f"{scan.path.name} does not align with {scans[0].path.name} and was left out.")
            continue
        seen = field_of_view(run, first, found.transform)
        moved = resample(run, first, found.transform).data
        total += moved * (first.data[seen].mean() / moved[seen].mean())
        count += seen
        used += 1
    facts = {
        "Voxel size": " x ".join(f"{edge:.2f}" for edge in first.spacing) + " mm",
        "Runs averaged": str(used),
    }
    return first.like(total / count).save(folder / "t1w.nii"), Product(flags=tuple(flags), facts=facts)


def extract_brain(t1w: Path, name_of_scan: str, folder: Path) -> tuple[Path, Product]:
    """Mask the brain with the CSF around it."""
    image = load_image(t1w)
    upright = image.canonical()
    with _naming(name_of_scan):
        mask = upright.like(brain_mask(upright)).oriented_like(image.affine)
    path = image.like(mask.data).save(folder / ANATOMY_FILES["mask"])
    return path, Product((Derivative(path.name, path, {"Type": "Brain", "Description": "Made by deepbet"}),))


def register_template(t1w: Path, mask: Path, name_of_scan: str, folder: Path) -> tuple[Path, Product]:
    """Find the map from the person to the template, and refuse a scan that does not fit it."""
    with _naming(name_of_scan):
        transform, verdict = fit_template(*_working_copy(load_image(t1w), mask))
    light = transform.thinned(4).save(folder / ANATOMY_FILES["to_template"])
    about = {"Description": "Maps points of the T1w to the symmetric ICBM 2009a template"}
    return transform.save(folder / "full.npz"), Product((Derivative(light.name, light, about),)) + verdict


def label_brain(t1w: Path, mask: Path, transform: Path, folder: Path) -> Product:
    """Correct the bias, classify the tissues, draw both atlases and measure them."""
    scan, to_template = load_image(t1w), Transform.load(transform)
    grid, brain = _working_copy(scan, mask)
    bias, levels = fit_bias(grid, brain, to_template)
    corrected = grid.like(grid.data / resample(bias, grid, extend=True).data)
    values = denoise(corrected.data, brain & (corrected.data > levels[1:].mean()))
    found = segment(grid.like(tissue_scale(values, levels) * brain), brain, to_template)

    head = scan.like(np.maximum(scan.data, 0) / resample(bias, scan, extend=True).data)
    images = {
        "t1w": (head, np.uint16, "Bias-corrected, with white matter near 1"),
        "tissues": (
            resample(grid.like(found.tissues), scan),
            np.uint8,
            "Shares of CSF, grey and white matter",
        ),
        "atlas": (resample_labels(grid.like(found.regions), scan), None, "The 113 Harvard-Oxford regions"),
        "atlas_dk": (resample_labels(grid.like(found.labels), scan), None, "By FreeSurfer's label numbers"),
    }
    derivatives = tuple(
        Derivative(ANATOMY_FILES[key], image.save(folder / ANATOMY_FILES[key], dtype), {"Description": what})
        for key, (image, dtype, what) in images.items()
    )
    tables = measure(found, grid, scan, to_template, folder)
    return Product(derivatives) + tables + review(corrected, brain, found, folder)


def _collect(runs: Product, mask: Product, fit: Product, labels: Product) -> Product:
    return runs + mask + fit + labels


def _load_t1w(path: Path) -> Image:
    image = load_image(path)
    if image.data.ndim > 3:
        raise ScanError(
            f"{path.name} should be one volume, but has shape {image.data.shape}. Keep the T1w alone."
        )
    if image.data.max() <= max(image.data.min(), 0):
        raise ScanError(f"{path.name} is empty: no voxel stands out above zero. Convert it again.")
    extent = image.spacing * image.shape
    if extent.min() < 50 or extent.max() > 1000:
        size = " x ".join(f"{length:.3g}" for length in extent)
        raise ScanError(
            f"{path.name} spans {size} mm, unlike a human head. Check its voxel size and coverage."
        )
    return image


def _working_copy(scan: Image, mask: Path) -> tuple[Image, Array]:
    """Cut out the brain, in RAS order so that storage makes no difference, and no finer than about 1 mm."""
    scan, brain = scan.canonical(), load_image(mask).canonical()
    box = scan.box_around(brain.data > 0, 8)
    return shrink(scan.crop(box), 1), shrink(brain.crop(box), 1).data > 0.5


@contextmanager
def _naming(scan: str) -> Iterator[None]:
    try:
        yield
    except ScanError as error:
        raise ScanError(f"{scan}: {error}") from error
