"""The FreeSurfer workflow: recon-all, then its measures as a table."""

from pathlib import Path

from nipype import Workflow

from brainbraid.workflows.anatomical.freesurfer.recon import recon_all
from brainbraid.workflows.anatomical.freesurfer.settings import FreeSurferSettings
from brainbraid.workflows.anatomical.freesurfer.stats import read_stats
from brainbraid.workflows.nodes import ports, step
from brainbraid.workflows.products import Derivative, Product
from brainbraid.workflows.scans import Scan


def init_freesurfer_wf(*, scans: tuple[Scan, ...], subject_id: str, settings: FreeSurferSettings) -> Workflow:
    """Build the workflow that runs or resumes recon-all on the T1w runs of one visit."""
    inputnode = ports("inputnode", ["scans"], scans=scans)
    outputnode = ports("outputnode", ["product"])
    recon = step(recon_all, subject_id=subject_id, settings=settings)
    table = step(tabulate)
    # The subjects directory lies outside Nipype's cache, and knows best what is left to do.
    recon.overwrite = table.overwrite = True

    workflow = Workflow("freesurfer")
    workflow.connect(inputnode, "scans", recon, "scans")
    workflow.connect(recon, "out", table, "subject")
    workflow.connect(table, "out", outputnode, "product")
    return workflow


def tabulate(subject: Path, folder: Path) -> Product:
    """Write the measures of a finished recon-all folder."""
    stats = read_stats(subject)
    path = folder / "measures.tsv"
    stats.measures.rename_axis("name").rename("value").to_csv(path, sep="\t", na_rep="n/a")
    metadata = {
        "Description": "Cortical area, thickness and volume, and other volumes, as recon-all measured them.",
        "Units": "mm (thickness), mm2 (area), mm3 (all others)",
        "FreeSurferVersion": stats.version,
    }
    return Product(
        derivatives=(Derivative("desc-freesurfer_morph.tsv", path, metadata, modality="freesurfer"),),
        flags=stats.notes,
        facts={"FreeSurfer version": stats.version, "FreeSurfer folder": str(subject)},
    )
