"""The PET workflow: frames aligned and averaged, registered to the T1w, and measured by region."""

from nipype import Workflow

from brainbraid.workflows.nodes import ports, step
from brainbraid.workflows.pet.frames import align_frames
from brainbraid.workflows.pet.settings import PetSettings
from brainbraid.workflows.pet.uptake import align_to_anatomy, measure_uptake
from brainbraid.workflows.products import Product
from brainbraid.workflows.scans import Anatomy, Scan


def init_pet_wf(
    *, scans: tuple[Scan, ...], tracer: str, anatomy: Anatomy | None, settings: PetSettings
) -> Workflow:
    """Build the workflow for the runs of one tracer at one visit."""
    inputnode = ports("inputnode", ["scans"], scans=scans)
    outputnode = ports("outputnode", ["product"])
    frames = step(align_frames, ["frames", "product"], window=settings.window_for(tracer))
    align = step(align_to_anatomy, ["to_pet", "product"], anatomy=anatomy)
    measure = step(measure_uptake, anatomy=anatomy, tracer=tracer, reference=settings.reference_for(tracer))
    gather = step(_gather)

    workflow = Workflow("pet")
    workflow.connect(
        [
            (inputnode, frames, [("scans", "scans")]),
            (frames, align, [("frames", "frames")]),
            (frames, measure, [("frames", "frames"), ("product", "timing")]),
            (align, measure, [("to_pet", "to_pet")]),
            (frames, gather, [("product", "timing")]),
            (align, gather, [("product", "alignment")]),
            (measure, gather, [("out", "uptake")]),
            (gather, outputnode, [("out", "product")]),
        ]
    )
    return workflow


def _gather(timing: Product, alignment: Product, uptake: Product) -> Product:
    return timing + alignment + uptake
