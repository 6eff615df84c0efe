"""Where FreeSurfer and its licence are, and whether they work."""

import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

UNUSABLE = re.compile(r"[\s*?\[\]{}]|-help|-version")
"""recon-all is a C shell script, and looks for those two flags anywhere in the text of its arguments."""


@dataclass(frozen=True)
class FreeSurferSettings:
    """How to run recon-all. :func:`find_freesurfer` makes checked ones."""

    program: Path
    home: Path
    license: Path
    subjects_dir: Path
    threads: int = 1

    def environment(self) -> dict[str, str]:
        """Return this process's environment with what FreeSurfer's programs need."""
        return {
            **os.environ,
            "PATH": os.pathsep.join([str(self.program.parent), *os.get_exec_path()]),
            "FREESURFER_HOME": str(self.home),
            "FS_LICENSE": str(self.license),
            "SUBJECTS_DIR": str(self.subjects_dir),
            "OMP_NUM_THREADS": str(self.threads),
            "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": str(self.threads),
        }


def find_freesurfer(
    subjects_dir: Path, license_file: Path | None = None, threads: int = 1
) -> FreeSurferSettings:
    """Find recon-all and its licence, and try the licence. Raises ValueError with what to do."""
    found = shutil.which("recon-all")
    if not found:
        raise ValueError(
            "recon-all is not on the PATH. Source $FREESURFER_HOME/SetUpFreeSurfer.sh first, "
            "or leave out --run-freesurfer."
        )
    program = Path(found).absolute()
    home = Path(os.environ.get("FREESURFER_HOME") or program.resolve().parents[1])
    named = license_file or os.environ.get("FS_LICENSE")
    places = [Path(named)] if named else [home / "license.txt", home / ".license"]
    usable = [path for path in places if path.is_file() and os.access(path, os.R_OK) and path.stat().st_size]
    if not usable:
        raise ValueError(
            f"There is no readable FreeSurfer license at {' or '.join(map(str, places))}. Register at "
            "https://surfer.nmr.mgh.harvard.edu/registration.html and give the file with --fs-license-file."
        )
    subjects_dir = subjects_dir.resolve()
    if found_there := UNUSABLE.search(str(subjects_dir)):
        raise ValueError(
            f"recon-all cannot work in a path with spaces, wildcards, -help or -version, and {subjects_dir} "
            f"has {found_there[0]!r}. "
            "Give another with --fs-subjects-dir."
        )
    settings = FreeSurferSettings(program, home, usable[0].absolute(), subjects_dir, threads)
    _try_license(settings)
    return settings


def _try_license(settings: FreeSurferSettings) -> None:
    """Have FreeSurfer convert a tiny image: only its own programs can tell a valid key."""
    import nibabel as nib
    import numpy as np

    converter = shutil.which("mri_convert")
    if not converter:
        return
    with tempfile.TemporaryDirectory() as folder:
        nib.Nifti1Image(np.ones((4, 4, 4), np.uint8), np.eye(4)).to_filename(Path(folder) / "probe.nii")
        result = subprocess.run(
            [converter, "probe.nii", "probe.mgz"],
            cwd=folder,
            env=settings.environment(),
            capture_output=True,
            text=True,
            errors="replace",
        )
    if result.returncode:
        said = " ".join((result.stderr + result.stdout).replace("--", "").split())
        raise ValueError(f"FreeSurfer does not run with the license {settings.license}: {said[:400]}")
