"""Running recon-all on one visit, from the start or from where it stopped."""

import fcntl
import gzip
import re
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from brainbraid.workflows.anatomical.freesurfer.settings import UNUSABLE, FreeSurferSettings
from brainbraid.workflows.anatomical.freesurfer.stats import unfinished
from brainbraid.workflows.fingerprint import fingerprint
from brainbraid.workflows.images import read_header
from brainbraid.workflows.scans import Scan, ScanError

_SILENT_SECONDS = 6 * 3600
"""No step of recon-all leaves its log untouched for this long."""


def recon_all(scans: tuple[Scan, ...], subject_id: str, settings: FreeSurferSettings) -> Path:
    """Bring a subject's folder to completion, and return it.

    A folder that must be begun again, as when the T1w has changed, is set aside and never deleted:
    it may hold manual edits.
    """
    if not re.fullmatch(r"[\w+.-]+", subject_id, re.ASCII) or UNUSABLE.search(subject_id):
        raise ScanError(
            f"recon-all cannot take the name {subject_id!r}. Use labels of letters and digits that begin "
            "with neither help nor version."
        )
    subject = settings.subjects_dir / subject_id
    ours = settings.subjects_dir / ".brainbraid" / subject_id
    ours.mkdir(parents=True, exist_ok=True)
    headers = [read_header(scan.path) for scan in scans]
    # recon-all refuses runs of unequal dimensions.
    runs = [
        scan.path for scan, header in zip(scans, headers, strict=True) if header.shape == headers[0].shape
    ]
    extent = np.linalg.norm(headers[0].affine[:3, :3], axis=0) * headers[0].shape[:3]

    with (ours / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        record, started, digest = ours / "inputs", ours / "started", fingerprint(runs)
        changed = record.exists() and record.read_text() != digest
        if not changed and not unfinished(subject):
            return subject
        _clear_dead_run(subject, started_by_us=started.exists())
        if subject.exists() and (changed or not _imported(subject, len(runs) if record.exists() else 1)):
            subject.rename(ours / f"replaced-{time.time_ns()}")

        command = [str(settings.program), "-subjid", subject_id, "-sd", str(settings.subjects_dir)]
        if not subject.exists():
            record.write_text(digest)
            command += [word for link in _link(runs, ours) for word in ("-i", str(link))]
        command += [*_stages_left(subject), "-openmp", str(settings.threads)]
        if extent.max() > 256.01:
            command.append("-cw256")
        log = ours / "recon-all.out"
        started.touch()
        with log.open("w") as stream:
            # recon-all inherits the lock, and so holds it even if this process is killed.
            status = subprocess.call(
                command,
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=stream,
                env=settings.environment(),
                pass_fds=[lock.fileno()],
            )
        if not any(subject.glob("scripts/IsRunning.*")):
            started.unlink()  # A later marker is someone else's, who may be rerunning after manual edits.
    if status:
        lines = log.read_text(errors="replace").strip().splitlines()
        cause = next((line for line in reversed(lines) if re.search("ERROR[:!]", line)), " ".join(lines[-2:]))
        raise ScanError(f"recon-all failed with status {status} ({cause.strip()}). Its output is in {log}.")
    return subject


def _link(runs: Sequence[Path], folder: Path) -> list[Path]:
    """Give the runs names that a C shell script can take, whatever their own path holds."""
    links = []
    for number, run in enumerate(runs, 1):
        link = folder / f"run-{number}.nii{'.gz' * (run.suffix == '.gz')}"
        link.unlink(missing_ok=True)
        link.symlink_to(run.absolute())
        links.append(link)
    return links


def _imported(subject: Path, count: int) -> bool:
    """Say whether the runs were copied in whole. recon-all accepts ``-i`` only for a new folder."""
    if (subject / "mri" / "orig.mgz").exists():
        return True
    try:
        with gzip.open(subject / "mri" / "orig" / f"{count:03d}.mgz") as stream:
            stream.read()
    except OSError, EOFError:
        return False
    return True


def _stages_left(subject: Path) -> list[str]:
    """A stage counts as done only when the next has left a file, so no half-written one is trusted."""
    if all((subject / "surf" / f"{side}.sphere").exists() for side in ("lh", "rh")):
        return ["-autorecon3"]
    if (subject / "mri" / "brain.mgz").exists():
        return ["-autorecon2", "-autorecon3"]
    return ["-all"]


def _clear_dead_run(subject: Path, started_by_us: bool) -> None:
    """Remove the markers that keep recon-all from starting, unless their run may be alive."""
    for marker in subject.glob("scripts/IsRunning.*"):
        fields = dict(re.findall(r"^(HOST|PROCESSID) +(\S+)", marker.read_text(errors="replace"), re.M))
        log = subject / "scripts" / "recon-all.log"
        if started_by_us or "HOST" not in fields:
            alive = False  # A live run of ours would hold the lock.
        elif fields["HOST"] == socket.gethostname() and Path("/proc/self").exists():
            alive = Path("/proc", fields.get("PROCESSID", "none")).exists()
        else:
            alive = time.time() - (log if log.exists() else marker).stat().st_mtime < _SILENT_SECONDS
        if alive:
            raise ScanError(f"Another recon-all seems to be working in {subject}. If not, remove {marker}.")
        marker.unlink()
