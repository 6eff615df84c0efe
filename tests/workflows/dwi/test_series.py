import nibabel as nib
import numpy as np
import pytest

from brainbraid.workflows.diffusion.series import read_series, write_series
from brainbraid.workflows.images import load_image
from brainbraid.workflows.scans import ScanError


@pytest.mark.parametrize(("shape", "dtype"), [((5, 6, 7, 3), ">f4"), ((5, 6, 7, 3), "i2"), ((5, 6, 7), "f8")])
def test_a_series_reads_as_any_image(head, tmp_path, shape, dtype):
    values = np.random.default_rng(0).normal(size=shape)
    values[1, 2, 3] = np.nan
    header = nib.Nifti1Header(endianness=np.dtype(dtype).byteorder)
    nib.Nifti1Image(values, head.affine, header, dtype=dtype).to_filename(path := tmp_path / "a.nii.gz")
    np.testing.assert_allclose(read_series(path).data, load_image(path).data.reshape(5, 6, 7, -1), atol=1e-6)


def test_a_written_series_is_one_sound_gzip_stream_and_damage_is_noticed(still, tmp_path):
    top = float(still.data.max())
    path = write_series(tmp_path / "a.nii.gz", still, 21, lambda row: still.data[..., row], top)
    image = load_image(path)
    np.testing.assert_allclose(image.data, still.data, atol=0.51 * top / 32767)
    np.testing.assert_allclose(image.affine, still.affine)
    stored = bytearray(path.read_bytes())
    assert int.from_bytes(stored[-4:], "little") == 352 + 2 * still.data.size
    stored[-6] ^= 1
    path.write_bytes(stored)
    with pytest.raises(ScanError, match="corrupt"):
        read_series(path)
