from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from brainbraid.workflows import atlas
from brainbraid.workflows.anatomical.linknet import MODELS, LinkNet
from brainbraid.workflows.anatomical.thickness import mean_thickness
from brainbraid.workflows.anatomical.tissues import fractions
from brainbraid.workflows.anatomical.workflow import average_runs, init_anatomical_wf
from brainbraid.workflows.images import Image, load_image
from brainbraid.workflows.nodes import run_workflow
from brainbraid.workflows.registration import Transform, regrid, resample, resample_labels
from brainbraid.workflows.scans import ANATOMY_FILES, Scan, ScanError

WASTED = ["Left_Hippocampus", "Right_Superior_Parietal_Lobule"]


@cache
def sharp_brain(wasted):
    """The template's likeliest tissues, less the outermost quarter of some regions' grey matter."""
    priors = atlas.tissue_priors()
    tissue = priors.data.argmax(axis=-1)
    for name in wasted:
        grey = (tissue == 1) & (atlas.template_labels("HO113").data == atlas.REGIONS.index(name) + 1)
        fluid = priors.data[..., 0] - priors.data[..., 2]
        tissue[grey & (fluid > np.percentile(fluid[grey], 75))] = 0
    return regrid(priors.like(np.float32([0.25, 0.65, 1])[tissue] * (atlas.template().data > 0)), 2)


def brain(wasted=(), shading=0.0):
    image = sharp_brain(tuple(wasted))
    field = np.exp(shading * np.linspace(-1, 1, image.shape[1]))[:, None]
    noise = np.random.default_rng(0).normal(0, 0.015, image.shape)
    return Image(
        np.abs(image.data * field + noise).astype(np.float32), np.diag([0.92] * 3 + [1]) @ image.affine
    )


def run(image, folder):
    path = image if not isinstance(image, Image) else image.save(folder / "sub-1_T1w.nii")
    return run_workflow(init_anatomical_wf(scans=(Scan(path),)), folder)["product"]


def file_of(product, key):
    return next(d.path for d in product.derivatives if key == d.modality or ANATOMY_FILES.get(key) == d.name)


def table(product, modality):
    return pd.read_csv(file_of(product, modality), sep="\t", index_col=0).iloc[:, 0]


def dice(a, b):
    return 2 * (a & b).sum() / (a.sum() + b.sum())


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    return run(brain(), tmp_path_factory.mktemp("control"))


def test_a_healthy_brain_gives_every_result_on_its_own_grid(control):
    assert not control.flags
    lookup = pd.read_csv(atlas.names_file(file_of(control, "atlas_dk")), sep="\t", index_col="index")
    assert lookup.name[17] == "Left-Hippocampus"
    assert tuple(table(control, "t1_volume").index) == atlas.REGIONS
    for modality, rows in (("t1_volume", 113), ("t1_volume_dk", 97), ("t1_thickness", 68)):
        assert (table(control, modality) > 0).sum() == rows
    images = {key: load_image(file_of(control, key)) for key in ANATOMY_FILES if key != "to_template"}
    scan = brain()
    assert all(
        i.shape == scan.shape and np.allclose(i.affine, scan.affine, atol=1e-4) for i in images.values()
    )
    assert np.allclose(images["tissues"].data.sum(axis=-1), images["mask"].data, atol=0.02)
    planted = resample_labels(
        atlas.template_labels("HO113"), scan, Transform(np.diag([1 / 0.92] * 3 + [1]))
    ).data
    assert (images["atlas"].data == planted)[
        (planted > 0) & (images["tissues"].data[..., 1] > 0.5)
    ].mean() > 0.9
    assert control.covariates["head_size"] == pytest.approx(
        (atlas.template().data > 0).sum() * 0.92**3, rel=0.06
    )


def test_planted_atrophy_shows_and_shading_does_not(control, tmp_path):
    ratio = table(run(brain(WASTED, shading=0.4), tmp_path), "t1_volume") / table(control, "t1_volume")
    assert set(ratio.nsmallest(2).index) == set(WASTED)
    assert ratio[WASTED].max() < 0.88
    assert (ratio - 1).abs().median() < 0.02


def test_the_order_of_storage_changes_nothing(control, tmp_path):
    stored = brain().oriented_like(np.array([[0, 0, -1, 0], [-1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]]))
    product = run(stored, tmp_path)
    assert np.allclose(table(product, "t1_volume"), table(control, "t1_volume"), rtol=0.02)
    assert load_image(file_of(product, "atlas")).shape == stored.shape


def test_regions_out_of_view_are_not_measured(control, tmp_path):
    product = run(brain().crop(np.s_[:, :, 20:]), tmp_path)
    volumes = table(product, "t1_volume")
    assert len(volumes) == 113
    assert volumes[["Left_Cerebellum", "Brain-Stem"]].isna().all()
    top = "Left_Precentral_Gyrus"
    assert volumes[top] == pytest.approx(table(control, "t1_volume")[top], rel=0.05)
    assert any("n/a" in flag for flag in product.flags)


def test_a_brain_with_a_piece_blanked_is_flagged(tmp_path):
    image = brain()
    image.data[:, 88:] = 0
    assert any("cut into the brain" in flag for flag in run(image, tmp_path).flags)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[::-1, :, ::-1],
        np.zeros_like,
        lambda data: (data > 0.1) + np.random.default_rng(0).normal(0, 0.05, data.shape),
        lambda data: np.stack([data, data], axis=-1),
    ],
    ids=["upside down", "empty", "water phantom", "4D"],
)
def test_what_is_no_upright_brain_fails_by_name(tmp_path, spoil):
    image = brain()
    with pytest.raises(ScanError, match=r"sub-1_T1w\.nii"):
        run(image.like(spoil(image.data)), tmp_path)


def test_runs_are_aligned_before_averaging_and_a_stray_one_is_left_out(tmp_path):
    first = brain()
    moved = Transform(from_matvec(Rotation.from_euler("x", 6, degrees=True).as_matrix(), [3, -4, 2]))
    runs = [first, first.like(3 * resample(first, first, moved).data), first.like(first.data[:, :, ::-1])]
    scans = tuple(Scan(image.save(tmp_path / f"run-{n}.nii")) for n, image in enumerate(runs))
    unaligned = np.abs(runs[1].data / 3 - first.data).mean() / 2
    path, product = average_runs(scans, tmp_path)
    assert np.abs(load_image(path).data - first.data).mean() < 0.4 * unaligned
    assert product.facts["Runs averaged"] == "2"
    assert "run-2.nii" in product.flags[0]


@pytest.mark.parametrize("thickness", [1.5, 2.5, 4])
@pytest.mark.parametrize("sulcus", ["open", "closed"])
def test_the_thickness_of_a_shell_is_found(thickness, sulcus):
    radius = np.linalg.norm(np.indices((48, 48, 40)).T * [1, 1, 1.2] - 23.6, axis=-1).T

    def within(edge):
        return np.clip(edge - radius + 0.5, 0, 1)

    outer = within(12 + thickness) if sulcus == "open" else 2 - within(12 + 2 * thickness)
    scale = (within(12) + outer + np.random.default_rng(0).normal(0, 0.04, radius.shape)).astype(np.float32)
    tissues = Image(fractions(scale), np.diag([1, 1, 1.2, 1]))
    assert mean_thickness(tissues, np.ones(scale.shape, int), 2)[1] == pytest.approx(thickness, abs=0.3)


def test_a_folded_cortex_is_as_thick_at_two_millimetres_as_at_one():
    x, y, z = np.ix_(*[(np.arange(68) + 0.3) * 2 * np.pi / 68] * 3)  # one period of a gyroid, 17 mm long
    white = np.sin(x) * np.cos(y) + np.sin(y) * np.cos(z) + np.sin(z) * np.cos(x) > 0.7
    depth = ndimage.distance_transform_edt(~np.pad(white, 12, "wrap"), 0.25)[12:-12, 12:-12, 12:-12]
    fine = np.tile(np.float32(white) + (depth < 2.56), (2, 2, 2))
    found = []
    for edge in (1, 2):
        scale = fine.reshape([34 // edge, 4 * edge] * 3).mean(axis=(1, 3, 5))
        tissues = Image(fractions(scale), np.diag([edge, edge, edge, 1.0]))
        found.append(mean_thickness(tissues, np.ones(scale.shape, int), 2)[1])
    assert found == pytest.approx([2.5, 2.5], abs=0.2)
    assert found[1] == pytest.approx(found[0], abs=0.08)


def test_labels_agree_with_freesurfers(shared, tmp_path):
    mri = shared / "freesurfer" / "v6.0" / "subject1" / "mri"
    ours = load_image(file_of(run(mri / "brain.mgz", tmp_path), "atlas_dk"), None).data
    theirs = load_image(mri / "aparc+aseg.mgz", None).data
    either = (ours > 0) | (theirs > 0)
    ours, theirs = ours[either], theirs[either]
    assert np.mean([dice(ours == n, theirs == n) for n in atlas.NUCLEI if n not in (26, 58)]) >= 0.82
    assert np.mean([dice(ours == n, theirs == n) for n in atlas.DK_CORTEX]) >= 0.68


def test_very_large_ventricles_are_filled(shared, tmp_path):
    product = run(shared / "ixi" / "sub-IXI175" / "anat" / "sub-IXI175_T1w.nii.gz", tmp_path)
    ours = load_image(file_of(product, "atlas_dk"), None)
    muse = load_image(
        next((shared / "ixi" / "derivatives" / "dlmuse" / "sub-IXI175").rglob("*.nii.gz")), None
    )
    theirs = np.isin(resample_labels(muse, ours).data, (49, 50, 51, 52))
    assert dice(np.isin(ours.data, (4, 43, 5, 44)), theirs) > 0.9
    assert not load_image(file_of(product, "atlas")).data[np.isin(ours.data, (4, 43))].any()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["model.pt", "bbox_model.pt"])
def test_the_mask_networks_equal_their_torchscript(name):
    script = pytest.importorskip("torch.jit._serialization", reason="the last of TorchScript is gone")
    x = torch.rand(1, 1, 64, 96, 64, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        torch.testing.assert_close(LinkNet(MODELS / name)(x), script.load(MODELS / name)(x))
