"""Time the library beside the textbook baseline, on whatever device TensorFlow finds.

    python benchmarks/speed.py [GROUP ...] [--rounds N] [--against COMMIT]

Each contender lives in its own process, so that its peak memory is its own. They inherit the
same environment, and take turns while the others sleep. Times are medians over the rounds.
With --against, each of the library's contenders meets its own code from that commit instead.
The group `peer` needs PyTorch, and runs only if it is named.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from hardware import peak_bytes

Work = tuple[Callable[[], Any], int]  # something to time, and the images it handles
RNG = np.random.default_rng(0)


def model(name: str) -> Any:
    import textbook

    import keras_capsules as kc

    small: dict[str, Any] = {"conv_filters": 64, "capsule_types": (8, 16, 16)}
    builders: dict[str, Callable[[], Any]] = {
        "textbook": textbook.CapsNet,
        "textbook matrix": lambda: textbook.MatrixCapsNet(64, (8, 16, 16), 5),
        "capsnet": lambda: kc.CapsNet((28, 28, 1), 10),
        "stm": lambda: kc.STMCapsNet((28, 28, 1), 10),
        "compact": lambda: kc.STMCapsNet((32, 32, 3), 10, stem="compact"),
        "matrix": lambda: kc.MatrixCapsNet((32, 32, 2), 5, **small),
        "full matrix": lambda: kc.MatrixCapsNet((32, 32, 2), 5),
    }
    network = builders[name]()
    if "textbook" in name:
        loss = textbook.spread_loss if "matrix" in name else textbook.margin_loss
        network.compile("adam", loss, metrics=["accuracy"])
    else:
        network.compile(muon=False)  # Adam, as for the textbook model
    return network


def images(name: str, count: int) -> np.ndarray:
    shape = (32, 32, 2) if "matrix" in name else (32, 32, 3) if name == "compact" else (28, 28, 1)
    return RNG.integers(256, size=(count, *shape)).astype("float32")


def batches(arrays: Any, batch: int) -> Any:
    """Without tf.data's autotuner, whose shutdown can at random take as long as the work."""
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    return tf.data.Dataset.from_tensor_slices(arrays).batch(batch).with_options(options)


def fit(name: str, batch: int, steps: int) -> Work:
    network, x = model(name), images(name, batch * steps)
    classes = 5 if "matrix" in name else 10
    y = np.eye(classes, dtype="float32")[RNG.integers(classes, size=len(x))]
    inputs = (x, y) if name == "textbook" else x
    return partial(network.fit, batches((inputs, y), batch), shuffle=False, verbose=0), len(x)


def peer(batch: int, steps: int) -> Work:
    import torch
    import torch_peer

    network = torch_peer.STMCapsNet(model("compact").get_layer("class_capsules").regions)
    x = torch.tensor(images("compact", batch * steps)).unflatten(0, (steps, batch))
    optimizer, y = torch.optim.Adam(network.parameters()), torch.randint(10, (steps, batch))
    return partial(torch_peer.train, network, optimizer, x, y), batch * steps


def predict(name: str, batch: int, steps: int) -> Work:
    x = images(name, batch * steps)
    return partial(model(name).predict, batches(x, batch), verbose=0), len(x)


def from_archive(archive: str, make: Callable[..., Work]) -> Work:
    """`make()` on the library in a zip file, in a process that has not yet imported the library."""
    sys.path.insert(0, archive)
    work = make()
    if not sys.modules["keras_capsules"].__file__.startswith(archive):
        raise RuntimeError(f"The present library was imported in place of the one in {archive}.")
    return work


def without_kernels(make: Callable[..., Work], *arguments: Any) -> Work:
    """With the ordinary ops that run under XLA and on other backends."""
    from keras_capsules.kernels import _bridge

    _bridge.on_cpu = lambda: False
    return make(*arguments)


def routing(kind: str, types: int = 32, classes: int = 10, passes: int = 10) -> Work:
    """Forward and backward passes of one layer, at batch 128."""
    import tensorflow as tf
    import textbook

    from keras_capsules import layers

    x = tf.random.normal((128, 6, 6, types, 8), stddev=0.2)
    layer: Any = (layers.DenseCapsule if "dense" in kind else layers.SharedCapsule)(classes, 16)
    if kind == "conv":
        layer = layers.ConvCapsule(classes, 8, 3)
    elif kind == "em":
        x, layer = tf.random.uniform((128, 6, 6, types, 17)), layers.ClassMatrixCapsule(classes)
    layer.build(x.shape)
    if "textbook" in kind:
        matrix_of = None if "dense" in kind else np.repeat(layer.regions.ravel(), types)
        layer, x = textbook.Routing(classes, 16, matrix_of), tf.reshape(x, (128, -1, 8))

    @tf.function
    def step(x: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.nn.l2_loss(layer(x, training=True))
        return [tf.convert_to_tensor(g) for g in tape.gradient(loss, [x, layer.kernel.value])]

    return lambda: [step(x)[1].numpy() for _ in range(passes)], passes * 128


def matmul() -> Work:
    """Counted so that an "image" is a GFLOP."""
    import tensorflow as tf

    a = tf.random.normal((3969, 3969))
    return lambda: tf.matmul(a, a)[0, 0].numpy(), round(2 * 3969**3 / 1e9)


def scaling(kind: str) -> dict[str, Callable[[], Work]]:
    return {
        f"{kind}: 1,152 children, 10 classes": partial(routing, kind),
        "ten times the children": partial(routing, kind, types=320, passes=1),
        "ten times the classes": partial(routing, kind, classes=100, passes=1),
    }


# In each group, the others are compared with the first.
GROUPS: dict[str, dict[str, Callable[[], Work]]] = {
    "train": {n: partial(fit, n, 128, 4) for n in ("textbook", "capsnet", "stm")},
    "predict": {n: partial(predict, n, 128, 8) for n in ("textbook", "capsnet", "stm")},
    "latency": {n: partial(predict, n, 1, 60) for n in ("textbook", "capsnet", "stm")},
    "shared": {n: partial(routing, n) for n in ("textbook shared", "shared")},
    "dense": {n: partial(routing, n) for n in ("textbook dense", "dense")},
    "conv": {"ours": partial(routing, "conv", 8, 8)},
    "compact": {"ours": partial(fit, "compact", 64, 30)},
    "peer": {"PyTorch": partial(peer, 64, 8), "ours": partial(fit, "compact", 64, 30)},
    "compact-predict": {"ours": partial(predict, "compact", 64, 30)},
    "compact-latency": {"ours": partial(predict, "compact", 1, 100)},
    "matrix": {
        "textbook": partial(fit, "textbook matrix", 32, 2),
        "ours": partial(fit, "matrix", 32, 12),
    },
    "matrix-predict": {"ours": partial(predict, "matrix", 32, 8)},
    "matrix-latency": {"ours": partial(predict, "matrix", 1, 60)},
    "full-matrix": {
        "ours": partial(fit, "full matrix", 64, 2),
        "ordinary ops": partial(without_kernels, fit, "full matrix", 64, 1),
    },
    "shared-scaling": scaling("shared"),
    "dense-scaling": scaling("dense"),
    "em-scaling": scaling("em"),
    "matmul": {"GFLOP a second": matmul},
}


def contender(make: Callable[[], Work], pipe: Any) -> None:
    work, count = make()
    while pipe.recv():
        work()  # untimed: to trace, and to win back the memory and caches lost while asleep
        start = time.perf_counter()
        work()
        pipe.send((count / (time.perf_counter() - start), peak_bytes()))


def run_group(group: str, contenders: dict[str, Callable[[], Work]], rounds: int) -> None:
    context = multiprocessing.get_context("spawn")
    pipes, processes = {}, []
    for name, make in contenders.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=contender, args=(make, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
    results: dict[str, list[tuple[float, int]]] = {name: [] for name in pipes}
    for _ in range(rounds):
        for name, pipe in pipes.items():
            pipe.send(True)
            results[name].append(pipe.recv())
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(False)
        process.join()

    rates = {name: [rate for rate, _ in rows] for name, rows in results.items()}
    for name, own in rates.items():
        ratios = np.divide(own, next(iter(rates.values())))
        print(
            f"| {group} | {name} | {statistics.median(own):.0f} | {np.median(ratios):.2f} "
            f"({ratios.min():.2f} to {ratios.max():.2f}) | {results[name][-1][1] / 1e9:.2f} |",
            flush=True,
        )


def run_against(commit: str, groups: list[str], rounds: int) -> None:
    # The archive outlives the contenders, because the library imports some modules on first use.
    with tempfile.TemporaryDirectory() as folder:
        archive = str(Path(folder, "library.zip"))
        command = ["git", "archive", "--output", archive, commit, "keras_capsules"]
        subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)
        for group in groups:
            for name, make in GROUPS[group].items():
                if not name.startswith(("textbook", "PyTorch", "ordinary ops", "GFLOP")):
                    pair = {commit: partial(from_archive, archive, make), name: make}
                    run_group(group, pair, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", metavar="COMMIT", help="of this checkout's history")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"unknown group: {', '.join(unknown)}")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # the contenders share one GPU
    print("| Group | Contender | Images a second | Ratio (range) | Peak GB |")
    print("| --- | --- | --- | --- | --- |")
    groups = args.groups or [name for name in GROUPS if name != "peer"]
    if args.against is not None:
        run_against(args.against, groups, args.rounds)
        return
    for group in groups:
        run_group(group, GROUPS[group], args.rounds)


if __name__ == "__main__":
    main()
