"""How long the README's first command takes, and how much of that is training.

    python benchmarks/first_run.py [--against COMMIT] [--seeds N]

The commands take turns. An epoch's time includes its validation and its checkpoint, and is set
beside an epoch of bare `fit` on the same pixels as arrays, without augmentation.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BARE = """
import _keras_capsules_cli
_keras_capsules_cli._set_environment("train")
import keras_capsules as kc
train = kc.data.load().train
model = kc.STMCapsNet(train.images.shape[1:], 10, stem="whitened", sharpness=1.0)
model.compile(muon=True)
model.fit(train.images[:], train.labels, batch_size=64, epochs=6, verbose=2)
"""


def timed(folder: Path, *arguments: object) -> dict[str, float]:
    """Seconds for the parts of a Python process that prints a line after each epoch."""
    started, command = time.perf_counter(), [sys.executable, "-u", *map(str, arguments)]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        ends = [time.perf_counter() for line in process.stdout or () if " loss" in line]
    if process.returncode:
        raise SystemExit(f"The command in {folder} failed.")
    stopped = time.perf_counter()
    return {
        "all": stopped - started,
        "to the first epoch's end": ends[0] - started,
        "a later epoch": (ends[-1] - ends[0]) / (len(ends) - 1),
        "scoring and export": stopped - ends[-1],
    }


def first_command(code: Path, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as run:
        parts = timed(
            code, "-m", "_keras_capsules_cli", "train", "--seed", seed, "--output-dir", run
        )
        results = json.loads(Path(run, "results.json").read_text())
    return {**parts, "test accuracy, %": 100 * results["test_accuracy"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--against", metavar="COMMIT", help="of this checkout's history")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as earlier:
        versions = {"This checkout": ROOT}
        if args.against:
            archive = subprocess.check_output(["git", "archive", args.against], cwd=ROOT)
            subprocess.run(["tar", "x"], input=archive, cwd=earlier, check=True)
            versions[args.against] = Path(earlier)
        runs = [
            {name: first_command(code, seed) for name, code in versions.items()}
            for seed in range(args.seeds)
        ]
    for name in versions:
        for part in runs[0][name]:
            values = [run[name][part] for run in runs]
            each = ", ".join(f"{value:.1f}" for value in values)
            print(f"{name}, {part}: {statistics.mean(values):.2f} ({each})")
    bare = timed(ROOT, "-c", BARE)["a later epoch"]
    own = statistics.mean(run["This checkout"]["a later epoch"] for run in runs)
    print(f"An epoch of bare fit: {bare:.2f}. A run has {bare / own:.2f} of its speed.")


if __name__ == "__main__":
    main()
