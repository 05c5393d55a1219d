"""Kill a run at ten random moments, resume it each time, and compare it with an unbroken one."""

import csv
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path

COMMAND = "keras-capsules train --limit 1000 --epochs 20 --checkpoint-minutes 0.02"
rng = random.Random(0)


def command(folder: Path) -> list[str]:
    resume = ["--resume"] if (folder / "run.json").exists() else []
    return [*COMMAND.split(), "--output-dir", str(folder), *resume]


with tempfile.TemporaryDirectory() as scratch:
    for name, kills in (("unbroken", 0), ("killed", 10)):
        folder = Path(scratch, name)
        for kill in range(kills):
            with subprocess.Popen(command(folder), stdout=subprocess.PIPE, text=True) as process:
                if kill % 5:  # the other kills fall in the start-up
                    print(next(x for x in process.stdout if "parameters" in x).split(", ")[2])
                    checkpoint, since = folder / "checkpoint.keras", time.time()
                    while process.poll() is None and not (
                        checkpoint.exists() and checkpoint.stat().st_mtime > since
                    ):
                        time.sleep(0.05)
                time.sleep(rng.uniform(0, 8 if kill % 5 else 10))
                process.kill()
        subprocess.run(command(folder), check=True, stdout=subprocess.DEVNULL)
        epochs = [row["epoch"] for row in csv.DictReader((folder / "history.csv").open())]
        accuracy = json.loads((folder / "results.json").read_text())["test_accuracy"]
        print(f"{name}: epochs {' '.join(epochs)}, test accuracy {accuracy:.2%}", flush=True)
