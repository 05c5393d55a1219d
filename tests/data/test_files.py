"""Class folders and CSV files: every form must give the clean form's pixels and labels."""

import shutil

import numpy as np
import pytest
from helpers import separable
from PIL import Image

from keras_capsules import data
from keras_capsules.data import _store

X, Y = separable(30, (6, 6, 3), 3)
NAMES = ["ant", "big bee", "çà 猫"]
FILES = [f"{NAMES[k]}/é {i:02}.PNG" for i, k in enumerate(Y)]
CLEAN = sorted((image.tobytes(), NAMES[k]) for image, k in zip(X, Y, strict=True))


def contents(loaded, splits=("train", "validation", "test")):
    parts = [getattr(loaded, name) for name in splits]
    return sorted(
        (part.images[i].tobytes(), loaded.class_names[part.labels[i]])
        for part in parts
        for i in range(len(part))
    )


def write(root, files, images=X):
    for file, image in zip(files, images, strict=True):
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / file)
    return root


@pytest.fixture
def photos(tmp_path):
    return write(tmp_path / "photos", FILES)


def test_class_folders_with_stray_files(photos):
    for stray in (".DS_Store", "ant/.DS_Store", "ant/._a.png", "ant/Thumbs.db", "ant/notes.txt"):
        (photos / stray).write_bytes(b"junk")
    write(
        photos,
        [".ipynb_checkpoints/a.png", "ant/.ipynb_checkpoints/a.png", "__MACOSX/a.png"],
        X[:3],
    )
    loaded = data.load(photos)
    assert contents(loaded) == CLEAN
    assert str(loaded).splitlines()[0] == "6x6x3 images, 3 classes"
    assert str(loaded).splitlines()[2].split() == ["ant", "8", "1", "1"]


def test_split_folders_in_any_case(tmp_path):
    splits = ["TRAIN"] * 20 + ["Val"] * 6 + ["testing"] * 4
    loaded = data.load(write(tmp_path, [f"{s}/{f}" for s, f in zip(splits, FILES, strict=True)]))
    assert contents(loaded) == CLEAN
    assert [pixels for pixels, _ in contents(loaded, ["test"])] == sorted(
        x.tobytes() for x in X[26:]
    )


def test_a_class_may_be_called_train(photos):
    (photos / "ant").rename(photos / "train")
    assert "train" in data.load(photos).class_names


def test_mixed_sizes_and_modes_are_prepared_as_for_prediction(photos):
    for i, file in enumerate(FILES):
        size = (900, 300) if i % 3 else (7, 50)
        Image.open(photos / file).resize(size).convert("L" if i > 8 else "RGB").save(photos / file)
    loaded = data.load(photos)
    assert loaded.image_shape == (43, 128, 3)
    expected = [
        (data.read_image(photos / f, loaded.image_shape).tobytes(), f.split("/")[0]) for f in FILES
    ]
    assert contents(loaded) == sorted(expected)


def test_large_data_goes_to_disk_and_gives_the_same_batches(photos, monkeypatch):
    in_memory = data.load(photos)
    monkeypatch.setattr(_store, "MEMORY_LIMIT", 0)
    on_disk = data.load(photos)
    assert isinstance(in_memory.train.images, np.ndarray)
    assert not isinstance(on_disk.train.images, np.ndarray)
    assert on_disk._fingerprint == in_memory._fingerprint
    batches = (
        d.train.dataset(batch_size=7, shuffle=True).as_numpy_iterator()
        for d in (on_disk, in_memory)
    )
    np.testing.assert_equal(*map(list, batches))


def test_unreadable_images_are_listed_and_skipped_only_on_request(photos):
    (photos / "ant/cut.png").write_bytes((photos / FILES[0]).read_bytes()[:80])
    (photos / "ant/empty.jpg").touch()
    with pytest.raises(ValueError, match=r"(?s)2 image.*--skip-unreadable") as error:
        data.load(photos)
    assert "cut.png: image file is truncated" in str(error.value)
    assert "empty.jpg: not a JPEG" in str(error.value)
    with pytest.warns(UserWarning, match="Skipped 2"):
        assert contents(data.load(photos, skip_unreadable=True)) == CLEAN


def test_faulty_classes_are_named(photos, tmp_path):
    (photos / "dog").mkdir()
    with pytest.raises(ValueError, match="dog is empty"):
        data.load(photos)
    with pytest.raises(ValueError, match="no class folders"):
        data.load(photos / "ant")
    shutil.copytree(photos / "ant", tmp_path / "one/train/ant")
    with pytest.raises(ValueError, match="single class, 'ant'"):
        data.load(tmp_path / "one")
    shutil.copytree(photos / "ant", tmp_path / "one/train/fly")
    shutil.copytree(photos / "ant", tmp_path / "one/test/wasp")
    with pytest.raises(ValueError, match="no image of 'wasp'"):
        data.load(tmp_path / "one")


ROWS = "".join(f"{file},{NAMES[k]}\n" for file, k in zip(FILES, Y, strict=True))
PIXELS = "".join(f"{NAMES[k]},{','.join(map(str, x.ravel()))}\n" for x, k in zip(X, Y, strict=True))
TABLES = {
    "files": ("file,label\n", ROWS),
    "pixels": (f"label,{','.join(f'pixel{i}' for i in range(108))}\n", PIXELS),
}
VARIANTS = {
    "clean": lambda head, rows: head + rows,
    "no header": lambda head, rows: rows,
    "semicolons": lambda head, rows: (head + rows).replace(",", ";"),
    "tabs": lambda head, rows: (head + rows).replace(",", "\t"),
    "spaces": lambda head, rows: (head + rows).replace(",", " , "),
    "BOM": lambda head, rows: "\ufeff" + rows,
    "CRLF": lambda head, rows: (head + rows).replace("\n", "\r\n"),
    "blank rows": lambda head, rows: (head + rows).replace("\n", "\n\n,,\n"),
    "title rows": lambda head, rows: "My photos, 2026\nexported\n\n" + head + rows,
    "backslashes": lambda head, rows: head + rows.replace("/", "\\"),
    "index column": lambda head, rows: (
        f",{head}" + "".join(f"{i},{row}\n" for i, row in enumerate(rows.splitlines()))
    ),
    "columns reversed": lambda head, rows: "".join(
        ",".join(row.split(",")[::-1]) + "\n" for row in (head + rows).splitlines()
    ),
    "extra column": lambda head, rows: head.replace("\n", ",note\n") + rows.replace("\n", ",ok\n"),
    "label moved": lambda head, rows: "".join(
        f"{row.partition(',')[2]},{row.partition(',')[0]}\n" for row in (head + rows).splitlines()
    ),
}


def table(folder, text, name="labels.csv"):
    (folder / name).write_text(text, encoding="utf-8", newline="")
    return folder / name


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", TABLES)
def test_csv_variants(photos, kind, variant):
    assert contents(data.load(table(photos, VARIANTS[variant](*TABLES[kind])))) == CLEAN


@pytest.mark.parametrize(
    ("header", "both", "one"),
    [
        ("file,labels", "a|b", "b"),
        ("file,labels", '"a, b"', "b"),
        ("file,labels", "a;b", "b"),
        ("file,label1,label2", "a,b", "b,"),
        ("file,a,b", "1,1", "0,1"),
        ("file,label", "a\n{file},b", "b"),
    ],
)
def test_several_labels(photos, header, both, one):
    rows = [f"{f},{(one if k else both).format(file=f)}" for f, k in zip(FILES, Y, strict=True)]
    loaded = data.load(table(photos, "\n".join([header, *rows])))
    assert (loaded.multi_label, loaded.class_names) == (True, ["a", "b"])
    expected = {x.tobytes(): [int(k == 0), 1] for x, k in zip(X, Y, strict=True)}
    assert loaded.train.labels.tolist() == [expected[x.tobytes()] for x in loaded.train.images]


def test_kaggle_layouts(tmp_path):
    write(tmp_path, [f"train/{i}.png" for i in range(30)])
    rows = "".join(f"{i},{NAMES[k]},{'test' if i < 5 else 'train'}\n" for i, k in enumerate(Y))
    table(tmp_path, "id,label,split\n" + rows, "train.csv")
    assert contents(data.load(tmp_path)) == CLEAN
    assert len(data.load(tmp_path).test) == 5

    head, rows = TABLES["pixels"]
    table(tmp_path, head + rows, "train.csv")
    table(
        tmp_path, "".join(r.partition(",")[2] for r in (head + rows).splitlines(True)), "test.csv"
    )
    with pytest.warns(UserWarning, match="no labels"):
        assert contents(data.load(tmp_path)) == CLEAN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,animal,place\n" + ROWS.replace("\n", ",zoo\n"), "unclear.*--label-column"),
        (ROWS.replace("\n", ",3.5\n"), "Add a header"),
        (ROWS + FILES[0] + "\n", "line 31.*needs a file name and a label"),
        (ROWS + "gone.png,ant\n", "gone.png: No such file"),
        (ROWS.replace(",ant", ",#N/A", 1), "line .*'#N/A', which marks a missing value"),
        (PIXELS[:-40], "line 30.*truncated"),
        (PIXELS.replace("\n", ",7\n"), "109 pixels.*--image-size"),
        ("a,b\n1,2\n", "neither image file names"),
        ("", "neither image file names"),
    ],
    ids=lambda value: value[:20],
)
def test_ambiguous_or_broken_tables_name_the_cause(photos, text, message):
    with pytest.raises(ValueError, match=message):
        data.load(table(photos, text))


def test_a_number_is_one_class_however_it_is_spelled(photos):
    spellings = ["{}", "{}.0", "{}.00E+00"]
    rows = [f"{f},{spellings[i % 3].format(Y[i])}" for i, f in enumerate(FILES)]
    assert data.load(table(photos, "\n".join(rows))).class_names == ["0", "1", "2"]


def test_label_column_and_encoding(photos):
    path = table(photos, "file,animal,place\n" + ROWS.replace("\n", ",zoo\n"))
    assert contents(data.load(path, label_column="animal")) == CLEAN
    path.write_bytes(ROWS.encode("utf-16"))
    with pytest.raises(ValueError, match="CSV UTF-8"):
        data.load(path)
