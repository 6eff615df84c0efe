from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from nibabel.affines import apply_affine

from brainbraid.pipeline.simulate.cohort import LOW_UPTAKE, draw_cohort
from brainbraid.pipeline.simulate.head import grid, make_head, sample, simulate_t1w
from brainbraid.pipeline.simulate.pet import draw_poses, simulate_pet
from brainbraid.workflows.atlas import REGIONS, template_labels
from brainbraid.workflows.images import Image, load_image
from brainbraid.workflows.nodes import run_workflow
from brainbraid.workflows.pet.frames import align_frames, average
from brainbraid.workflows.pet.settings import PetSettings
from brainbraid.workflows.pet.timing import weigh_frames
from brainbraid.workflows.pet.uptake import align_to_anatomy, measure_uptake
from brainbraid.workflows.pet.workflow import init_pet_wf
from brainbraid.workflows.products import Product
from brainbraid.workflows.registration import Transform
from brainbraid.workflows.scans import Anatomy, Scan, ScanError

PERSON = draw_cohort(1, 0)[0]


@pytest.fixture(scope="module")
def head():
    return make_head(PERSON)


@pytest.fixture(scope="module")
def anatomy(head, tmp_path_factory):
    """What a perfect T1w workflow would find."""
    folder = tmp_path_factory.mktemp("anatomy")
    t1w = simulate_t1w(PERSON, head)
    points = head.to_template(grid(2.0).data)
    tissues = np.stack([head.at(tissue, points) for tissue in (head.fluid, head.grey, head.white)], axis=-1)
    arrays = {
        "t1w": t1w.data,
        "mask": tissues[..., 1:].sum(axis=-1) > 0.1,
        "tissues": tissues,
        "atlas": sample(head.labels, points, order=0),
        "atlas_dk": sample(template_labels("DK"), points, order=0),
    }
    paths = {name: t1w.like(data).save(folder / f"{name}.nii") for name, data in arrays.items()}
    return Anatomy(**paths, to_template=Transform(head.linear).save(folder / "to_template.npz"))


def simulated(head, folder, *, frames=1, severity=0, edit=lambda image: image):
    person = replace(PERSON, pet_frames=frames, severity=severity)
    poses = draw_poses(person, shift=30, degrees=15)
    image, sidecar = simulate_pet(person, head, poses)
    return Scan(edit(image).save(folder / f"{frames}_{severity}_pet.nii"), sidecar), poses


def run(scans, anatomy, folder, **settings):
    workflow = init_pet_wf(scans=scans, tracer="fdg", anatomy=anatomy, settings=PetSettings(**settings))
    return run_workflow(workflow, folder)["product"]


def ratios(product):
    return pd.read_csv(product.derivatives[0].path, sep="\t", index_col=0)["suvr"]


@pytest.mark.parametrize("count", [1, 4])
def test_every_frame_is_aligned_to_a_millimetre(head, anatomy, tmp_path, count):
    scan, poses = simulated(head, tmp_path, frames=count)
    frames, timing = align_frames((scan,), None, tmp_path)
    to_pet, alignment = align_to_anatomy(frames, anatomy)
    mask = load_image(anatomy.mask)
    brain = apply_affine(mask.affine, np.argwhere(mask.data))
    for frame, pose in zip(frames, reversed(poses), strict=True):  # The later frames are the longer.
        errors = apply_affine(pose @ frame.motion @ to_pet, brain) - brain
        assert np.linalg.norm(errors, axis=1).mean() < 1
    assert not (timing + alignment).flags


def test_the_planted_regions_are_found(head, anatomy, tmp_path):
    control = run((simulated(head, tmp_path)[0],), anatomy, tmp_path / "control")
    patient = run((simulated(head, tmp_path, frames=4, severity=1)[0],), anatomy, tmp_path / "patient")
    assert list(ratios(control).index) == list(REGIONS)
    assert set((ratios(patient) / ratios(control)).nsmallest(len(LOW_UPTAKE)).index) == set(LOW_UPTAKE)
    assert ratios(control)[-2:].mean() == pytest.approx(1, abs=0.02)
    assert patient.derivatives[0].modality == "pet_fdg"
    assert patient.derivatives[0].metadata["Window"].startswith("30 to 60 minutes")
    assert not patient.flags
    assert [figure.path.exists() for figure in patient.figures] == [True, True]


def test_without_a_t1w_the_template_is_used_and_flagged(head, anatomy, tmp_path):
    scans = (simulated(head, tmp_path, severity=1)[0],)
    product = run(scans, None, tmp_path / "template")
    (flag,) = product.flags
    assert "no usable T1w" in flag
    assert ratios(product).corr(ratios(run(scans, anatomy, tmp_path / "t1w"))) > 0.85


def test_uncovered_regions_are_missing_not_zero(head, anatomy, tmp_path):
    def cut(image):
        to_t1w = draw_poses(PERSON, shift=30, degrees=15)[0] @ image.affine
        height = apply_affine(to_t1w, np.moveaxis(np.indices(image.shape), 0, -1))[..., 2]
        return image.like(image.data * (height < 35))

    product = run((simulated(head, tmp_path, edit=cut)[0],), anatomy, tmp_path)
    assert np.isnan(ratios(product)["Left_Superior_Parietal_Lobule"])
    assert ratios(product).min() > 0.4
    assert any("outside the scan" in flag for flag in product.flags)


@pytest.mark.parametrize(
    "edit",
    [
        lambda image: image.like(image.data[:, :, ::-1]),
        lambda image: image.like(np.random.default_rng(0).random(image.shape)),
    ],
    ids=["upside down", "noise"],
)
def test_a_failed_registration_is_flagged(head, anatomy, tmp_path, edit):
    frames, _ = align_frames((simulated(head, tmp_path, edit=edit)[0],), None, tmp_path)
    assert any("failed" in flag for flag in align_to_anatomy(frames, anatomy)[1].flags)


@pytest.mark.parametrize(
    ("reference", "level"),
    [("cerebellar-grey", 2), ("white-matter", 4), ("brainstem", 8), ("Left_Thalamus+Right_Thalamus", 5)],
)
def test_the_ratio_is_to_the_chosen_reference(anatomy, tmp_path, reference, level):
    structures, regions = load_image(anatomy.atlas_dk), load_image(anatomy.atlas).data
    chosen = [np.isin(regions, (97, 105)), *(np.isin(structures.data, one) for one in ((8, 47), (2, 41), 16))]
    painted = np.select([regions == 1, *chosen], [10.0, 5, 2, 4, 8], 1)
    frames, _ = align_frames((Scan(structures.like(painted).save(tmp_path / "pet.nii")),), None, tmp_path)
    product = measure_uptake(frames, np.eye(4), anatomy, "fdg", reference, Product(), tmp_path)
    assert ratios(product)[REGIONS[0]] == pytest.approx(10 / level, rel=0.02)


def test_runs_in_different_poses_are_averaged_by_duration(head, tmp_path):
    first, _ = simulated(head, tmp_path)
    image = load_image(first.path)
    affine = image.affine.copy()
    affine[:3, 3] += (40, -25, 10)
    timing = {"FrameTimesStart": [3000], "FrameDuration": [600]}
    second = Scan(Image(5 * image.data, affine).save(tmp_path / "second.nii"), timing)
    frames, _ = align_frames((first, second), None, tmp_path)
    bright = image.data > image.data.max() / 2
    assert np.median(average(frames, image, np.eye(4))[bright] / image.data[bright]) == pytest.approx(
        2, rel=0.03
    )


def test_empty_and_truncated_scans_fail(tmp_path):
    with pytest.raises(ScanError, match="empty"):
        align_frames(timed(tmp_path, 1), None, tmp_path)
    (scan,) = timed(tmp_path, 3)
    scan.path.write_bytes(scan.path.read_bytes()[:-8])
    with pytest.raises(ScanError, match="truncated"):
        align_frames((scan,), None, tmp_path)


def timed(folder, count, starts=None, durations=None, **fields):
    path = Image(np.zeros((2, 2, 2, count)), np.eye(4)).save(folder / "pet.nii")
    return (Scan(path, {"FrameTimesStart": starts, "FrameDuration": durations, **fields}),)


@pytest.mark.parametrize(
    ("starts", "durations", "injection", "window", "weights", "minutes"),
    [
        ([0, 300], [300, 900], -3000, None, [0.25, 0.75], (50, 70)),
        ([0, 1800, 2400], [1800, 600, 1200], 0, None, [0, 1 / 3, 2 / 3], (30, 60)),
        ([0, 600, 1200], [600, 600, 600], 0, (300, 1200), [1 / 3, 2 / 3, 0], (0, 20)),
        ([0, 600, 900], [600, 900, 1200], 0, None, [0.5, 0.25, 0.25], (0, 20)),
        ([0, 3e5], [3e5, 3e5], -3e6, None, [0.5, 0.5], (50, 60)),
        ([0, 6e5], [6e5, 0], -3e6, (3000, 3600), [1], (50, 60)),
        ([0, 300], [3e5, 3e5], -3e6, None, [0.5, 0.5], (50, 60)),
    ],
    ids=["by duration", "last half hour", "window", "ends", "milliseconds", "summed", "mixed units"],
)
def test_frame_weights(tmp_path, starts, durations, injection, window, weights, minutes):
    found = weigh_frames(timed(tmp_path, len(weights), starts, durations, InjectionStart=injection), window)
    assert found.weights[0] == pytest.approx(weights)
    assert np.divide(found.window, 60) == pytest.approx(minutes)


@pytest.mark.parametrize("nuclide", ["11C", "^11^Carbon"])
def test_uncorrected_frames_are_corrected_for_decay(tmp_path, nuclide):
    fields = {"ImageDecayCorrected": False, "TracerRadionuclide": nuclide}
    ((early, late),) = weigh_frames(timed(tmp_path, 2, [0, 1222], [300, 300], **fields)).weights
    assert late / early == pytest.approx(2, rel=1e-3)


def test_timing_that_cannot_be_used(tmp_path):
    assert "count equally" in weigh_frames(timed(tmp_path, 2)).flags[0]
    for arguments, window, cause in [
        ((2,), (0, 600), "lacks FrameTimesStart"),
        ((2, [0, 300], [300, 300]), (3000, 4200), "covers 0%"),
        ((2, [0, 300], ["five", "five"]), None, "should hold seconds"),
    ]:
        with pytest.raises(ScanError, match=cause):
            weigh_frames(timed(tmp_path, *arguments), window)


def test_settings_per_tracer():
    settings = PetSettings(reference=("AV-45=whole-cerebellum",), window=("50-70", "av1451=80-100"))
    assert [settings.reference_for(name) for name in ("av45", "fdg")] == [
        "whole-cerebellum",
        "cerebellar-grey",
    ]
    assert [settings.window_for(name) for name in ("av45", "av1451")] == [(3000, 4200), (4800, 6000)]
    for wrong in ({"reference": ("pons",)}, {"window": ("70-50",)}):
        with pytest.raises(ValueError, match="PET"):
            PetSettings(**wrong)
