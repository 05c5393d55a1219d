"""Deep TIFF, DICOM and NIfTI files keep their values."""

import functools
import struct
import sys

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
import scipy.io
import tifffile
from layouts import X, pictures
from PIL import Image
from scipy.io import wavfile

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
def test_nifti_volumes_get_one_orientation(tmp_path, suffix):
    def write(path, volume):
        image = nibabel.Nifti1Image(volume, np.eye(4))
        turned = image.as_reoriented(np.array([[2, -1], [0, 1], [1, -1]]))
        nibabel.save(turned if volume[0, 0, 0] % 2 else image, path)

    x = samples((4, 5, 7), "int16", -1000)
    assert_holds(load(tmp_path, suffix, x, write), x.transpose(0, 3, 2, 1)[:, :, ::-1, ::-1, None])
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


def test_files_of_different_depths_are_refused(tmp_path):
    mixed = [x.astype("uint16") * 9 if i % 3 else x for i, x in enumerate(X)]
    with pytest.raises(ValueError, match=r"16 file.* have 8 bits. 32 have more.*one depth"):
        data.load(pictures(tmp_path, lambda i: f"{i % 2}/{i}.png", mixed))


@pytest.mark.parametrize(
    ("bands", "suffix", "write"),
    [
        (4, ".tif", functools.partial(tifffile.imwrite, photometric="rgb", extrasamples=[0])),
        (4, ".tif", tifffile.imwrite),  # which calls the fourth band transparency
        (4, ".png", lambda path, x: Image.fromarray(x).save(path)),
        (8, ".tif", functools.partial(tifffile.imwrite, photometric="rgb", planarconfig="contig")),
        (8, ".tif", lambda path, x: [tifffile.imwrite(path, b.T, append=True) for b in x.T]),
    ],
)
def test_no_band_is_lost(tmp_path, bands, suffix, write):
    x = samples((11, 13, bands), "uint8", high=255)
    assert_holds(load(tmp_path, suffix, x, write), x)
    if suffix == ".tif" and write is not tifffile.imwrite:
        with pytest.raises(ValueError, match=f"{bands} channel.*3 are needed"):
            data.read_image(tmp_path / "a/0.tif", (11, 13, 3))


def test_true_transparency_is_no_band(tmp_path):
    x = samples((11, 13, 4), "uint8", high=255)
    x[..., 3] = 255 * (x[..., 3] > 99)
    loaded = load(tmp_path, ".png", x, lambda path, x: Image.fromarray(x).save(path))
    assert_holds(loaded, np.where(x[..., 3:], x[..., :3], 255))


def test_twelve_bit_colour_pngs(tmp_path):
    x = samples((5, 7, 3), "uint16")
    assert_holds(
        load(tmp_path, ".png", x, lambda p, x: p.write_bytes(imagecodecs.png_encode(x))), x
    )


def dataset(**tags):
    (found := pydicom.Dataset()).update(tags)
    return found


@pytest.mark.parametrize("shared", [True, False])
def test_enhanced_dicom(tmp_path, shared):
    x, slopes = samples((3, 5, 7), "uint16"), np.array([2] if shared else [1, 2, 3])
    scales = [dataset(RescaleSlope=int(slope), RescaleIntercept=-1024) for slope in slopes]
    groups = [dataset(PixelValueTransformationSequence=[scale]) for scale in scales]
    tags = {f"{'Shared' if shared else 'PerFrame'}FunctionalGroupsSequence": groups}
    loaded = load(tmp_path, ".dcm", x, functools.partial(write_dicom, **tags))
    assert_holds(loaded, (x * slopes[:, None, None] - 1024.0)[..., None])


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (pydicom.uid.JPEGLosslessSV1, lambda x: imagecodecs.ljpeg_encode(x, bitspersample=12)),
        (pydicom.uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (pydicom.uid.JPEG2000Lossless, lambda x: imagecodecs.jpeg2k_encode(x, codecformat="j2k")),
    ],
)
def test_compressed_dicom(tmp_path, syntax, encode):
    def write(path, x):
        write_dicom(path, x)
        file = pydicom.dcmread(path)
        file.PixelData = pydicom.encaps.encapsulate([bytes(encode(x))])
        file.file_meta.TransferSyntaxUID = syntax
        file.save_as(path)

    x = samples((16, 20), "uint16")
    assert_holds(load(tmp_path, ".dcm", x, write), x[..., None])


@pytest.mark.parametrize("suffix", ["", ".IMA", ".2.840.17"])
def test_dicom_under_any_name(tmp_path, suffix):
    x = samples((5, 7), "uint16")
    assert_holds(load(tmp_path, suffix, x, write_dicom), x[..., None])
    rows = "".join(f"{i}{suffix},{'xy'[i // 6]}\n" for i in range(12))
    (tmp_path / "t.csv").write_text(f"file,label\n{rows}")
    assert_holds(data.load(tmp_path / "t.csv"), x[..., None])


def test_monochrome1_is_inverted_after_the_rescaling(tmp_path):
    x = samples((5, 7), "uint16", high=1000)[0]
    write_dicom(tmp_path / "a.dcm", 2 * x + 100, "MONOCHROME1")
    write_dicom(tmp_path / "b.dcm", x, "MONOCHROME1", RescaleSlope=2, RescaleIntercept=100)
    for name in ("a.dcm", "b.dcm"):
        found = data.read_image(tmp_path / name, (5, 7, 1), raw_values=True)
        assert (found[..., 0] == 4095 - (2 * x + 100)).all()


@pytest.mark.parametrize(
    ("stored", "tags"),
    [
        (lambda x: x * 4095 / 255, {}),
        (lambda x: 4095 - x * 4095 / 255, {"meaning": "MONOCHROME1"}),
        (
            lambda x: x * 2 + 900,
            {"RescaleIntercept": -1000, "WindowCenter": 155, "WindowWidth": 510},
        ),
    ],
)
def test_deep_dicom_reaches_an_eight_bit_model_as_it_is_shown(tmp_path, stored, tags):
    write_dicom(tmp_path / "a.dcm", np.rint(stored(X[0, ..., 0] * 1.0)).astype("uint16"), **tags)
    assert (data.read_image(tmp_path / "a.dcm", X.shape[1:]) == X[0]).all()
    write_dicom(tmp_path / "a.dcm", X[0, ..., 0] * np.uint16(16), BitsStored=16, HighBit=15)
    with pytest.raises(ValueError, match="states no window"):
        data.read_image(tmp_path / "a.dcm", X.shape[1:])


def test_a_dicom_series_is_slices_of_one_group_or_a_volume(tmp_path):
    x = samples((4, 5, 7), "uint16")
    for i, volume in enumerate(x):
        (folder := tmp_path / "ab"[i % 2] / f"x{i}").mkdir(parents=True)
        for name, k in zip("dacb", range(4), strict=True):
            place = {"ImagePositionPatient": [0, 0, 2.5 * k], "PixelSpacing": [1, 1]}
            write_dicom(folder / name, volume[k], SeriesInstanceUID=f"1.{i}", **place)
    assert_holds(slices := data.load(tmp_path), x.reshape(-1, 5, 7, 1))
    assert set(slices.test.groups).isdisjoint(slices.train.groups)
    assert_holds(volumes := data.load(tmp_path, sample_kind="volume"), x[..., None])
    assert volumes.reading.spacing == (2.5, 1, 1)
    found = data.read_image(tmp_path / "b/x3", volumes, raw_values=True)
    assert (found[..., 0] == x[3]).all()


@pytest.mark.parametrize("tag", ["PatientID", "SeriesInstanceUID"])
def test_dicom_tags_give_groups(tmp_path, tag):
    for i, x in enumerate(samples((3, 5, 7), "uint16").reshape(-1, 5, 7)):
        (folder := tmp_path / "ab"[i % 2]).mkdir(exist_ok=True)
        write_dicom(folder / f"{i}.dcm", x, **{"PatientID": "Anonymous", tag: f"1.{i % 12}"})
    loaded = data.load(tmp_path)
    for split in (loaded.train, loaded.test):
        assert list(split.groups) == [f"1.{int(name[2:-4]) % 12}" for name in split.names]


@pytest.mark.parametrize("plane", [(1, 0, 0, 0, 1, 0), (0, 1, 0, 0, 0, -1), (-1, 0, 0, 0, 0, -1)])
def test_one_scan_has_the_same_axes_as_dicom_and_as_nifti(tmp_path, plane):
    across, down = np.reshape(plane, (2, 3))
    normal, affine = np.cross(across, down), np.eye(4)
    affine[:3, :3] = np.stack([normal, down, across], 1) * [[-1], [-1], [1]]
    for i, x in enumerate(samples((4, 5, 7), "int16", high=2000)):
        for kind in ("dicom", "nifti"):
            (tmp_path / kind / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(x, affine), tmp_path / f"nifti/{'ab'[i % 2]}/{i}.nii")
        for k, one in enumerate(x):
            tags = {
                "ImageOrientationPatient": list(plane),
                "ImagePositionPatient": (k * normal).tolist(),
                "SeriesInstanceUID": f"1.2.{i + 1}",
            }
            write_dicom(tmp_path / f"dicom/{'ab'[i % 2]}/{i}-{3 - k}.dcm", one, **tags)
    dicom, nifti = (data.load(tmp_path / x, sample_kind="volume") for x in ("dicom", "nifti"))
    assert_holds(
        dicom, np.concatenate([x.images for x in (nifti.train, nifti.validation, nifti.test)])
    )


@pytest.mark.parametrize("function", ["SIGMOID", "table"])
def test_dicom_windows_of_every_kind_match_eight_bit_files(tmp_path, function):
    lut = pydicom.Dataset()
    lut.add_new("LUTDescriptor", "US", [3000, 0, 8])
    lut.add_new(
        "LUTData", "US", (table := np.rint(255 * np.linspace(0, 1, 3000) ** 2).astype(int)).tolist()
    )
    sigmoid = {"WindowCenter": 1000, "WindowWidth": 800, "VOILUTFunction": "SIGMOID"}
    tags = {"VOILUTSequence": [lut]} if function == "table" else sigmoid
    x = samples((6, 6), "uint16")
    pictures(tmp_path, lambda i: f"{'ab'[i % 2]}/{i}.png", X[:4])
    loaded = load(tmp_path, ".dcm", x, functools.partial(write_dicom, **tags))
    shown = table[x] if function == "table" else 255 / (1 + np.exp(-4 * (x - 1000.0) / 800))
    for name, sample in zip(loaded.train.names, loaded.train.images, strict=True):
        if name.endswith(".dcm"):
            np.testing.assert_allclose(sample[..., 0], shown[int(name[2:-4])], atol=1)


def test_the_frames_of_one_dicom_file_are_put_in_order(tmp_path):
    def item(**tags):
        (found := pydicom.Dataset()).update(tags)
        return [found]

    order, x = [2, 0, 3, 1], samples((4, 5, 7), "int16", high=2000)
    axial = item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])
    tags = {
        "SharedFunctionalGroupsSequence": item(PlaneOrientationSequence=axial),
        "PerFrameFunctionalGroupsSequence": [
            item(PlanePositionSequence=item(ImagePositionPatient=[0, 0, k]))[0] for k in order
        ],
    }
    loaded = load(tmp_path, ".dcm", x[:, order], functools.partial(write_dicom, **tags))
    assert_holds(loaded, x[..., None])


def test_a_deep_png_with_transparency_keeps_its_depth(tmp_path):
    def write(path, x):
        path.write_bytes(imagecodecs.png_encode(np.dstack([x, np.full_like(x, 65535)])))

    x = samples((5, 7), "uint16", high=200)
    assert_holds(load(tmp_path, ".png", x, write), x[..., None])


def test_a_complex_signal_has_two_channels(tmp_path):
    x = samples((40, 2), "float32")
    loaded = load(
        tmp_path, ".mat", x, lambda path, v: scipy.io.savemat(path, {"iq": v @ [1, 1j], "fs": 9})
    )
    assert_holds(loaded, x)


def test_mono_and_stereo_sounds_may_be_mixed(tmp_path):
    x = samples((40, 2), "float32", -1, 1)
    x[:4, :, 1] = x[:4, :, 0]
    sounds = [*x[:4, :, 0], *x[4:]]
    assert_holds(load(tmp_path, ".wav", sounds, lambda path, v: wavfile.write(path, 8000, v)), x)


def test_files_of_another_format_are_named_despite_a_stray_picture(tmp_path):
    pictures(tmp_path, lambda i: f"{'ab'[i]}/preview.png", X[:2])
    with pytest.raises(ValueError, match=r"6 \.edf files"):
        load(tmp_path, ".edf", range(12), lambda path, _: path.write_text("0"))
