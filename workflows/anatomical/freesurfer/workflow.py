"""The FreeSurfer workflow: recon-all, then its measures as a table."""

from nipype import Workflow

from brainbraid.workflows.anatomical.freesurfer.recon import recon_all
from brainbraid.workflows.anatomical.freesurfer.settings import FreeSurferSettings
from brainbraid.workflows.anatomical.freesurfer.stats import tabulate
from brainbraid.workflows.nodes import ports, step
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
