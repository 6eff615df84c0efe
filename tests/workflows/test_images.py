import nibabel as nib
import numpy as np
import pytest
from PIL import Image as Picture

from brainbraid.workflows import atlas
from brainbraid.workflows.figures import mosaic
from brainbraid.workflows.images import Image, load_image, read_header
from brainbraid.workflows.registration import resample_labels
from brainbraid.workflows.scans import ScanError

RAS, LAS = np.diag([2.0, 2, 2, 1]), np.diag([-2.0, 2, 2, 1])
VALUES = np.random.default_rng(0).random((20, 21, 22), np.float32)


def written(path, qform, sform, data=VALUES):
    image = nib.Nifti1Image(data, None)
    image.set_qform(qform, int(qform is not None))
    image.set_sform(sform, int(sform is not None))
    image.to_filename(path)
    return path


@pytest.mark.parametrize(
    ("qform", "sform", "note"),
    [(LAS, None, ""), (None, LAS, ""), (LAS, LAS, ""), (RAS, LAS, "left and right")],
)
def test_the_sform_wins_and_a_disagreement_is_noted(tmp_path, qform, sform, note):
    path = written(tmp_path / "a.nii.gz", qform, sform)
    assert np.allclose(load_image(path).affine, LAS)
    notes = read_header(path).notes
    assert note in notes[0] if note else not notes


def test_an_image_without_orientation_is_refused(tmp_path):
    with pytest.raises(ScanError, match="left and right are unknown"):
        read_header(written(tmp_path / "a.nii", None, None))


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("kept", [0, 100, 20_000])
def test_a_truncated_file_is_refused_by_name(tmp_path, name, kept):
    path = written(tmp_path / name, RAS, RAS)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ScanError, match=f"{name} is truncated"):
        load_image(path)


def test_a_flipped_bit_is_caught_by_the_checksum(tmp_path):
    path = written(tmp_path / "a.nii.gz", RAS, RAS)
    content = bytearray(path.read_bytes())
    content[-8] ^= 1
    path.write_bytes(content)
    with pytest.raises(ScanError, match="corrupt"):
        load_image(path)


def test_a_dangling_link_is_explained(tmp_path):
    (tmp_path / "a.nii").symlink_to(tmp_path / "annex")
    with pytest.raises(ScanError, match="link"):
        load_image(tmp_path / "a.nii")


def test_nan_and_a_fourth_axis_of_one_are_dropped(tmp_path):
    data = np.where(VALUES > 0.9, np.nan, VALUES)[..., None]
    loaded = load_image(written(tmp_path / "a.nii", RAS, RAS, data))
    assert np.array_equal(loaded.data, VALUES * (VALUES <= 0.9))


@pytest.mark.parametrize(("dtype", "low"), [(np.uint8, 0), (np.int16, -3)])
def test_floats_stored_as_integers_keep_their_values_and_their_zeros(tmp_path, dtype, low):
    data = np.where(VALUES > 0.3, VALUES + low, 0)
    loaded = load_image(Image(data, RAS).save(tmp_path / "a.nii.gz", dtype)).data
    assert np.allclose(loaded, data, atol=np.abs(data).max() / np.iinfo(dtype).max)
    assert np.array_equal(loaded == 0, data == 0)


def test_cropping_and_reordering_keep_voxels_in_their_place():
    image = Image(VALUES, np.array([[0, 0, 3.0, 5], [-1, 0, 0, 7], [0, 2, 0, -9], [0, 0, 0, 1]]))
    part = image.crop(np.s_[2:15, 3::2, :9]).canonical()
    assert nib.aff2axcodes(part.affine) == ("R", "A", "S")
    assert np.array_equal(resample_labels(image, part).data, part.data)


def test_the_atlases_hold_every_region_on_its_own_side():
    for name, regions in (("HO113", dict(enumerate(atlas.REGIONS, 1))), ("DK", atlas.DK_REGIONS)):
        labels = atlas.template_labels(name)
        assert labels.shape == atlas.template().shape
        left, right = (np.bincount(half.ravel(), minlength=2036) for half in np.array_split(labels.data, 2))
        assert set(np.flatnonzero(left + right)) == {0, *regions}
        for label, region in regions.items():
            if region.startswith(("Left", "ctx-lh")):
                assert left[label] > 10 * right[label], region
            if region.startswith(("Right", "ctx-rh")):
                assert right[label] > 5 * left[label], region


def test_the_113_regions_are_those_of_the_reference(shared):
    rows = (shared / "atlas" / "HO113_thr25_dseg.tsv").read_text().splitlines()[1:]
    assert tuple(row.split("\t")[1] for row in rows) == atlas.REGIONS
    ours = atlas.template_labels("HO113")
    theirs = resample_labels(load_image(shared / "atlas" / "HO113_thr25_dseg.nii.gz", None), ours).data
    both = (ours.data > 0) & (theirs > 0)
    assert (ours.data == theirs)[both].mean() > 0.85


def test_a_mosaic_shows_left_on_the_left_and_nothing_beyond_the_brain(tmp_path):
    x, y, z = np.indices((60, 60, 60)) - 29.5
    mask = x**2 + y**2 + z**2 < 20**2
    image = Image(np.where(x < 0, 0.3, 1).astype(np.float32), LAS)  # bright on the person's left
    sheet = np.array(Picture.open(mosaic(tmp_path / "a.png", image, mask=mask)).convert("L"))
    middle = sheet[:220, 440:660]
    assert middle[110, 60] > 2 * middle[110, 160] > 0
    assert not middle[:25, :25].any()
