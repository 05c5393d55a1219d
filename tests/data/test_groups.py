"""No patient in two splits."""

import itertools
from unittest import mock

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import needs_linux
from layouts import NAMES, SPLITS, X, Y, name, pictures, table

from keras_capsules import data


def splits(loaded):
    return loaded.train, loaded.validation, loaded.test


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("mixed", [False, True])
def test_groups_stay_whole_and_classes_stay_in_proportion(tmp_path, seed, mixed):
    rng = np.random.default_rng(seed)
    patients = np.repeat(np.arange(300), rng.integers(1, 8, 300))
    y = np.searchsorted([0.7, 0.92], patients / 300)
    y = np.where(rng.random(len(y)) < 0.2, 0, y) if mixed else y
    x = np.float32(np.arange(len(y))[:, None] - np.arange(9) / 2)
    np.savez(tmp_path / "a.npz", x=x, y=y, patient_id=patients)
    loaded = data.load(tmp_path / "a.npz", group_column="patient", test_fraction=0.2, seed=seed)
    rows = [split.images[:, 0, 0].astype(int) for split in splits(loaded)]
    assert sorted(np.concatenate(rows)) == list(range(len(y)))
    assert sum(len(set(patients[found])) for found in rows) == 300
    for split, found, share in zip(splits(loaded), rows, (0.7, 0.1, 0.2), strict=True):
        assert (split.groups == patients[found]).all()
        np.testing.assert_allclose(np.bincount(y[found]) / np.bincount(y), share, atol=0.05)


def test_a_tables_group_column(tmp_path):
    pictures(tmp_path, lambda i: f"{i}.png")
    heading = ("file", "who", "kind")
    file = table(tmp_path / "t.csv", heading, lambda i: (f"{i}.png", f"{Y[i]}-{i % 4}", name(i)))
    loaded = data.load(file, group_column="who", limit=12)
    assert (loaded.class_names, len(loaded.train)) == (list(NAMES), 12)
    groups = [set(split.groups) for split in splits(loaded)]
    assert sum(map(len, groups)) == len(set.union(*groups))
    assert all(set(split.labels) == {0, 1, 2} for split in splits(loaded))

    with pytest.raises(ValueError, match="3 groups are too few"):
        data.load(file, group_column="kind", label_column="kind")
    file.write_text(file.read_text().replace(f"\n5.png,{Y[5]}-1", "\n5.png,"))
    with pytest.raises(ValueError, match="line 7: the row has no group"):
        data.load(file, group_column="who")


def test_given_splits_that_share_a_group_lose_its_training_samples(tmp_path):
    pictures(tmp_path, lambda i: f"{i}.png")
    heading = ("file", "Patient ID", "label", "split")
    file = table(tmp_path / "t.csv", heading, lambda i: (f"{i}.png", i // 4, name(i), SPLITS[i]))
    loaded = data.load(file)
    rows = [[int(name[:-4]) for name in split.names] for split in splits(loaded)]
    assert rows == [[*range(28)], [*range(30, 36)], [*range(39, 48)]]
    assert "5 sample(s) are dropped" in str(loaded)
    table(file, heading, lambda i: (f"{i}.png", i % 9, name(i), SPLITS[i]))
    with pytest.raises(ValueError, match=r"own splits overlap.*--split-column none"):
        data.load(file)


def written(folder, names, sources=None):
    """Files of one source share their coarse pattern. Without `sources`, all are unrelated."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(40, 160, (len(names), 4, 4, 1)).repeat(4, 1).repeat(4, 2)
    x = patterns[np.arange(len(names)) if sources is None else sources]
    noise = rng.integers(60, size=(len(names), 8, 8, 1)).repeat(2, 1).repeat(2, 2)
    return pictures(folder, names.__getitem__, np.uint8(x + noise))


def groups_in(folder, names, sources=None):
    found = data.load(written(folder, names, sources)).samples.set_index("name")["group"][names]
    return found.to_numpy() if (found != "").any() else None


def named(pattern, patients=24, each=5):
    """`p` is the patient, `k` counts a patient's files, and `n` those of a class."""
    rng = np.random.default_rng(0)
    codes = [rng.bytes(5).hex() for _ in range(patients * each)]
    return [
        pattern.format(
            c=("ill", "well")[p % 2],
            p=p + 7,
            k=k,
            n=p // 2 * each + k,
            own=codes[p],
            any=codes[p * each + k],
            serial=f"{rng.integers(2**16):X}",
            side=("left", "right", "front", "back", "side")[k],
            letter="abcde"[k],
            site=p % 3,
            copy=f" ({k})" * bool(k),
            word=f"cat_{'abcdefghijklmnopqrstuvwxyz'[p]}{'x' * (p % 3)}",
        )
        for p in range(patients)
        for k in range(each)
    ]


@pytest.mark.parametrize(
    "pattern",
    [
        *("{p} ({k})", "P{p}_slice{k}", "P{p}slice{k}", "case{p}_{side}", "{side}_{p}"),
        *("{p}{letter}", "slice{k}_{p}", "{k}_Patient-{p}", "{c}_{p}_{k}", "{own}_{k}"),
        *("site{site}_{p}_{k}", "{serial}_HE-{p}_0{k}.tif_Row_1", "IMG_{p}_jpg.rf.{any}"),
        *("2020011{site}_{p}_{k}", "T1_{p}_{k}", "{word}_{k}", "{c}-{word} ({n})", "IMG_{p}{copy}"),
        *("p{p}/{k}", "site{site}/{own}/{k}", "images/{p}/visit{k}/1", "batch_{k}/{p}_{k}"),
    ],
)
def test_patients_are_found_in_paths(tmp_path, pattern):
    found = groups_in(tmp_path, named(f"{{c}}/{pattern}.png"), np.arange(120) // 5).reshape(24, 5)
    assert (found == found[:, :1]).all()
    assert len(set(found[:, 0])) == 24


@pytest.mark.parametrize(
    "pattern",
    [
        *("{n}", "IMG_{n:04}", "P10{n:05}", "{c} ({n})", "{n}_{c}", "{c}.{n}", "{any}"),
        *("site{site}_{n}", "site{site}/{n}", "{side}_{n}", "{n}_{k}x{k}", "{c}{c}{site}_{n}"),
    ],
)
def test_counters_class_names_and_a_few_sites_are_no_patients(tmp_path, pattern):
    assert groups_in(tmp_path, named(f"{{c}}/{pattern}.png")) is None


def test_a_few_patients_with_several_files_among_many_with_one(tmp_path):
    names = [f"{'ab'[p % 2]}/{p:05}_{k}.png" for p in range(400) for k in range(1 + (p < 24))]
    assert len(set(groups_in(tmp_path, names))) == 400


@pytest.mark.parametrize(("shared", "count"), [(True, 12), (False, 24)])
def test_similarity_tells_whether_the_classes_share_their_numbers(tmp_path, shared, count):
    places = list(itertools.product(range(2), range(12), range(5)))
    names = [f"{'ab'[c]}/{p}_{k}.png" for c, p, k in places]
    sources = [p + 12 * c * (not shared) for c, p, _ in places]
    assert len(set(groups_in(tmp_path, names, sources))) == count


@pytest.mark.parametrize("restarts", [True, False])
def test_similarity_tells_whether_given_splits_share_their_numbers(tmp_path, restarts):
    places = [
        (s, c, p, k) for s in (0, 1) for c in (0, 1) for p in range(20 - 12 * s) for k in range(4)
    ]
    names = [f"{('train', 'test')[s]}/{'ab'[c]}/{p}_{k + 4 * s}.png" for s, c, p, k in places]
    sources = [p + 20 * c + 40 * s * restarts for s, c, p, _ in places]
    samples = data.load(written(tmp_path, names, sources)).samples
    assert (samples["split"] == "dropped").sum() == (0 if restarts else 64)
    source = samples["name"].map(dict(zip(names, sources, strict=True)))
    assert samples[samples["split"] != "dropped"].groupby(source)["split"].nunique().max() == 1


def test_words_that_only_name_a_subclass_cost_no_samples(tmp_path):
    places = itertools.product(("train", "test"), range(2), range(12), range(5))
    names = [f"{s}/{'ab'[c]}/breed{'abcdefghijkl'[b]}{'xy'[c]}_{s}{k}.png" for s, c, b, k in places]
    assert groups_in(tmp_path, names) is None


@pytest.mark.parametrize("title", ["Akte", "NHS no.", "受試者", "x7"])
@pytest.mark.parametrize("evidence", ["labels", "looks"])
def test_a_column_is_a_group_by_its_values(tmp_path, title, evidence):
    patients = np.random.default_rng(1).permutation(150) // 5
    labels = (patients if evidence == "labels" else np.arange(150)) % 2
    written(tmp_path, [f"{i}.png" for i in range(150)], patients if evidence == "looks" else None)
    heading = ("file", "scanner", title, "label")
    rows = [(f"{i}.png", i % 7, f"Q{patients[i]}", labels[i]) for i in range(150)]
    samples = data.load(table(tmp_path / "t.csv", heading, rows.__getitem__, range(150))).samples
    assert dict(zip(samples["name"], samples["group"], strict=True)) == {x[0]: x[2] for x in rows}


def test_merged_cells_give_each_row_its_patient(tmp_path):
    pictures(tmp_path, lambda i: f"{i}.png")
    sheet = (book := openpyxl.Workbook()).active
    for row in [("file", "label", "patient"), *((f"{i}.png", name(i), i // 3) for i in range(48))]:
        sheet.append(row)
    for top in range(2, 50, 3):
        sheet.merge_cells(f"C{top}:C{top + 2}")
    book.save(tmp_path / "t.xlsx")
    samples = data.load(tmp_path / "t.xlsx").samples
    assert list(samples["group"]) == [str(int(file[:-4]) // 3) for file in samples["name"]]


def test_the_options_overrule_what_is_found(tmp_path):
    pictures(tmp_path, lambda i: f"{'ab'[i % 2]}/{i % 12 + 100}_{'uvwxyz'[i // 8]}{i}.png")
    assert "12 groups" in str(data.load(tmp_path))
    assert "'100' for a/100_" in str(data.load(tmp_path))
    assert set(data.load(tmp_path, group_pattern=r"_(\D)").train.groups) < set("uvwxyz")
    for option in ("group_pattern", "group_column"):
        assert (loaded := data.load(tmp_path, **{option: "none"})).train.groups is None
        assert "turned off, although there seem to be 12" in str(loaded)
    for pattern, message in (("_(u)", "finds no group in"), ("(", "no regular expression")):
        with pytest.raises(ValueError, match=message):
            data.load(tmp_path, group_pattern=pattern)


@pytest.mark.parametrize(
    ("title", "count", "found"),
    [("subject_id", 12, 12), ("Lesion", 12, 12), ("lesion", 4, 0), ("patient_age", 12, 0)],
)
def test_columns_and_arrays_are_found_by_their_names(tmp_path, title, count, found):
    pictures(tmp_path, lambda i: f"{i}.png")
    file = table(tmp_path / "t.csv", ("file", title, "label"), lambda i: (i, i % count, name(i)))
    np.savez(tmp_path / "a.npz", x=X, y=Y, **{title: np.arange(len(Y)) % count})
    for loaded in map(data.load, (file, tmp_path / "a.npz")):
        groups = [set(() if x.groups is None else x.groups) for x in splits(loaded)]
        assert sum(map(len, groups)) == found


def test_too_few_patients_are_refused_and_a_missing_one_is_not(tmp_path):
    pictures(tmp_path, lambda i: f"{i}.png")
    heading = ("file", "patient", "label")
    with pytest.raises(ValueError, match="2 groups are too few"):
        data.load(table(tmp_path / "t.csv", heading, lambda i: (i, i % 2, name(i))))
    loaded = data.load(table(tmp_path / "t.csv", heading, lambda i: (i, i // 4 or "", name(i))))
    assert sum(len(set(split.groups)) for split in splits(loaded)) == 11 + 4


@pytest.mark.parametrize("seed", range(6))
def test_a_class_in_few_groups_reaches_training_and_the_test(tmp_path, seed):
    slides = np.arange(len(X)) % 8
    labels = np.where((slides < 2) & (np.arange(len(X)) < 24), 2, np.arange(len(X)) // 8 % 2)
    np.savez(tmp_path / "a.npz", x=X, y=labels, slide=slides)
    loaded = data.load(tmp_path / "a.npz", seed=seed)
    assert set(loaded.train.labels) == set(loaded.test.labels) == {0, 1, 2}


@pytest.mark.parametrize("with_table", [False, True])
def test_samples_have_the_same_names_however_the_source_is_spelled(
    tmp_path, monkeypatch, with_table
):
    folder = tmp_path / "scans"
    place = (lambda i: f"{i}.png") if with_table else (lambda i: f"{name(i)}/{i}.png")
    pictures(folder, place)
    if with_table:
        table(folder / "t.csv", ("file", "label"), lambda i: (place(i), name(i)))
    (tmp_path / "link").symlink_to(folder)
    spellings = {tmp_path: (folder, "scans/", "./scans", "link"), folder: (".", "../scans")}
    for here, sources in spellings.items():
        monkeypatch.chdir(here)
        for source in sources:
            found = {found for split in splits(data.load(source)) for found in split.names}
            assert found == {place(i) for i in range(len(Y))}, source


@pytest.mark.parametrize(
    ("heading", "options"),
    [
        (("image", "patient", "label"), {}),
        (("image", "patient"), {}),
        (("image", "who"), {"group_column": "who"}),
        (("image", "patient"), {"label_pattern": "^(...)"}),
    ],
)
def test_a_table_beside_class_folders_gives_their_groups(tmp_path, monkeypatch, heading, options):
    pictures(tmp_path, lambda i: f"{name(i)}/{name(i)}{i}.png")
    table(tmp_path / "t.csv", heading, lambda i: (f"{name(i)}{i}", i // 4, name(i))[: len(heading)])
    monkeypatch.chdir(tmp_path)
    for source in (tmp_path, "."):
        for split in splits(data.load(source, **options)):
            assert list(split.groups) == [str(int(file[7:-4]) // 4) for file in split.names]
    with pytest.raises(ValueError, match="'ward'"):
        data.load(tmp_path, group_column="ward")


@needs_linux
def test_names_that_are_not_utf_8_are_grouped_and_recorded(tmp_path):
    names = named("{c}/\udce9{own}/{k}.png")
    loaded = data.load(written(tmp_path, names, np.arange(120) // 5))
    data.write_sample_table(fold := data.fold_of(loaded, 1, 2, 0), tmp_path / "samples.csv")
    again = data.with_recorded_splits(loaded, data.sample_spec_of(loaded), tmp_path / "samples.csv")
    assert list(again.test.names) == list(fold.test.names)
    assert len(set(again.test.groups)) == 12


def test_breeds_are_no_groups_although_each_has_one_label(tmp_path):
    sizes = np.repeat([3, 4, 5, 6, 7, 8, 9, 10, 11, 28, 30, 32, 34, 36], 2)
    words = [f"{'ab'[k % 2]}/{chr(97 + k // 2)}{'xy'[k % 2]}" for k in range(len(sizes))]
    names = [f"{word}_{n}.png" for n, word in enumerate(np.repeat(words, sizes))]
    assert groups_in(tmp_path, names) is None


def test_a_table_beside_class_folders_is_parsed_once(tmp_path, monkeypatch):
    pictures(tmp_path, lambda i: f"{name(i)}/{i}.png")
    table(
        tmp_path / "t.csv", ("image", "patient", "label"), lambda i: (f"{i}.png", i // 4, name(i))
    )
    monkeypatch.setattr(pd, "read_csv", parse := mock.Mock(wraps=pd.read_csv))
    assert data.load(tmp_path).train.groups is not None
    assert parse.call_count == 1
