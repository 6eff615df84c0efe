import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec

from brainbraid.workflows.diffusion.merging import place_runs, track_motion
from brainbraid.workflows.diffusion.motion import Motion
from brainbraid.workflows.diffusion.resampling import undistort
from brainbraid.workflows.diffusion.runs import load_runs
from brainbraid.workflows.diffusion.susceptibility import Echo
from brainbraid.workflows.images import Image, load_image
from brainbraid.workflows.scans import FieldMap

READOUT = 0.04
SHIFT = 4 * READOUT
"""mm per Hz."""
UP = {"PhaseEncodingDirection": "j", "TotalReadoutTime": READOUT}
DOWN = UP | {"PhaseEncodingDirection": "j-"}


@pytest.fixture(scope="module")
def pair(head):
    return [head.scan(head.table(6), shift=sign * SHIFT, seed=sign + 1) for sign in (1, -1)]


@pytest.fixture
def estimate(head, pair, tmp_path):
    """Estimate the field, and give the share of the true displacement's spread that is left."""

    def run(*fieldmaps, more=(), anatomy=None, metadata=UP):
        scan = head.save(tmp_path / "dwi.nii", pair[0], head.table(6), "LAS", **metadata)
        runs, _ = load_runs((scan, *more), False, tmp_path)
        motions = tuple(Motion.none(len(run.gradients)) for run in runs)
        path, _, product = place_runs(runs, motions, fieldmaps, anatomy, True, tmp_path)
        field, mask = load_image(path), runs[0].mask()
        truth = head.field(apply_affine(field.affine, np.argwhere(mask)))
        return np.std(field.data[mask] - truth) / np.std(truth), product

    return run


@pytest.fixture
def gradient_echo(head, tmp_path):
    """Write a field map of a kind, taken after the head had moved, with its phase wrapped."""

    def write(kind, sign=1):
        affine = from_matvec(np.eye(3), [3, -4, 2]) @ head.affine
        magnitude = head.tissues_at(head.points) @ [300, 700, 800]
        hz = sign * (head.field(head.points) + 20)
        noise = np.random.default_rng(0).uniform(-np.pi, np.pi, head.shape) * ~head.mask

        def phase(angle):
            return np.angle(np.exp(1j * (angle + noise)))

        coil = head.points[..., 0] / 20
        images = {
            "phasediff": {
                "phasediff": (
                    phase(2 * np.pi * hz * 0.012) * 4096 / np.pi,
                    {"EchoTime1": 0.005, "EchoTime2": 0.017},
                )
            },
            "phases": {
                f"phase{echo}": (phase(coil + 2 * np.pi * hz * te), {"EchoTime": te})
                for echo, te in ((1, 0.005), (2, 0.015))
            },
            "subtracted": {
                "phasediff": (
                    phase(coil + 2 * np.pi * hz * 0.015) - phase(coil + 2 * np.pi * hz * 0.005),
                    {"EchoTime1": 0.005, "EchoTime2": 0.015, "Units": "rad"},
                )
            },
            "direct": {"fieldmap": (2 * np.pi * hz, {"Units": "rad/s"})},
            "untimed": {"phasediff": (phase(hz), {})},
        }[kind] | {"magnitude1": (magnitude, {})}
        return FieldMap(
            tuple(
                (
                    suffix,
                    head.save(
                        tmp_path / f"{suffix}.nii", Image(data.astype("f4"), affine), None, "PSL", **fields
                    ),
                )
                for suffix, (data, fields) in images.items()
            )
        )

    return write


def test_from_an_opposite_run(head, pair, estimate, tmp_path):
    moved = Image(pair[1].data, from_matvec(np.eye(3), [3, 0, -2]) @ head.affine)
    left, product = estimate(more=(head.save(tmp_path / "pa.nii", moved, head.table(6), "LPS", **UP),))
    assert product.facts["Susceptibility correction"] == "opposite phase encoding (pa.nii)"
    assert left < 0.15


@pytest.mark.parametrize("both", [False, True])
def test_from_epi_field_maps(head, pair, estimate, tmp_path, both):
    up, down = (image.like(0.5 * image.data[..., 0]) for image in pair)
    scans = [head.save(tmp_path / "down.nii", down, **DOWN), head.save(tmp_path / "up.nii", up, **UP)]
    left, product = estimate(FieldMap(tuple(("epi", scan) for scan in scans[: 1 + both])))
    assert not product.flags
    assert left < 0.15


@pytest.mark.parametrize("kind", ["phasediff", "phases", "subtracted", "direct"])
def test_from_gradient_echo_field_maps(estimate, gradient_echo, kind):
    left, product = estimate(gradient_echo(kind))
    assert product.facts["Susceptibility correction"].startswith("field map")
    assert not product.flags
    assert left < 0.15


def test_a_field_map_of_the_wrong_sign_is_reversed_and_flagged(estimate, gradient_echo):
    left, product = estimate(gradient_echo("direct", -1))
    assert "sign reversed" in product.flags[0]
    assert left < 0.15


def test_an_unusable_field_map_gives_way_to_the_t1w(estimate, gradient_echo, anatomy):
    left, product = estimate(gradient_echo("untimed"), anatomy=anatomy)
    assert "echo times" in product.flags[0]
    assert product.facts["Susceptibility correction"] == "against the T1w"
    assert left < 0.5


def test_without_a_readout_time_or_an_axis_the_choice_is_recorded(estimate, gradient_echo, anatomy):
    _, product = estimate(gradient_echo("direct"), metadata={"PhaseEncodingAxis": "j"})
    assert "TotalReadoutTime" in product.flags[0]
    assert product.facts["Susceptibility correction"].startswith("none")
    left, product = estimate(anatomy=anatomy, metadata={})
    assert product.facts["Susceptibility correction"] == "none: the sidecar gives no phase-encoding axis"
    assert left == pytest.approx(1)


def test_real_opposite_runs_come_together_in_images_that_the_fit_never_saw(real, tmp_path):
    runs, _ = load_runs(real("*xa30*"), False, tmp_path)
    motions = track_motion(runs, True)
    agreement = []
    for correct in (False, True):
        field, placements, _ = place_runs(runs, motions, (), None, correct, tmp_path)
        means = [
            undistort(Echo.of(run, motion).weighted, placement, load_image(field)).data[runs[0].mask()]
            for run, motion, placement in zip(runs, motions, placements, strict=True)
        ]
        seen = np.all(means, axis=0)
        agreement.append(np.corrcoef(np.array(means)[:, seen])[0, 1])
    assert agreement[0] < 0.85 and agreement[1] > 0.95
