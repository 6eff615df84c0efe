import os
from pathlib import Path

import pytest

os.environ["NO_ET"] = "1"  # for tests that import Nipype before brainbraid

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already fill the cores. numba keeps two threads for the tests of thread independence.
    for pool in ("OMP", "OPENBLAS", "MKL"):
        os.environ[f"{pool}_NUM_THREADS"] = "1"
    os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "1"


@pytest.fixture(scope="session")
def shared():
    """The folder of real data that the maintainers keep beside the checkout."""
    if not SHARED.is_dir():
        (pytest.fail if os.environ.get("BRAINBRAID_REQUIRE_DATA") else pytest.skip)(
            f"needs the real data in {SHARED}"
        )
    return SHARED
