"""The words that start brainbraid in a job: from this installation, or inside an image."""

import glob
import os
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from brainbraid.pipeline.errors import NoInputError
from brainbraid.pipeline.receipts import IMAGE_VARIABLE

TEMPORARY = "tmp"
"""In the jobs' folder. Under ``--containall``, /tmp and the home share 64 MB of memory."""
_MOST_LINKED_FOLDERS = 16
_SHORTEST_SHARED_PATH = 3  # "/" and two names: a shorter one could hide a folder of the image


def installed() -> list[str]:
    """Return lines of shell words, as :func:`contained` does."""
    return [shlex.join([sys.executable, "-P", "-m", "brainbraid.pipeline"])]


def image_name(image: Path) -> str:
    """Tell an image from one that later takes its place, without reading it."""
    if not image.exists():
        raise NoInputError(f"The container image {image} does not exist. `make sif` builds one.")
    return f"{image.stat().st_size}-{int(image.stat().st_mtime)}"


def contained(image: Path, binds: dict[Path, bool], jobs: Path, gpu: bool) -> list[str]:
    """Return lines of shell words that run an image in which only ``binds`` are seen of this machine.

    ``apptainer run`` and its ``--env`` pass their words through a shell, and ``--bind`` splits at commas
    and colons. ``exec``, ``env`` and ``--mount`` leave text as it is.
    """
    lines = ['"$(command -v apptainer || echo singularity)" exec --no-privs --cleanenv --containall']
    lines += ["--nv"] if gpu else []
    for path, writable in binds.items():
        text = str(path).replace('"', '""')
        mount = f'type=bind,"source={text}","destination={text}"' + ("" if writable else ",ro")
        lines.append(f"--mount {shlex.quote(mount)}")
    variables = [
        f"XDG_CACHE_HOME={jobs / 'cache' / image_name(image)}",
        f"TMPDIR={jobs / TEMPORARY}",
        f"{IMAGE_VARIABLE}={image_name(image)}",
    ]
    devices = ' ${CUDA_VISIBLE_DEVICES:+"CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES"}' if gpu else ""
    return [*lines, shlex.quote(str(image)), f"{shlex.join(['env', *variables])}{devices} brainbraid"]


def work_out_binds(
    bids: Path, read: Iterable[Path], written: Iterable[Path], scans: Iterable[Path]
) -> dict[Path, bool]:
    """Return what an image must see, outer folders first, and whether it may write there.

    A file that was named brings the others of its stem, such as an atlas's names. Scans that are links,
    or lie in linked folders, bring what they lead to.
    """
    binds = {bids: False}
    for path in read:
        stem = glob.escape(path.name.partition(".")[0] or path.name)
        binds |= dict.fromkeys([path] if path.is_dir() else path.parent.glob(f"{stem}.*"), False)
        binds |= {path: False} if path.exists() else {}
    binds |= dict.fromkeys(written, True)

    def is_seen(path: Path) -> bool:
        return any(outer in binds for outer in (path, *path.parents))

    folders = {scan.parent for scan in scans}
    targets = {folder.resolve() for folder in folders}
    targets |= {path.resolve() for path in binds}
    for folder in folders:
        with os.scandir(folder) as entries:
            targets |= {Path(entry).resolve().parent for entry in entries if entry.is_symlink()}
    linked = {target for target in targets if not is_seen(target) and target.exists()}
    while len(linked) > _MOST_LINKED_FOLDERS:
        depth = max(len(path.parts) for path in linked)
        if depth <= _SHORTEST_SHARED_PATH:
            break
        linked = {path.parent if len(path.parts) == depth else path for path in linked}
    binds |= {path: False for path in linked if not linked.intersection(path.parents)}
    for path in [path for path, writable in binds.items() if not writable and path != bids]:
        if any(outer in binds for outer in path.parents):
            del binds[path]
    return dict(sorted(binds.items()))
