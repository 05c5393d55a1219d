"""Deep TIFF, DICOM and NIfTI files keep their values."""

import struct
import sys

import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
from layouts import X, pictures

from keras_capsules import data

RNG = np.random.default_rng(0)


def load(root, suffix, samples, write, **options):
    for i, sample in enumerate(samples):
        (root / "ab"[i % 2]).mkdir(exist_ok=True)
        write(root / "ab"[i % 2] / f"{i}{suffix}", sample)
    return data.load(root, **options)


def assert_holds(loaded, expected):
    found = np.concatenate([loaded.train.images, loaded.validation.images, loaded.test.images])
    assert found.shape == expected.shape
    assert sorted(x.tobytes() for x in np.float32(found)) == sorted(
        x.tobytes() for x in np.float32(expected)
    )
    if found.dtype != np.uint8:
        assert loaded.pixel_range == (loaded.train.images.min(), loaded.train.images.max())


def samples(shape, dtype, low=0, high=3000):
    return RNG.uniform(low, high, (12, *shape)).astype(dtype)


@pytest.mark.parametrize(
    ("x", "stored", "options"),
    [
        (samples((5, 7, 1), "float32", -0.01, 0.01), np.squeeze, {}),
        (samples((5, 7, 1), "float64"), np.squeeze, {"compression": "lzw"}),
        (samples((5, 7, 1), "int16", -1000), np.squeeze, {"byteorder": ">"}),
        (samples((5, 7, 1), "uint16"), lambda x: np.rot90(x[..., 0]), {"orientation": 6}),
        (samples((5, 7, 3), "uint16"), np.squeeze, {"photometric": "rgb"}),
        (samples((5, 7, 13), "uint16"), np.squeeze, {"planarconfig": "contig"}),
        (samples((5, 7, 6), "uint8", high=255), np.squeeze, {"planarconfig": "contig"}),
        (samples((7, 7, 13), "uint16"), np.squeeze, {}),
        (samples((5, 7, 9), "int16"), lambda x: x.transpose(2, 0, 1), {"planarconfig": "separate"}),
        (samples((6, 5, 7, 1), "uint16"), np.squeeze, {"metadata": {"axes": "ZYX"}}),
    ],
)
def test_tiffs(tmp_path, x, stored, options):
    def write(path, sample):
        tags = [(274, "H", 1, options["orientation"], True)] if "orientation" in options else []
        rest = {key: value for key, value in options.items() if key != "orientation"}
        tifffile.imwrite(
            path, stored(sample), **{"photometric": "minisblack", **rest}, extratags=tags
        )

    assert_holds(load(tmp_path, ".tif", x, write), x)


def test_pages_may_be_slices_or_bands(tmp_path):
    x = samples((6, 8, 8), "uint16")
    with pytest.raises(ValueError, match=r"6 slices or images of many bands.*--sample-kind"):
        load(tmp_path, ".tif", x, tifffile.imwrite, skip_unreadable=True)
    assert_holds(data.load(tmp_path, sample_kind="volume"), x[..., None])
    assert_holds(data.load(tmp_path, sample_kind="image"), np.moveaxis(x, 1, 3))


def write_dicom(path, x, meaning="MONOCHROME2", **tags):
    file = pydicom.Dataset()
    file.SOPClassUID, file.SOPInstanceUID = pydicom.uid.CTImageStorage, "1.2.3"
    file.set_pixel_data(x, meaning, min(12, 8 * x.itemsize))
    file.update(tags)
    file.save_as(path, enforce_file_format=True)


@pytest.mark.parametrize(
    ("x", "tags", "meant"),
    [
        (samples((5, 7), "uint16"), {"RescaleSlope": 2, "RescaleIntercept": -1024}, None),
        (samples((5, 7), "uint16"), {"meaning": "MONOCHROME1"}, lambda x: 4095 - x[..., None]),
        (samples((5, 7, 3), "uint8", high=255), {"meaning": "RGB"}, np.asarray),
        (samples((4, 5, 7), "int16", -900, 900), {}, lambda x: x[..., None]),
    ],
)
def test_dicom(tmp_path, x, tags, meant):
    loaded = load(tmp_path, ".DCM", x, lambda path, sample: write_dicom(path, sample, **tags))
    assert_holds(loaded, meant(x) if meant else 2.0 * x[..., None] - 1024)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
def test_nifti_volumes_are_turned_alike(tmp_path, suffix):
    def write(path, volume):
        image = nibabel.Nifti1Image(volume, np.eye(4))
        turned = image.as_reoriented(np.array([[2, -1], [0, 1], [1, -1]]))
        nibabel.save(turned if volume[0, 0, 0] % 2 else image, path)

    x = samples((4, 5, 7), "int16", -1000)
    assert_holds(load(tmp_path, suffix, x, write), x[..., None])
    small = data.load(tmp_path, image_size=(1, 1, 1))
    assert all(np.abs(x.mean(axis=(1, 2, 3)) - v).min() < 100 for v in small.train.images.ravel())


def test_the_medical_extra_is_named(tmp_path, monkeypatch):
    load(tmp_path, ".dcm", samples((5, 7), "uint16"), write_dicom)
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(ValueError, match=r"need pydicom.*\[medical\]"):
        data.load(tmp_path, skip_unreadable=True)


def test_damaged_and_oversized_scans_are_listed(tmp_path):
    load(tmp_path, ".tif", samples((5, 7), "float32"), tifffile.imwrite)
    tifffile.imwrite(tmp_path / "a/nan.tif", np.full((5, 7), np.nan, "float32"))
    (tmp_path / "a/cut.tif").write_bytes((tmp_path / "a/0.tif").read_bytes()[:60])
    (tmp_path / "a/text.dcm").write_text("text")
    nibabel.save(nibabel.Nifti1Image(np.zeros((2, 2, 2), "int16"), None), tmp_path / "a/huge.nii")
    with (tmp_path / "a/huge.nii").open("r+b") as file:
        file.seek(42)
        file.write(struct.pack("<3h", 9000, 9000, 9000))
    with pytest.raises(ValueError, match="4 image") as error:
        data.load(tmp_path)
    for words in ("nan.tif: it holds NaN", "cut.tif: ", "not a DICOM", "more than 230,087,533"):
        assert words in str(error.value)


def test_files_of_different_depths_get_a_warning(tmp_path):
    mixed = [x.astype("uint16") * 9 if i % 3 else x for i, x in enumerate(X)]
    with pytest.warns(UserWarning, match="16 file.* have 8 bits and 32 have more"):
        data.load(pictures(tmp_path, lambda i: f"{i % 2}/{i}.png", mixed))
