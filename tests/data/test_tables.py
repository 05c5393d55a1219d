"""Tables that are awkward, ambiguous or broken."""

import numpy as np
import pandas as pd
import pytest
from layouts import COUNT, NAMES, SIGNALS, X, Y, name, pictures, table

from keras_capsules import data
from keras_capsules.data import tables


def labels_by_row(loaded, samples=X):
    """Each sample's class names, in the order in which they were written."""
    found = {}
    for split in (loaded.train, loaded.validation, loaded.test):
        for sample, label in zip(split.images, split.labels, strict=True):
            numbers = np.flatnonzero(label) if loaded.multi_label else [label]
            found[sample.tobytes()] = "+".join(loaded.class_names[k] for k in numbers)
    return [found[sample.tobytes()] for sample in samples]


@pytest.fixture
def folder(tmp_path):
    return pictures(tmp_path, lambda i: f"images/s{i}.png")


@pytest.mark.parametrize("heading", [("id", "label"), ("sample", "animal"), None])
def test_the_first_files_being_gone_is_an_error_that_names_them(folder, heading):
    file = table(folder / "t.csv", heading, lambda i: (f"s{i}", name(i)))
    for i in range(3):
        (folder / f"images/s{i}.png").unlink()
    with pytest.raises(ValueError, match="3 image") as error:
        data.load(file)
    assert all(f"s{i}: No such file" in str(error.value) for i in range(3))


@pytest.mark.parametrize(
    "top",
    [
        "Study 7,2026\n\nsample,animal,mass\n",
        "sep=,\nsample,animal,mass\n-,-,[kg]\n",
        "# sample,animal,mass\n",
        "file,animal,mass\ntext,category,kg\n",
    ],
)
def test_rows_above_the_data(folder, top):
    file = table(folder / "t.csv", None, lambda i: (f"s{i}", name(i), i / 8))
    file.write_text(top + file.read_text())
    assert labels_by_row(data.load(file, label_column="Animal")) == list(NAMES[Y])


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        (["a b", "b", "c"], " ", ["a+b", "b", "c"]),
        (["a|b", "b", "c"], "none", ["a|b", "b", "c"]),
        (["['a', 'b']", "['b']", "['c']"], None, ["a+b", "b", "c"]),
        (["a,x", "a,y", "b,x"], None, ["a+x", "a+y", "b+x"]),
        (
            ["tumour, big", "tumour, small", "none"],
            "none",
            ["tumour, big", "tumour, small", "none"],
        ),
    ],
)
def test_label_separators(folder, cells, separator, expected):
    file = table(folder / "t.csv", ("id", "tags"), lambda i: (f"s{i}", f'"{cells[Y[i]]}"'))
    assert labels_by_row(data.load(file, label_separator=separator)) == [expected[k] for k in Y]


def test_commas_that_may_or_may_not_separate_labels(folder):
    cells = ['"tumour, big"', '"tumour, small"', "none"]
    file = table(folder / "t.csv", ("id", "tags"), lambda i: (f"s{i}", cells[Y[i]]))
    with pytest.raises(ValueError, match=r"one class or several.*--label-separator"):
        data.load(file)


def test_flag_columns(folder):
    heading = ("id", *NAMES, "outdoors")
    file = table(folder / "t.csv", heading, lambda i: (f"s{i}", *(np.arange(3) == Y[i]), i % 2))
    with pytest.warns(UserWarning, match="exactly one of 'ant', 'bee', 'cow'.*--label-column"):
        found = labels_by_row(data.load(file))
    assert found == [name(i) + "+outdoors" * (i % 2) for i in range(COUNT)]
    for stated in ("ant,bee,cow", list(NAMES)):
        assert labels_by_row(data.load(file, label_column=stated)) == list(NAMES[Y])


def test_columns_that_the_user_names_win(folder):
    pictures(folder, lambda i: f"images/t{i}.png", X[::-1])
    file = table(
        folder / "t.csv",
        ("before", "after", "label", "other", "set", "stage"),
        lambda i: (f"s{i}", f"t{i}", "ab"[i % 2], name(i), i % 4, "test" if i < 5 else "train"),
    )
    with pytest.raises(ValueError, match=r"Two columns.*--file-column"):
        data.load(file)
    with pytest.raises(ValueError, match=r"line 2: the split '0'.*--split-column"):
        data.load(file, file_column="after")
    stated = {"file_column": "after", "label_column": "other"}
    loaded = data.load(file, **stated, split_column="stage")
    assert labels_by_row(loaded, X[::-1]) == list(NAMES[Y])
    assert (loaded.test.images == X[::-1][:5]).all()
    assert list(data.load(file, **stated, split_column="none").test.names) != list(
        loaded.test.names
    )


def test_a_name_in_several_folders_is_decided_by_the_row_or_refused(tmp_path):
    pictures(tmp_path, lambda i: f"scans/site{i % 2}/{i // 2}.png")
    file = table(tmp_path / "t.csv", ("id", "label"), lambda i: (f"{i // 2}.png", name(i)))
    with pytest.raises(ValueError, match=r"may be .*site0.*site1.*Put the folder before"):
        data.load(file)
    table(file, ("id", "label", "site"), lambda i: (f"{i // 2}.png", name(i), f"site{i % 2}"))
    assert labels_by_row(data.load(file)) == list(NAMES[Y])


SIGNAL_FORMS = {
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "spaces": lambda text: text.replace(",", "  "),
    "a repeated heading": lambda text: text.replace("\nant,", f"\n{text.split()[0]}\nant,", 2),
    "units": lambda text: text.replace("\n", "\n-" + ",mV" * 23 + "\n", 1),
    "times as headings": lambda text: text.replace(",t", ",").replace("kind", "Kind"),
    "trailing separators": lambda text: text.replace("\n", ",,\n"),
    "quotes": lambda text: "".join('"' + r.replace(",", '","') + '"\n' for r in text.split()),
    "typographic minus": lambda text: text.replace("-", "\N{MINUS SIGN}"),
    "columns reversed": lambda text: "\n".join(",".join(r.split(",")[::-1]) for r in text.split()),
    "old Mac lines": lambda text: text.replace("\n", "\r"),
}


def signal_table(folder, change=str):
    heading = ("kind", *(f"t{n}" for n in range(23)))
    file = table(folder / "t.csv", heading, lambda i: (name(i), *SIGNALS[i, :, 0]))
    file.write_text(change(file.read_text()), newline="")
    return file


@pytest.mark.parametrize("form", SIGNAL_FORMS)
def test_forms_of_a_table_of_signals(tmp_path, monkeypatch, form):
    monkeypatch.setattr(tables, "_CELLS_AT_ONCE", 1)
    loaded = data.load(signal_table(tmp_path, SIGNAL_FORMS[form]))
    assert labels_by_row(loaded, SIGNALS) == list(NAMES[Y])


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("", "line 8: a value is missing"),
        ("oops", "line 8: the value 'oops' is no plain number"),
        ('"1,234"', "line 8: the value '1,234' is no plain number"),
        ("NaN", "line 8: the value 'NaN'"),
        ("1,2", "line 8: it has more than 24 cells"),
    ],
)
def test_a_bad_value_is_named_by_its_line(tmp_path, cell, message):
    old = f"\n{name(6)},{SIGNALS[6, 0, 0]!s},"
    file = signal_table(tmp_path, lambda text: text.replace(old, f"\n{name(6)},{cell},"))
    with pytest.raises(ValueError, match=message):
        data.load(file)


@pytest.mark.parametrize(("group", "point"), [(",", "."), (".", ","), ("\N{NO-BREAK SPACE}", ",")])
def test_marks_between_thousands(tmp_path, group, point):
    large = np.float32(np.round(SIGNALS * 1000) * 100 + 0.5)
    marks = str.maketrans(",.", group + point)
    rows = [[f"{value:,.1f}".translate(marks) for value in row] for row in large[..., 0]]
    file = table(tmp_path / "t.csv", None, lambda i: (name(i), *rows[i]), separator=";")
    assert labels_by_row(data.load(file), large) == list(NAMES[Y])


def test_a_row_of_totals_is_no_class(tmp_path):
    file = signal_table(tmp_path, lambda text: text + "Total" + ",1.5" * 23)
    with pytest.warns(UserWarning, match="holds totals.*line 50"):
        assert labels_by_row(data.load(file), SIGNALS) == list(NAMES[Y])


def test_a_bad_cell_among_flags_is_named(folder):
    rows = [[*np.eye(3, dtype=int)[k]] for k in Y]
    rows[7][2] = "?"
    with pytest.raises(ValueError, match="line 9: 'cow' must be 0 or 1"):
        data.load(table(folder / "t.csv", ("id", *NAMES), lambda i: (f"s{i}", *rows[i])))


def test_two_ends_that_look_alike_need_an_option(tmp_path):
    file = table(tmp_path / "t.csv", None, lambda i: (i % 2, *SIGNALS[i, :, 0], Y[i] % 2))
    with pytest.raises(ValueError, match=r"Both end columns.*first or last"):
        data.load(file)
    loaded = data.load(file, label_column="last")
    signals = np.concatenate([np.float32(np.arange(COUNT) % 2)[:, None, None], SIGNALS], axis=1)
    assert labels_by_row(loaded, signals) == list((Y % 2).astype(str))


def test_ucr_gaps_are_filled_with_a_warning(tmp_path):
    rows = SIGNALS[:, :, 0].copy()
    rows[5, 20:] = rows[5, 3] = np.nan
    table(tmp_path / "A_TRAIN.tsv", None, lambda i: (Y[i], *rows[i]), separator="\t")
    filled = SIGNALS.copy()
    filled[5, 20:], filled[5, 3] = filled[5, 19], np.float64(filled[5, [2, 4]]).mean()
    with pytest.warns(UserWarning, match=r"1 signal.* NaN"):
        assert labels_by_row(data.load(tmp_path), filled) == list(Y.astype(str))


def test_a_line_past_the_limit_is_refused(tmp_path):
    (tmp_path / "t.csv").write_text("1," * tables.MAX_LINE)
    with pytest.raises(ValueError, match="a line of over 16,777,216"):
        data.load(tmp_path / "t.csv")


def test_a_test_table_without_the_label_column_has_no_labels(folder):
    table(folder / "train.csv", ("id", "sex", "label"), lambda i: (f"s{i}", i % 2, Y[i]), range(40))
    table(folder / "test.csv", ("id", "sex"), lambda i: (f"s{i}", i % 2), range(40, COUNT))
    with pytest.warns(UserWarning, match=r"no labels.*test\.csv"):
        assert labels_by_row(data.load(folder), X[:40]) == list(Y[:40].astype(str))


def test_flags_may_be_minus_one_but_not_uncertain(folder):
    file = table(folder / "t.csv", ("id", "a", "b"), lambda i: (f"s{i}", i % 2 * 2 - 1, 1))
    assert labels_by_row(data.load(file)) == ["b", "a+b"] * (COUNT // 2)
    table(file, ("id", "a", "b"), lambda i: (f"s{i}", Y[i] - 1, 1))
    with pytest.raises(ValueError, match="must each hold 0 or 1"):
        data.load(file, label_column="a,b")


def test_two_columns_beside_signals_that_could_be_labels(tmp_path):
    heading = ("patient", *(f"s{n}" for n in range(23)), "diagnosis")
    file = table(tmp_path / "t.csv", heading, lambda i: (f"p{i // 4}", *SIGNALS[i, :, 0], name(i)))
    assert labels_by_row(loaded := data.load(file), SIGNALS) == list(NAMES[Y])
    assert set(loaded.train.groups).isdisjoint(loaded.test.groups)
    file.write_text(file.read_text().replace("patient", "ward"))
    with pytest.raises(ValueError, match="unclear which holds the labels"):
        data.load(file)


def with_minus_signs(values):
    return [f"{v:.3f}".replace("-", "\N{MINUS SIGN}") for v in values]


@pytest.mark.parametrize("heading", [("label", *(f"t{n}" for n in range(23))), None])
def test_no_column_of_values_is_lost_to_its_cells(tmp_path, heading):
    values = SIGNALS - 2000 * (np.arange(23) < 3)[:, None]
    file = table(
        tmp_path / "t.csv", heading, lambda i: (name(i), *with_minus_signs(values[i, :, 0]))
    )
    loaded = data.load(file)
    rows = [int(row[6:]) - 1 for row in loaded.train.names]
    np.testing.assert_allclose(loaded.train.images, values[rows], atol=1e-3)
    table(file, heading, lambda i: (name(i), *values[i, :9, 0], "<0.1", *values[i, 10:, 0]))
    with pytest.raises(ValueError, match=r"line \d: the value '<0.1' is no plain number"):
        data.load(file)


@pytest.mark.parametrize("title", ["label", "Diagnosis"])
def test_an_empty_label_column_is_refused(folder, title):
    file = table(folder / "t.csv", ("id", title, "ward"), lambda i: (f"s{i}", "", f"w{i % 3}"))
    with pytest.raises(ValueError, match=f"label column '{title}' .* is empty"):
        data.load(file)


def write_sheets(file, **sheets):
    with pd.ExcelWriter(file) as book:
        for title, rows in sheets.items():
            pd.DataFrame(rows).to_excel(book, sheet_name=title, header=False, index=False)
    return file


def test_a_workbook(folder):
    rows = [("My scans", None), (None, None), ("File", "Label")]
    rows += [(f"s{i}", name(i)) for i in range(COUNT)]
    file = write_sheets(folder / "labels.xlsx", Sheet1=rows)
    (folder / "~$labels.xlsx").write_text("Excel's lock")
    assert labels_by_row(data.load(file)) == labels_by_row(data.load(folder)) == list(NAMES[Y])
    write_sheets(file, Notes=[["from 2026"]], Scans=rows)
    with pytest.warns(UserWarning, match="Not used: the sheet.*'Notes'"):
        assert labels_by_row(data.load(file)) == list(NAMES[Y])
    with pytest.raises(ValueError, match="sheets 'train', 'test'"):
        data.load(write_sheets(file, train=rows, test=rows[:9]))
    file.write_text("file,label")
    with pytest.raises(ValueError, match="cannot be read"):
        data.load(file)


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("s{i}.png", "s{i}.png {name}"),
        ("s{i}.png", "s{i} {name}"),
        ("s{i}.png", "s{i}.png\t{name}"),
        ("s{i}.png", "s{i} {name} {i} 7"),
        ("scan ({i}).png", "scan ({i}).png  {name}"),
    ],
)
def test_a_list_without_a_heading(tmp_path, file, line):
    pictures(tmp_path, lambda i: f"images/{file.format(i=i)}")
    for split, rows in (("trainval", range(39)), ("test", range(39, COUNT))):
        table(
            tmp_path / f"meta/{split}.txt", None, lambda i: [line.format(i=i, name=name(i))], rows
        )
    assert labels_by_row(loaded := data.load(tmp_path)) == list(NAMES[Y])
    assert len(loaded.test) == 9
    (tmp_path / "meta/test.txt").unlink()
    assert len(data.load(tmp_path).train) == 32


@pytest.mark.parametrize(
    ("train", "test", "place"),
    [
        ("train/{}/images", "test/images", "test/test_annotations.txt"),
        ("Train/{}", "Test", "Test.csv"),
        ("{}", "{}", "test.txt"),
    ],
)
def test_a_list_for_one_split_beside_class_folders(tmp_path, train, test, place):
    pictures(tmp_path, lambda i: f"{(train if i < 39 else test).format(name(i))}/s{i}.png")
    mark = "," if place.endswith(".csv") else "\t"
    table(tmp_path / place, None, lambda i: (f"s{i}.png", name(i)), range(39, COUNT), mark)
    assert labels_by_row(loaded := data.load(tmp_path)) == list(NAMES[Y])
    assert (len(loaded.train), len(loaded.test)) == (36, 9)
    table(tmp_path / place, None, lambda i: (f"s{i}.png", Y[i]), range(39, COUNT), mark)
    with pytest.raises(ValueError, match=r"labels '0', '1', '2', but the class folders|disagree"):
        data.load(tmp_path)


def test_the_limit_of_folder_levels_is_stated(tmp_path):
    pictures(tmp_path, lambda i: f"a/b/c/d/e/f/g/s{i}.png")
    for cell in ("s{}", "s{}.png"):
        file = table(tmp_path / "t.csv", ("id", "label"), lambda i, c=cell: (c.format(i), name(i)))
        with pytest.raises(ValueError, match="at most six folder levels"):
            data.load(file)
