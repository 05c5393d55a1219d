"""Attack two trained models with small changes to their test images, and compare what is left.

    python examples/attacks.py runs/matrix runs/cnn --data DATA

A model can seem robust only because its gradients vanish. So the script also counts those, attacks
a loss without a flat part, transfers attacks from the other model, and searches without gradients.
"""

import argparse
import os
import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

# As the commands do: TensorFlow's faster allocator and kernels, chosen before it loads.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
if platform.machine() in ("x86_64", "AMD64"):
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import quiet_start  # noqa: F401

# isort: split

import keras
import numpy as np
import tensorflow as tf
from experiment import Results, accuracy, load

import keras_capsules as kc

BATCH = 64
Objective = Callable[[Any, Any], Any]  # from labels and scores to what an attack raises

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("runs", nargs=2, help="run folders or model files, for pixels in 0..255")
parser.add_argument("--data", default="smallnorb")
parser.add_argument("--images", type=int, default=512, help="drawn from the test split")
parser.add_argument("--epsilons", type=float, nargs="+", default=[1, 2, 8], help="grey levels")
parser.add_argument("--steps", type=int, default=10, help="of the iterated attack")
parser.add_argument("--queries", type=int, default=50, help="of the search without gradients")
parser.add_argument("--output", type=Path, default=Path("runs/attacks.json"))


def gap(labels: Any, scores: Any) -> Any:
    """The best wrong score over the right one, as a logarithm, which a softmax does not flatten."""
    logs, right = tf.math.log(scores + 1e-30), tf.one_hot(labels, scores.shape[1])
    return tf.reduce_max(logs - 1e9 * right, 1) - tf.reduce_sum(logs * right, 1)


def training_loss(model: Any) -> Objective:
    """The loss with which the commands end a model's training. It is flat past its margin."""
    if isinstance(model, kc.MatrixCapsNet):
        return kc.losses.SpreadLoss(margin=model.margin_end)
    if isinstance(model, kc.CapsuleClassifier):
        return model.default_loss()
    return keras.losses.SparseCategoricalCrossentropy()


def gradients(model: Any, objective: Objective, images: np.ndarray, labels: np.ndarray) -> Any:
    parts = []
    for start in range(0, len(images), BATCH):
        x = tf.constant(images[start : start + BATCH], "float32")
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = objective(tf.constant(labels[start : start + BATCH]), model(x))
        parts.append(tape.gradient(value, x))
    return np.concatenate(parts)


def sign_attack(
    model: Any, objective: Objective, images: Any, labels: Any, epsilon: float, steps: int
) -> np.ndarray:
    """Change each pixel by at most `epsilon`. One step is FGSM, and more are its iterated form."""
    low, high = np.clip(images - epsilon, 0, 255), np.clip(images + epsilon, 0, 255)
    size = min(2.5 / steps, 1) * epsilon  # enough to cross the allowed range
    for _ in range(steps):
        signs = np.sign(gradients(model, objective, images, labels))
        images = np.clip(images + size * signs, low, high)
    return images


def random_search(model: Any, images: Any, labels: Any, epsilon: float, queries: int) -> np.ndarray:
    """Move random squares by `epsilon`, and keep each move that harms. This needs no gradient."""
    rng, best = np.random.default_rng(0), images.copy()
    count, height, width, channels = images.shape
    side = max(min(height, width) // 4, 1)
    harm = np.asarray(gap(labels, model.predict(best, BATCH, verbose=0)))
    for _ in range(queries):
        top, left, trial = *rng.integers((height - side + 1, width - side + 1)), best.copy()
        square = np.s_[:, top : top + side, left : left + side]
        change = rng.choice([-epsilon, epsilon], (count, 1, 1, channels))
        trial[square] = np.clip(images[square] + change, 0, 255)
        new = np.asarray(gap(labels, model.predict(trial, BATCH, verbose=0)))
        best[new > harm], harm = trial[new > harm], np.maximum(new, harm)
    return best


def measure(models: list[Any], x: Any, y: Any, epsilon: float, args: Any) -> dict[str, Any]:
    """Return each model's accuracy under each attack."""
    table: dict[str, Any] = {}
    iterated = [sign_attack(model, gap, x, y, epsilon, args.steps) for model in models]
    for model, own, other in zip(models, iterated, iterated[::-1], strict=True):
        attacked = {
            "FGSM on the training loss": sign_attack(model, training_loss(model), x, y, epsilon, 1),
            "FGSM": sign_attack(model, gap, x, y, epsilon, 1),
            "iterated": own,
            "iterated on the other model": other,
            "random search": random_search(model, x, y, epsilon, args.queries),
        }
        for name, images in attacked.items():
            table.setdefault(name, []).append(accuracy(model, images, y))
    return table


def share_without_gradient(model: Any, objective: Objective, x: Any, y: Any) -> float:
    return float((gradients(model, objective, x, y) == 0).all(axis=(1, 2, 3)).mean())


def unattacked(models: list[Any], x: Any, y: Any) -> dict[str, Any]:
    return {
        "accuracy": [accuracy(model, x, y) for model in models],
        "no gradient of the training loss": [
            share_without_gradient(m, training_loss(m), x, y) for m in models
        ],
        "no gradient of the gap": [share_without_gradient(m, gap, x, y) for m in models],
    }


def main() -> None:
    args = parser.parse_args()
    results, test = Results(args), load(args.data).test
    models = [kc.load_model(run) for run in args.runs]
    rows = np.sort(np.random.default_rng(0).permutation(len(test))[: args.images])
    x, y = np.asarray(test.images[rows], "float32"), test.labels[rows]
    jobs = {"no attack": partial(unattacked, models, x, y)}
    jobs |= {f"epsilon {e:g}": partial(measure, models, x, y, e, args) for e in args.epsilons}
    for title, job in jobs.items():
        for name, shares in results.row(title, job).items():
            if name != "seconds":
                print(f"{title}, {name}: {shares[0]:.1%} and {shares[1]:.1%}", flush=True)


if __name__ == "__main__":
    main()
