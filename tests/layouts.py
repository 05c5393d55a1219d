"""Small data sets in the ways that people store them, with what is right for each.

`tests/released` holds their fingerprints, so a writer's output must not change. Add new ones.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.io
from PIL import Image

COUNT = 48
NAMES = np.array(["ant", "bee", "cow"])
Y = np.random.default_rng(0).permutation(COUNT) % 3
X = np.random.default_rng(1).integers(256, size=(COUNT, 6, 6, 1), dtype="uint8")
SIGNALS = np.random.default_rng(2).normal(size=(COUNT, 23, 1)).round(3).astype("float32")
SPLITS = np.repeat(["train", "validation", "test"], [30, 9, 9])
IN_TEST = range(39, COUNT)


class Case(NamedTuple):
    source: Path
    layout: str
    samples: Any = X
    labels: Any = NAMES[Y]
    test: Any = None  # the rows of the test split, if the data gives it
    options: Any = None


WRITERS = {}
MISREAD = set()  # by release 0.1, without an error


def writer(function):
    WRITERS[function.__name__] = function
    return function


def misread(function):
    MISREAD.add(function.__name__)
    return writer(function)


def pictures(root, name, samples=X):
    """`name(i)` is the path of sample `i`."""
    for i, sample in enumerate(samples):
        (file := root / name(i)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(sample[..., 0]).save(file)
    return root


def table(file, heading, row, rows=range(COUNT), separator=","):
    lines = [*([heading] if heading else []), *map(row, rows)]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(separator.join(map(str, line)) + "\n" for line in lines))
    return file


def name(i):
    return NAMES[Y[i]]


def of_split(split):
    return np.flatnonzero(split == SPLITS)


@writer
def class_folders(root):
    return Case(pictures(root, lambda i: f"{name(i)}/{i}.png"), "folders")


@writer
def split_folders(root):
    return Case(pictures(root, lambda i: f"{SPLITS[i]}/{name(i)}/{i}.png"), "folders", test=IN_TEST)


@misread
def nested_split_folders_with_affixes(root):
    folders = {"train": "seg_train/seg_train", "validation": "ValSet/images", "test": "test_set"}
    pictures(root, lambda i: f"{folders[SPLITS[i]]}/{name(i)}/{i}.png")
    return Case(root, "folders", test=IN_TEST)


@writer
def split_folders_within_an_unpacked_archive(root):
    pictures(root, lambda i: f"archive/xray/{SPLITS[i].title()}/{name(i)}/{i}.png")
    return Case(root, "folders", test=IN_TEST)


@misread
def splits_within_class_folders(root):
    pictures(root, lambda i: f"{name(i)}/{SPLITS[i]}/{i}.png")
    return Case(root, "folders", test=IN_TEST)


@writer
def split_folders_with_a_level_of_any_name(root):
    pictures(root, lambda i: f"{SPLITS[i]}/MRI/{name(i)}/{i}.png")
    return Case(root, "folders", test=IN_TEST)


@misread
def class_folders_with_masks(root):
    pictures(root, lambda i: f"{name(i)}/masks/{i}.png", X // 128)
    return Case(pictures(root, lambda i: f"{name(i)}/images/{i}.png"), "folders")


@writer
def classes_that_sound_like_splits(root):
    classes = np.array(["bullet train", "car", "test tube"])[Y]
    pictures(root, lambda i: f"{classes[i]}/source {Y[i]}{i % 2}/{i}.png")
    return Case(root, "folders", labels=classes)


@misread
def class_folders_with_other_formats_and_side_tables(root):
    pictures(root, lambda i: f"{name(i)}/{i}.{('png', 'pgm', 'gif', 'jp2')[i % 4]}")
    table(root / "ant/GT.csv", ("Filename", "ClassId"), lambda i: (f"{i}.pgm", 7), separator=";")
    np.save(root / "ant/features.npy", np.zeros(9))
    return Case(root, "folders")


@writer
def table_beside_its_images(root):
    pictures(root, lambda i: f"images/{i}.png")
    table(root / "labels.csv", ("id", "label"), lambda i: (i, name(i)))
    return Case(root, "file-table")


@misread
def table_over_storage_folders(root):
    pictures(root, lambda i: f"SKIN_images_part_{i % 2 + 1}/IMG_{i:04}.png")
    heading = ("lesion_id", "image_id", "dx", "age")
    table(root / "metadata.csv", heading, lambda i: (f"L{i // 2}", f"img_{i:04}", name(i), 30 + i))
    return Case(root, "file-table", options={"label_column": "dx"})


@writer
def table_of_nested_files_in_another_case(root):
    pictures(root, lambda i: f"scans/Site{i % 2}/p{i % 5}/S{i}.PNG")
    heading = ("Label", "File Name")
    file = table(root / "annotations/all.csv", heading, lambda i: (name(i), f"s{i}.png"))
    return Case(file, "file-table")


@writer
def table_with_paths_of_another_machine(root):
    pictures(root, lambda i: f"raw/{i}.png")
    file = table(root / "t.csv", ("path", "class"), lambda i: (rf"D:\study\raw\{i}.png", name(i)))
    return Case(file, "file-table")


@misread
def table_with_an_index_column(root):
    order = np.random.default_rng(3).permutation(COUNT)
    pictures(root, lambda i: f"images/{i}.png")
    file = table(root / "t.csv", ("", "id", "label"), lambda k: (k, order[k], name(order[k])))
    return Case(file, "file-table")


@misread
def table_with_a_flag_beside_the_label(root):
    pictures(root, lambda i: f"{i}.png")
    file = table(root / "t.csv", ("file", "label", "ok"), lambda i: (f"{i}.png", Y[i] % 2, i % 2))
    return Case(file, "file-table", labels=(Y % 2).astype(str))


@writer
def table_with_one_hot_columns(root):
    pictures(root, lambda i: f"{i}.png")
    file = table(root / "t.csv", ("image", *NAMES), lambda i: (i, *np.eye(3)[Y[i]]))
    return Case(file, "file-table")


@writer
def table_with_one_hot_columns_among_facts_and_units(root):
    pictures(root, lambda i: f"p{i}.png")
    heading = ["image,age,sex,ant,bee,cow,verified\n,(years),,,,,"]
    rows = np.eye(3, dtype=int)[Y]
    file = table(root / "t.csv", heading, lambda i: (f"p{i}", i, "mf"[i % 2], *rows[i], i % 2))
    return Case(file, "file-table")


@misread
def table_with_commas_in_names(root):
    classes = np.array(["Darwin, C", "Lamarck, J", "Mendel"])[Y]
    pictures(root, lambda i: f"a, {i}.png")
    file = table(root / "t.csv", ("file", "who"), lambda i: (f'"a, {i}.png"', f'"{classes[i]}"'))
    return Case(file, "file-table", labels=classes)


@writer
def table_with_a_split_column(root):
    pictures(root, lambda i: f"{i}.png")
    file = table(root / "t.csv", ("id", "label", "split"), lambda i: (i, name(i), SPLITS[i]))
    return Case(file, "file-table", test=IN_TEST)


@writer
def table_for_each_split_with_the_same_ids(root):
    def own(i):
        return i - of_split(SPLITS[i])[0]

    pictures(root, lambda i: f"{SPLITS[i]}_images/{own(i):03}.png")
    for split in set(SPLITS):
        file = root / f"{split}_labels.csv"
        table(file, ("id", "label"), lambda i: (own(i), name(i)), of_split(split))
    table(root / "sample_submission.csv", ("id", "label"), lambda i: (i, "ant"))
    return Case(root, "file-table", test=IN_TEST)


@writer
def table_within_each_split_folder(root):
    pictures(root, lambda i: f"{SPLITS[i]}/{i}.png")
    for split in set(SPLITS):
        file = root / split / "_classes.csv"
        table(file, ("filename", "label"), lambda i: (f"{i}.png", name(i)), of_split(split))
    return Case(root, "file-table", test=IN_TEST)


@writer
def pixel_table(root):
    heading = ("label", *(f"pixel{n}" for n in range(36)))
    return Case(table(root / "t.csv", heading, lambda i: (name(i), *X[i].ravel())), "value-table")


@writer
def pixel_table_without_a_heading(root):
    file = table(root / "t.csv", None, lambda i: (Y[i], *X[i].ravel()))
    return Case(file, "value-table", labels=Y.astype(str))


@writer
def pixel_table_with_the_label_last(root):
    file = table(root / "t.csv", range(37), lambda i: (*X[i].ravel(), Y[i]))
    return Case(file, "value-table", labels=Y.astype(str))


@misread
def pixel_table_with_numbered_columns(root):
    file = table(root / "t.csv", ("animal", *range(36)), lambda i: (name(i), *X[i].ravel()))
    return Case(file, "value-table")


@writer
def pixels_in_one_cell(root):
    usage = {"train": "Training", "validation": "PublicTest", "test": "PrivateTest"}
    cells = [" ".join(map(str, x.ravel())) for x in X]
    heading = ("emotion", "pixels", "Usage")
    file = table(root / "t.csv", heading, lambda i: (Y[i], cells[i], usage[SPLITS[i]]))
    return Case(file, "value-table", labels=Y.astype(str), test=IN_TEST)


@writer
def beats_with_the_label_last(root):
    beats = np.random.default_rng(4).random((COUNT, 23, 1)).round(3).astype("float32")
    beats[:, 0, 0] = np.arange(COUNT) % 2
    for split, rows in (("train", range(39)), ("test", IN_TEST)):
        file = root / f"beats_{split}.csv"
        table(file, None, lambda i: (f"{v:.6e}" for v in (*beats[i, :, 0], Y[i])), rows)
    return Case(root, "value-table", beats, Y.astype(str), IN_TEST)


@writer
def signals_with_an_id_and_two_channels(root):
    both = np.concatenate([SIGNALS, -2 * SIGNALS], axis=2)
    heading = ("", "subject", *(f"{axis}{n}" for n in range(23) for axis in "xz"), "y")
    file = table(root / "t.csv", heading, lambda i: (i, f"s{i}", *both[i].ravel(), name(i)))
    return Case(file, "value-table", both)


@writer
def ucr_folder(root):
    for split, rows in (("TRAIN", range(39)), ("TEST", IN_TEST)):
        file = root / f"Leaf_{split}.tsv"
        table(file, None, lambda i: (Y[i] - 1, *SIGNALS[i, :, 0]), rows, "\t")
    return Case(root, "ucr", SIGNALS, (Y - 1).astype(str), IN_TEST)


@writer
def npz_of_images(root):
    np.savez(root / "a.npz", x=X / 255, y=Y, class_names=NAMES)
    return Case(root / "a.npz", "npz")


@misread
def npz_of_cubes(root):
    cubes = np.random.default_rng(5).integers(256, size=(COUNT, 5, 5, 5, 1), dtype="uint8")
    np.savez(root / "a.npz", train_images=cubes[..., 0], train_labels=NAMES[Y, None])
    return Case(root / "a.npz", "npz", cubes)


@writer
def npz_for_each_split(root):
    for split in set(SPLITS):
        rows = of_split(split)
        np.savez(root / f"{split}.npz", signals=SIGNALS[rows], labels=NAMES[Y[rows]])
    return Case(root, "npz", SIGNALS, test=IN_TEST)


@writer
def npy_files(root):
    for split in set(SPLITS):
        np.save(root / f"X_{split}.npy", SIGNALS[of_split(split), :, 0].astype(float))
        np.save(root / f"y_{split}.npy", NAMES[Y[of_split(split)]])
    return Case(root, "npy", SIGNALS, test=IN_TEST)


@writer
def npy_file_for_each_sample(root):
    for i in range(COUNT):
        (root / name(i)).mkdir(exist_ok=True)
        np.save(root / name(i) / f"{i}.npy", SIGNALS[i, :, 0])
    return Case(root, "folders", SIGNALS)


@writer
def mat_file(root):
    scipy.io.savemat(root / "a.mat", {"X": np.moveaxis(X, 0, 3), "y": Y[:, None]})
    return Case(root / "a.mat", "matlab", labels=Y.astype(str))


@misread
def mat_file_with_a_class_10_that_is_not_svhn(root):
    x = np.random.default_rng(6).integers(256, size=(COUNT, 32, 32, 3), dtype="uint8")
    y = np.arange(COUNT) % 12
    scipy.io.savemat(root / "a.mat", {"X": np.moveaxis(x, 0, 3), "y": y[:, None]})
    return Case(root / "a.mat", "matlab", x, y.astype(str))


@misread
def twelve_bit_tiffs(root):
    deep = X.astype("uint16") * 16 + 3
    return Case(pictures(root, lambda i: f"{name(i)}/{i}.tif", deep), "folders", deep)


@misread
def twelve_bit_pngs(root):
    deep = X.astype("uint16") * 16 + 3
    return Case(pictures(root, lambda i: f"{name(i)}/{i}.png", deep), "folders", deep)


@writer
def sixteen_bit_pngs_that_fill_their_range(root):
    deep = X.astype("uint16") * 257
    return Case(pictures(root, lambda i: f"{name(i)}/{i}.png", deep), "folders")
