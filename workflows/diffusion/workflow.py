"""The diffusion workflow: from the runs of one protocol to their connectomes."""

from dataclasses import replace

from nipype import Workflow

from brainbraid.workflows.atlas import names_file
from brainbraid.workflows.diffusion.coherence import check_gradients
from brainbraid.workflows.diffusion.denoising import denoise_runs
from brainbraid.workflows.diffusion.merging import merge_runs, place_runs, track_motion
from brainbraid.workflows.diffusion.regions import place_atlases
from brainbraid.workflows.diffusion.results import make_networks, report_correction
from brainbraid.workflows.diffusion.runs import load_runs
from brainbraid.workflows.diffusion.settings import DiffusionSettings
from brainbraid.workflows.nodes import ports, step
from brainbraid.workflows.products import Product
from brainbraid.workflows.scans import Anatomy, FieldMap, Scan


def init_diffusion_wf(
    *,
    scans: tuple[Scan, ...],
    fieldmaps: tuple[FieldMap, ...],
    anatomy: Anatomy | None,
    settings: DiffusionSettings,
    preprocessed: bool = False,
) -> Workflow:
    """Build the workflow for the runs of one protocol at one visit.

    ``preprocessed`` scans are QSIPrep's: they are not corrected again, and their bvecs follow its
    convention. They lie in a space of their own, so they are registered to the T1w like any other.
    """
    correct = settings.correct and not preprocessed
    own = () if settings.atlas is None else (settings.atlas, names_file(settings.atlas))
    inputs = ports(
        "inputnode", ["scans", "fieldmaps", "anatomy"], scans=scans, fieldmaps=fieldmaps, anatomy=anatomy
    )
    outputs = ports("outputnode", ["product"])
    load = step(load_runs, ["runs", "product"], preprocessed=preprocessed)
    denoise = step(denoise_runs, ["runs", "product"], correct=correct)
    check = step(check_gradients, ["runs", "product"])
    motion = step(track_motion, ["motions"], correct=correct)
    place = step(place_runs, ["field", "placements", "product"], correct=correct)
    merge = step(merge_runs, ["clean", "product"])
    regions = step(place_atlases, ["atlases", "mask", "product"], own=own)
    report = step(report_correction, ["product"], correct=correct)
    track = step(make_networks, ["product"], settings=settings)
    gather = step(_gather, ["product"], preprocessed=preprocessed)

    workflow = Workflow("diffusion")
    for source, fields, targets in (
        (inputs, ["scans"], [load]),
        (inputs, ["fieldmaps", "anatomy"], [place]),
        (inputs, ["anatomy"], [regions]),
        (load, ["runs"], [denoise, report]),
        (denoise, ["runs"], [check]),
        (check, ["runs"], [motion, place, merge]),
        (motion, ["motions"], [place, merge, report]),
        (place, ["field", "placements"], [merge]),
        (merge, ["clean"], [regions, report, track]),
        (regions, ["mask"], [report, track]),
        (regions, ["atlases"], [track]),
        (gather, ["product"], [outputs]),
    ):
        workflow.connect([(source, target, [(field, field) for field in fields]) for target in targets])
    for node in (load, merge, denoise, check, place, report, regions, track):
        workflow.connect(node, "product", gather, node.name)
    return workflow


def _gather(
    load_runs: Product,
    merge_runs: Product,
    denoise_runs: Product,
    check_gradients: Product,
    place_runs: Product,
    report_correction: Product,
    place_atlases: Product,
    make_networks: Product,
    preprocessed: bool,
) -> Product:
    """Add up the steps' products, and record in every sidecar what was done to the scan."""
    product = load_runs + merge_runs + denoise_runs + check_gradients + place_runs
    product += report_correction + place_atlases + make_networks
    steps = ("Denoising", "Motion correction", "Susceptibility correction")
    if preprocessed:
        product += Product(facts=dict.fromkeys(steps, "left to QSIPrep"))
    done = {name: product.facts[name] for name in (*steps, "Gradient check", "Aligned with")}
    derivatives = tuple(
        replace(one, metadata=one.metadata | {"Processing": done}) for one in product.derivatives
    )
    return replace(product, derivatives=derivatives)
