"""Check every model on this machine's device, and print a table for a bug report.

    KERAS_BACKEND=jax python benchmarks/device_check.py

For each precision, it compares scores and gradients with those of the plain forms in float32 on
the CPU, trains on the shipped sample until the model learns, and times it beside the textbook form.
Each row has its own process. They prepare together, and are timed one at a time.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import numpy as np

MODELS = (
    "capsnet",
    "stm",
    "whitened",
    "matrix",
    "efficient",
    "inverted",
    "variational",
    "equivariant",
    "deepcaps",
    "transposed",
    "cnn",
    "equivariant-cnn",
)
WITH_TEXTBOOK = ("capsnet", "stm", "matrix")
TOLERANCES = {  # for the scores and for the gradients
    "float32": (1e-4, 1e-2),
    "tensorfloat32": (2e-2, 0.2),  # float32 as the backend leaves it on a card
    "mixed_float16": (2e-2, 0.2),
    "mixed_bfloat16": (0.1, 0.5),
}
LEARNT = 0.5  # chance is 0.1
CPU_ONLY = {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu", "KERAS_TORCH_DEVICE": "cpu"}
SHARING = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
COLUMNS = (
    *("Model", "Precision", "Score error", "Gradient error", "Steps to learn"),
    *("Training, images/s", "Inference, images/s", "Peak GB", "Verdict"),
)

_subject: Any = None  # in a worker


def _call(setup: tuple[Any, ...], environment: dict[str, str], method: str, *arguments: Any) -> Any:
    global _subject
    os.environ.update(environment)
    import device_steps

    if method == "about":
        return device_steps.about()
    _subject = _subject or device_steps.Subject(*setup)
    return getattr(_subject, method)(*arguments)


class Worker(ProcessPoolExecutor):
    def __init__(self, *setup: Any, environment: dict[str, str] | None = None) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.setup = setup, environment or {}

    def ask(self, method: str, *arguments: Any) -> Future[Any]:
        return self.submit(_call, *self.setup, method, *arguments)


def errors(found: Any, expected: Any) -> tuple[float, float]:
    """The largest error in a score, and the relative error of the worst weight's gradient.

    A gradient that is all but zero is measured against a hundredth of the whole.
    """
    scores = np.abs(found[0] - expected[0]).max() / np.abs(expected[0]).max()
    norms = np.array([np.linalg.norm(gradient) for gradient in expected[1]])
    gaps = [np.linalg.norm(a - b) for a, b in zip(found[1], expected[1], strict=True)]
    return float(scores), float(np.max(gaps / np.maximum(norms, np.linalg.norm(norms) / 100)))


def verdict(precision: str, found: tuple[float, float], steps: int | None) -> str:
    parts = zip(("scores differ", "gradients differ"), found, TOLERANCES[precision], strict=True)
    faults = [words for words, error, allowed in parts if not error <= allowed]
    faults += [] if steps else ["does not learn"]
    return f"FAILED: {', '.join(faults)}" if faults else "ok"


def speed_cells(own: tuple[float, ...], baseline: tuple[float, ...] | None) -> list[str]:
    ratios = [f" ({own[k] / baseline[k]:.1f}x)" if baseline else "" for k in (0, 1)]
    return [f"{own[0]:,.0f}{ratios[0]}", f"{own[1]:,.0f}{ratios[1]}", f"{own[2] / 1e9:.2f}"]


def crashed(name: str, precision: str, error: Exception) -> list[str]:
    print(f"{name}, {precision}: {error.__cause__ or error}", file=sys.stderr)
    return [name, precision, *[""] * 6, f"FAILED: {type(error).__name__}"]


def check(name: str, precisions: list[str], small: bool, seconds: float) -> Iterator[list[str]]:
    with contextlib.ExitStack() as stack:
        reference, textbook = (
            stack.enter_context(Worker(name, "float32", form, small, environment=environment))
            for form, environment in (("plain", CPU_ONLY), ("textbook", None))
        )
        workers = {p: stack.enter_context(Worker(name, p, "library", small)) for p in precisions}
        jobs = [worker.ask("weights") for worker in workers.values()]
        jobs += [textbook.ask("warm_up")] if name in WITH_TEXTBOOK else []
        weights = reference.ask("weights").result()
        firsts = {p: worker.ask("first_step", weights) for p, worker in workers.items()}
        learning = {p: worker.ask("learn", LEARNT) for p, worker in workers.items()}
        expected = reference.ask("first_step", weights).result()
        reference.shutdown()
        for job in (*jobs, *learning.values()):
            job.exception()  # waits

        baseline = None
        if name in WITH_TEXTBOOK:
            try:
                baseline = textbook.ask("speed", seconds).result()
                yield [name, "textbook", "", "", "", *speed_cells(baseline, None), "ok"]
            except Exception as error:
                yield crashed(name, "textbook", error)
        for precision, worker in workers.items():
            try:
                found = errors(firsts[precision].result(), expected)
                steps, speed = learning[precision].result(), worker.ask("speed", seconds).result()
            except Exception as error:
                yield crashed(name, precision, error)
                continue
            cells = [f"{found[0]:.0e}", f"{found[1]:.0e}", str(steps or "")]
            outcome = verdict(precision, found, steps)
            yield [name, precision, *cells, *speed_cells(speed, baseline), outcome]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--precisions", nargs="+", choices=list(TOLERANCES))
    parser.add_argument("--quick", action="store_true", help="a small STM-CapsNet in float32")
    args, started = parser.parse_args(), time.monotonic()
    os.environ.update({**SHARING, "TF_CPP_MIN_LOG_LEVEL": "3", **os.environ})
    with Worker() as worker:
        about, accelerated = worker.ask("about").result()
    small = args.quick or not accelerated
    usual = [p for p in TOLERANCES if accelerated or p != "tensorfloat32"]
    precisions = args.precisions or (["float32"] if args.quick else usual)

    print(f"{about}; {'small' if small else 'full'} sizes\n")
    print(f"| {' | '.join(COLUMNS)} |\n|{' --- |' * len(COLUMNS)}", flush=True)
    failures = 0
    for name in args.models or (["stm"] if args.quick else MODELS):
        for row in check(name, precisions, small, 0.1 if args.quick else 1.0):
            print(f"| {' | '.join(row)} |", flush=True)
            failures += row[-1] != "ok"
    outcome = f"{failures} row(s) failed" if failures else "All passed"
    print(f"\n{outcome}, in {time.monotonic() - started:.0f} s.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
