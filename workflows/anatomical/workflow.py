"""The built-in T1w workflow, which needs no FreeSurfer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import call
from pathlib import Path

import numpy as np
from nipype import Workflow

from brainbraid.workflows import atlas
from brainbraid.workflows.anatomical.extraction import brain_mask
from brainbraid.workflows.anatomical.labels import Segmentation, segment
from brainbraid.workflows.anatomical.measures import measure
from brainbraid.workflows.anatomical.quality import review
from brainbraid.workflows.anatomical.template_fit import fit_template
from brainbraid.workflows.anatomical.tissues import denoise, fit_bias, tissue_scale
from brainbraid.workflows.images import Image, load_image, read_header
from brainbraid.workflows.nodes import ports, step
from brainbraid.workflows.products import Derivative, Product
from brainbraid.workflows.registration import Transform, register, resample, resample_labels
from brainbraid.workflows.registration.grids import reimage
from brainbraid.workflows.registration.transform import field_of_view
from brainbraid.workflows.scans import ANATOMY_FILES, Scan, ScanError
from brainbraid.workflows.tables import write_table
from brainbraid.workflows.threads import each

_SAME_HEAD = 0.6
"""The least registration quality between two runs, which share far more than two contrasts do."""


def init_anatomical_wf(*, scans: tuple[Scan, ...]) -> Workflow:
    """Build the workflow from the runs of one T1w protocol to labels, volumes and cortical thickness."""
    inputnode = ports("inputnode", ["scans"], scans=scans)
    outputnode = ports("outputnode", ["product"])
    average = step(average_runs, ("t1w", "product"))
    extract = step(extract_brain, ("brain", "mask", "product"), name_of_scan=scans[0].path.name)
    fit = step(register_template, ("transform", "product"), name_of_scan=scans[0].path.name)
    label = step(label_brain, ("product",))
    collect = step(_collect, ("product",))
    workflow = Workflow("anatomical")
    workflow.connect(inputnode, "scans", average, "scans")
    for node in (extract, label):
        workflow.connect(average, "t1w", node, "t1w")
    for node in (fit, label):
        workflow.connect([(extract, node, [("brain", "brain"), ("mask", "mask")])])
    workflow.connect(fit, "transform", label, "transform")
    for node, field in ((average, "runs"), (extract, "mask"), (fit, "fit"), (label, "labels")):
        workflow.connect(node, "product", collect, field)
    workflow.connect(collect, "product", outputnode, "product")
    return workflow


def average_runs(scans: tuple[Scan, ...], folder: Path) -> tuple[Path, Product]:
    """Average the runs on the first one's grid, leaving out any that does not align with it."""
    first, *others = (_load_t1w(scan.path) for scan in scans)
    flags = [note for scan in scans for note in read_header(scan.path).notes]
    mean, count, used = first.data.copy(), np.ones(first.shape, np.uint8), 1
    for scan, run in zip(scans[1:], others, strict=True):
        found = register(first, run)
        if found.quality < _SAME_HEAD:
            flags.append(f"{scan.path.name} does not align with {scans[0].path.name} and was left out.")
            continue
        seen = field_of_view(run, first, found.transform)
        moved = resample(run, first, found.transform).data
        count += seen
        mean += seen * (moved * (first.data[seen].mean() / moved[seen].mean()) - mean) / count
        used += 1
    facts = {
        "Voxel size": " x ".join(f"{edge:.2f}" for edge in first.spacing) + " mm",
        "Runs averaged": str(used),
    }
    return first.like(mean).save(folder / "t1w.nii"), Product(flags=tuple(flags), facts=facts)


def extract_brain(t1w: Path, name_of_scan: str, folder: Path) -> tuple[Path, Path, Product]:
    """Mask the brain with the CSF around it, and cut out the copy of both that the later steps work on.

    The copy is in RAS order, so that storage makes no difference, and no finer than 1 mm, so that the
    measures of a finer scan compare with those of the usual one.
    """
    image = load_image(t1w)
    upright = image.canonical()
    with _naming(name_of_scan):
        mask = upright.like(brain_mask(upright))
    path = image.like(mask.oriented_like(image.affine).data).save(folder / ANATOMY_FILES["mask"])
    box = upright.box_around(mask.data, 8)
    brain = reimage(upright.crop(box), np.maximum(upright.spacing, 1))
    return (
        brain.save(folder / "brain.nii"),
        brain.like(resample(mask.crop(box), brain).data > 0.5).save(folder / "mask.nii"),
        Product((Derivative(path.name, path, {"Type": "Brain", "Description": "Made by deepbet"}),)),
    )


def register_template(brain: Path, mask: Path, name_of_scan: str, folder: Path) -> tuple[Path, Product]:
    """Find the map from the person to the template, and refuse a scan that does not fit it."""
    with _naming(name_of_scan):
        transform, verdict = fit_template(load_image(brain), load_image(mask, None).data > 0)
    light = transform.thinned(4).save(folder / ANATOMY_FILES["to_template"])
    about = {"Description": "Maps points of the T1w to the symmetric ICBM 2009a template"}
    return transform.save(folder / "full.npz"), Product((Derivative(light.name, light, about),)) + verdict


def label_brain(t1w: Path, brain: Path, mask: Path, transform: Path, folder: Path) -> Product:
    """Correct the bias, classify the tissues, draw both atlases and measure them."""
    grid, inside, to_template = load_image(brain), load_image(mask, None).data > 0, Transform.load(transform)
    bias, levels = fit_bias(grid, inside, to_template)
    corrected = grid.like(grid.data / resample(bias, grid, extend=True).data)
    values = denoise(corrected.data, inside & (corrected.data > levels[1:].mean()))
    found = segment(grid.like(tissue_scale(values, levels) * inside), inside, to_template)
    scan = load_image(t1w)
    results: list[Callable[[], Product]] = [
        lambda: _write_corrected(scan, bias, folder),
        lambda: _write_segmentation(found, grid, scan, folder),
        lambda: measure(found, grid, scan, to_template, folder),
        lambda: review(corrected, inside, found, folder),
    ]
    return sum(each(call, results), Product())


def _write_corrected(scan: Image, bias: Image, folder: Path) -> Product:
    head = scan.like(np.maximum(scan.data, 0) / resample(bias, scan, extend=True).data)
    about = {"Description": "Bias-corrected, with white matter near 1", "SkullStripped": False}
    path = head.save(folder / ANATOMY_FILES["t1w"], np.uint16)
    return Product((Derivative(path.name, path, about),))


def _write_segmentation(found: Segmentation, grid: Image, scan: Image, folder: Path) -> Product:
    path = resample(grid.like(found.tissues), scan).save(folder / ANATOMY_FILES["tissues"], np.uint8)
    derivatives = [Derivative(path.name, path, {"Description": "Shares of CSF, grey and white matter"})]
    for key, labels, names, what in (
        ("atlas", found.regions, dict(enumerate(atlas.REGIONS, 1)), "The 113 Harvard-Oxford regions"),
        (
            "atlas_dk",
            found.labels,
            atlas.DK_REGIONS,
            "Desikan-Killiany and other labels, by FreeSurfer's numbers",
        ),
    ):
        path = resample_labels(grid.like(labels), scan).save(folder / ANATOMY_FILES[key])
        lookup = write_table(atlas.names_file(path), ("index", "name"), sorted(names.items()))
        derivatives += [Derivative(file.name, file, {"Description": what}) for file in (path, lookup)]
    return Product(tuple(derivatives))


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


@contextmanager
def _naming(scan: str) -> Iterator[None]:
    try:
        yield
    except ScanError as error:
        raise ScanError(f"{scan}: {error}") from error
