"""Time and memory of `data.load` for each layout, at a usual size and at ten times that."""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from hardware import peak_bytes
from PIL import Image


def images(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(count, 28, 28), dtype="uint8")


def folders(root: Path, count: int) -> None:
    for i, image in enumerate(images(count)):
        (root / f"class{i % 10}").mkdir(exist_ok=True)
        Image.fromarray(image).save(root / f"class{i % 10}/s{i}.png")


def file_table(root: Path, count: int) -> None:
    (root / "scans").mkdir()
    folders(root / "scans", count)
    rows = (f"S{i},{i % 7},p{i // 5}\n" for i in range(count))
    (root / "labels.csv").write_text("id,label,patient\n" + "".join(rows))


def value_table(root: Path, count: int) -> None:
    rows = np.column_stack([np.arange(count) % 10, images(count).reshape(count, -1)])
    np.savetxt(root / "pixels.csv", rows, "%d", ",")


def npy(root: Path, count: int) -> None:
    np.save(root / "x.npy", np.random.default_rng(0).standard_normal((count, 1000, 6), "float32"))
    np.save(root / "y.npy", np.arange(count) % 10)


CASES = {
    "Class folders, 28 px": (folders, {}),
    "Table of nested files, with groups": (file_table, {"group_column": "patient"}),
    "Table of 784 pixels": (value_table, {}),
    "`.npy` of 1,000 steps and 6 channels": (npy, {}),
}


def measure(root: Path, options: dict[str, str]) -> str:
    from keras_capsules import data

    before, started = peak_bytes(), time.perf_counter()
    data.load(root, **options)
    return f"{time.perf_counter() - started:.1f} s, {(peak_bytes() - before) / 1e6:.0f} MB"


def apart(function: Callable[..., str | None], *arguments: object) -> str | None:
    """In a new process, so that each peak is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000)
    counts = [parser.parse_args().count * factor for factor in (1, 10)]
    print(f"| Layout | {counts[0]:,} samples | {counts[1]:,} samples |\n| --- | --- | --- |")
    for name, (write, options) in CASES.items():
        cells = []
        for count in counts:
            with tempfile.TemporaryDirectory() as root:
                apart(write, Path(root), count)
                cells.append(apart(measure, Path(root), options))
        print(f"| {name} | {cells[0]} | {cells[1]} |", flush=True)


if __name__ == "__main__":
    main()
