"""Tell good film reviews from bad ones, with capsules and with pooling on the same GRU.

DATA is a folder with `rt-polarity.neg` and `rt-polarity.pos` (Pang and Lee, 2005), which hold a
sentence on each line. Each model tries the same learning rates, and keeps the rate and the epoch
that are best on validation data.
"""

import argparse
import collections
import json
import os
import platform
import re
import warnings
from pathlib import Path

# As the commands do: TensorFlow's faster allocator and kernels, chosen before it loads.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
if platform.machine() in ("x86_64", "AMD64"):
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import quiet_start  # noqa: F401

# isort: split
import keras
import numpy as np

import keras_capsules as kc
from keras_capsules import layers

Arrays = tuple[np.ndarray, np.ndarray]
LENGTH, UNKNOWN = 48, 1  # 0 is padding


def load(folder: Path) -> tuple[list[Arrays], list[str]]:
    """Splits of 70%, 10% and 20%, and the words that the first has at least twice."""
    labelled = {
        tuple(re.findall(r"[\w']+|[!?]", line.lower())): label
        for label, ending in enumerate(("neg", "pos"))
        for line in (folder / f"rt-polarity.{ending}").read_text("latin-1").split("\n")
    }
    sentences = [words for words in labelled if words]  # each once, so none is in two splits
    order = np.random.default_rng(0).permutation(len(sentences))
    parts = np.split(order, [len(order) * 7 // 10, len(order) * 8 // 10])
    counts = collections.Counter(word for row in parts[0] for word in sentences[row])
    vocabulary = ["", "?unknown", *(word for word, count in counts.most_common() if count > 1)]
    numbers = {word: number for number, word in enumerate(vocabulary)}
    tokens = [[numbers.get(word, UNKNOWN) for word in words] for words in sentences]
    x = keras.utils.pad_sequences(tokens, LENGTH, padding="post", truncating="post")
    y = np.array([labelled[words] for words in sentences])
    return [(x[rows], y[rows]) for rows in parts], vocabulary


def classifier(words: int, capsules: bool, rate: float) -> keras.Model:
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    x = keras.layers.Embedding(words, 64, mask_zero=True)(tokens)
    x = keras.layers.Dropout(0.5, noise_shape=(None, None, 1))(x)  # of whole words
    reader = keras.layers.Bidirectional(keras.layers.GRU(32, return_sequences=True))
    reader.supports_masking = True  # or Keras drops the mask here
    x = reader(x)
    if capsules:
        x = layers.SharedCapsule(2, 16, num_shared_matrices=1)(x)
        scores, loss = layers.CapsuleLength(name="scores")(x), kc.losses.MarginLoss()
    else:
        x = keras.layers.GlobalAveragePooling1D()(x)
        scores = keras.layers.Dense(2, "softmax", name="scores")(x)
        loss = "sparse_categorical_crossentropy"
    model = keras.Model(tokens, scores)
    model.compile(keras.optimizers.Adam(rate), loss, metrics=[kc.metrics.CapsuleAccuracy()])
    return model


def trained(model: keras.Model, splits: list[Arrays], epochs: int) -> tuple[float, keras.Model]:
    best = keras.callbacks.EarlyStopping("val_accuracy", patience=2, restore_best_weights=True)
    model.fit(*splits[0], 64, epochs, 0, [best], validation_data=splits[1])
    return best.best, model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--epochs", type=int, default=8, help="at most")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("runs/text.tflite"))
    args = parser.parse_args()
    if args.output.exists():
        parser.error(f"{args.output} exists. Choose another --output.")
    warnings.filterwarnings("ignore", ".*does not support masking")  # of the GRUs within the reader
    splits, vocabulary = load(args.data)
    print("Sentences for training, validation and testing:", *(len(y) for _, y in splits))
    for name, capsules in (("Pooled", False), ("Capsules", True)):
        found = []
        for seed in range(args.seeds):
            keras.utils.set_random_seed(seed)
            models = (classifier(len(vocabulary), capsules, rate) for rate in args.rates)
            validated, model = max(
                (trained(x, splits, args.epochs) for x in models), key=lambda x: x[0]
            )
            found.append((validated, model.evaluate(*splits[2], 256, verbose=0)[1]))
        (validated, tested), spread = np.mean(found, axis=0), np.std(found, axis=0)[1]
        print(
            f"{name}: validation {validated:.1%}, test {tested:.1%} ± {100 * spread:.1f}, "
            f"{model.count_params():,} weights",
            flush=True,
        )
    kc.export_tflite(model, args.output, example=splits[1][0])
    args.output.with_suffix(".words.json").write_text(json.dumps(vocabulary))


if __name__ == "__main__":
    main()
