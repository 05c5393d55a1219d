"""A file for each signal."""

import numpy as np
import pandas as pd
import pytest
from layouts import COUNT, NAMES, SIGNALS, Y, name, table
from scipy.io import savemat, wavfile

from keras_capsules import data

PAIRS = np.concatenate([SIGNALS, SIGNALS[::-1]], axis=2) / 8
TIMES = np.arange(23) / 50


def lines(form, heading=""):
    def write(path, x):
        rows = (
            form.format(*np.tile(row, 2), t=t, k=k)
            for k, (t, row) in enumerate(zip(TIMES, x, strict=True))
        )
        path.write_text(heading + "\n".join(rows) + "\n\n")

    return write


def with_decimal_commas(write):
    return lambda path, x: write(path, x) or path.write_text(path.read_text().replace(".", ","))


WRITERS = {
    "a column": (".TXT", 1, lines("{0:.6f}")),
    "decimal commas": (".txt", 1, with_decimal_commas(lines("{0:.6f}"))),
    "a row": (".csv", 1, lambda path, x: np.savetxt(path, x.T, delimiter=",")),
    "spaces": (".txt", 2, np.savetxt),
    "times": (".csv", 2, lines("{t},{0},{1}", "Device 7\n\nTime (s),x,y\n")),
    "semicolons": (".csv", 2, with_decimal_commas(lines("{t};{0:.6f};{1:.6f}", "t;x;y\n"))),
    "an index, dates and labels": (".tsv", 1, lines("{k}\t9 May\t{0}\t1", "\tday\tmV\tlabel\n")),
    "times last": (".csv", 2, lines("{0},{1},{t}", "n,s,seconds\n")),
    "pandas": (".csv", 2, lambda path, x: pd.DataFrame(x).to_csv(path)),
    "vectors": (
        ".mat",
        2,
        lambda path, x: savemat(path, {"a": x[:, 0], "b": x[:, 1:], "t": TIMES}),
    ),
    "channels in rows": (".mat", 2, lambda path, x: savemat(path, {"val": x.T, "fs": 50})),
    "16 bits": (".wav", 2, lambda path, x: wavfile.write(path, 50, np.int16(x * 2**15))),
    "8 bits": (".wav", 1, lambda path, x: wavfile.write(path, 50, np.uint8(x * 128 + 128.5))),
}


def written(root, form, place):
    suffix, channels, write = WRITERS[form]
    for i, x in enumerate(PAIRS[..., :channels]):
        (file := root / f"{place(i)}{suffix}").parent.mkdir(parents=True, exist_ok=True)
        write(file, x)
    return root


def assert_right(loaded, form):
    splits = (loaded.train, loaded.validation, loaded.test)
    assert sum(map(len, splits)) == COUNT
    for split in splits:
        rows = [int(file.rpartition(".")[0].rpartition("r")[2]) for file in split.names]
        wanted = PAIRS[rows][..., : WRITERS[form][1]]
        np.testing.assert_allclose(split.images, wanted, atol=4e-3 if form == "8 bits" else 1e-4)
        assert list(np.array(loaded.class_names)[split.labels]) == list(NAMES[Y[rows]])


@pytest.mark.parametrize("form", WRITERS)
def test_in_class_folders(tmp_path, form):
    loaded = data.load(written(tmp_path, form, lambda i: f"{name(i)}/r{i}"))
    assert_right(loaded, form)
    if form in ("times", "semicolons", "vectors", "channels in rows", "16 bits"):
        assert loaded.reading.spacing == pytest.approx([0.02])
    file = tmp_path / loaded.test.names[0]
    (found,) = data.read_unlabelled(file, data.sample_spec_of(loaded), loaded.pixel_range)
    assert (found.values == loaded.test.images[0]).all()


@pytest.mark.parametrize("form", ["a column", "times", "vectors", "16 bits"])
def test_named_by_class_or_listed_in_a_table(tmp_path, form):
    folder = written(tmp_path / "all", form, lambda i: f"{name(i)}_r{i}")
    with pytest.raises(
        ValueError, match=r"holds 48 \.\w+ files.*no class folders.*--label-pattern"
    ):
        data.load(folder)
    assert_right(data.load(folder, label_pattern="^([a-z]+)_"), form)
    for pattern, message in (("(ant|bee)", "no class in 'cow_"), ("ant", "brackets")):
        with pytest.raises(ValueError, match=message):
            data.load(folder, label_pattern=pattern)
    table(tmp_path / "t.csv", ("id", "label"), lambda i: (f"{name(i)}_r{i}", name(i)))
    assert_right(data.load(tmp_path), form)


def test_a_few_pictures_among_the_signals_are_named_and_not_read(tmp_path):
    written(tmp_path, "a column", lambda i: f"{name(i)}/r{i}")
    (tmp_path / "ant/plot.png").touch()
    assert_right(loaded := data.load(tmp_path), "a column")
    assert "Not read as samples: 1 .png file, such as plot.png" in str(loaded)


@pytest.mark.parametrize("line", [2, 9, 24])
@pytest.mark.parametrize("cells", ["n/a,1", "1,#DIV/0!", "1,", ",1"])
def test_a_bad_cell_is_named_and_costs_no_step_or_channel(tmp_path, line, cells):
    rows = ["x,y", *(f"{a},{b}" for a, b in PAIRS[0])]
    rows[line - 1] = cells
    (tmp_path / "r.csv").write_text("\n".join(rows))
    with pytest.raises(ValueError, match=f"line {line}: "):
        data.read_image(tmp_path / "r.csv", (23, 2))


def test_a_file_whose_kind_of_sample_is_unclear_gets_a_warning(tmp_path):
    for i, x in enumerate(np.random.default_rng(0).normal(size=(12, 7, 7))):
        (tmp_path / "ab"[i % 2]).mkdir(exist_ok=True)
        np.save(tmp_path / "ab"[i % 2] / f"{i}.npy", x)
    with pytest.warns(UserWarning, match="are read as signals.*--sample-kind"):
        data.load(tmp_path)
