"""Outline lesions in breast ultrasound images, with a capsule U-Net and an ordinary one.

DATA is the set of Al-Dhabyani et al. (2020): class folders in which `x.png` has its outlines in
`x_mask.png`, `x_mask_1.png` and so on. Both networks have the same stem, levels and training. Each
tries the same learning rates, and keeps the rate and the epoch that are best on validation data.
"""

import argparse
import glob
import os
import platform
import time
from collections.abc import Iterator
from pathlib import Path

# As the commands do: TensorFlow's faster allocator and kernels, chosen before it loads.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
if platform.machine() in ("x86_64", "AMD64"):
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import quiet_start  # noqa: F401

# isort: split
import keras
import numpy as np
from keras import ops
from PIL import Image

import keras_capsules as kc
from keras_capsules import layers

Arrays = tuple[np.ndarray, np.ndarray]
Tensor = keras.KerasTensor
BATCH, TYPES, DIM = 8, 4, 8


def load(folder: Path, side: int) -> list[Arrays]:
    """The three splits' images that show a lesion. The loader keeps near copies in one split."""
    data = kc.data.load(
        folder, image_size=(side, side), channels=1, resize="stretch", test_fraction=0.2
    )

    def outline(name: str) -> np.ndarray:
        files = (folder / name).parent.glob(f"{glob.escape(Path(name).stem)}_mask*")
        masks = [Image.open(file).convert("L").resize((side, side)) for file in files]
        if not masks:
            raise SystemExit(f"{folder / name} has no mask beside it.")
        return (np.max(masks, axis=0) > 127).astype("float32")[..., None]

    splits = []
    for split in (data.train, data.validation, data.test):
        masks = np.stack([outline(name) for name in split.names])
        shown = masks.any(axis=(1, 2, 3))
        splits.append((split.images[:][shown].astype("float32"), masks[shown]))
    return splits


def rectified(x: Tensor) -> Tensor:
    """Batch normalisation and a ReLU for each channel, which for capsules is a type's dimension."""
    flat = keras.layers.Reshape((*x.shape[1:3], -1))(x)
    flat = keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.9)(flat))
    return keras.layers.Reshape(x.shape[1:])(flat)


def step(x: Tensor, strides: int = 1, up: bool = False) -> Tensor:
    """A routed layer on capsules, and an ordinary one with as many weights on a feature map."""
    size, options = 2 if up else 3, {"strides": strides, "padding": "same"}
    if len(x.shape) == 4:
        kind = keras.layers.Conv2DTranspose if up else keras.layers.Conv2D
        return rectified(kind(TYPES * DIM, size, use_bias=False, **options)(x))
    layer = (layers.ConvCapsuleTranspose if up else layers.ConvCapsule)(
        TYPES,
        DIM,
        size,
        routing_iterations=2,
        activation="e_squash",
        kernel_initializer=keras.initializers.RandomNormal(stddev=0.1),  # its children are long
        **options,
    )
    return rectified(layer(x))


def u_net(side: int, capsules: bool) -> keras.Model:
    """A stem takes the image to a quarter of its side. Three levels go down from there, and up."""
    image = keras.Input((side, side, 1), name="image")
    x = keras.layers.Rescaling(1 / 255)(image)
    for filters, strides in ((12, 2), (24, 2), (24, 1)):
        x = rectified(keras.layers.Conv2D(filters, 3, strides, "same", use_bias=False)(x))
    if capsules:
        x = layers.PrimaryCapsule(2, DIM, 1)(x)
    else:
        x = rectified(keras.layers.Conv2D(2 * DIM, 1)(x))
    fine = x
    middle = step(fine, 2)
    coarse = step(step(middle, 2))
    x = step(step(coarse, 2))
    x = step(keras.layers.Concatenate(axis=3)([step(x, 2, up=True), coarse]))
    for skipped in (middle, fine):
        x = keras.layers.Concatenate(axis=3)([step(x, 2, up=True), skipped])
    x = keras.layers.Reshape((*x.shape[1:3], -1))(x)
    x = keras.layers.Conv2D(1, 3, padding="same", activation="sigmoid")(x)
    enlarged = keras.layers.UpSampling2D(4, interpolation="bilinear", name="mask")(x)
    return keras.Model(image, enlarged)


def dice(masks: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Of each image."""
    both, sizes = (ops.sum(x, axis=(1, 2, 3)) for x in (masks * found, masks + found))
    return 2 * both / (sizes + 1e-6)


def loss(masks: np.ndarray, found: np.ndarray) -> np.ndarray:
    return 1 - dice(masks, found) + ops.mean(keras.losses.binary_crossentropy(masks, found), (1, 2))


def hard_dice(masks: np.ndarray, found: np.ndarray) -> np.ndarray:
    return dice(masks, ops.cast(found > 0.5, "float32"))


def moved(train: Arrays, seed: int) -> Iterator[Arrays]:
    """Batches without end, in which each image and its mask are shifted and mirrored alike."""
    pairs, rng = np.concatenate(train, axis=-1), np.random.default_rng(seed)
    side = pairs.shape[1]

    def move(pair: np.ndarray) -> np.ndarray:
        shifts = rng.integers(-side // 8, side // 8 + 1, 2)
        rows, columns = ((np.arange(side) + shift).clip(0, side - 1) for shift in shifts)
        return pair[rows][:, columns[:: rng.choice([1, -1])]]

    while True:
        batch = np.stack([move(pair) for pair in pairs[rng.integers(len(pairs), size=BATCH)]])
        yield batch[..., :1], batch[..., 1:]


def trained(
    capsules: bool, rate: float, splits: list[Arrays], args: argparse.Namespace
) -> tuple[float, keras.Model]:
    keras.utils.set_random_seed(args.seed)
    model, batches = u_net(args.side, capsules), max(len(splits[0][0]) // BATCH, 1)
    steps = args.epochs * batches
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps, warmup_target=rate, warmup_steps=steps // 20 + 1
    )
    model.compile(keras.optimizers.Adam(schedule), loss, metrics=[hard_dice])
    best = keras.callbacks.EarlyStopping(
        "val_hard_dice", patience=args.epochs, mode="max", restore_best_weights=True
    )
    started = time.monotonic()
    model.fit(
        moved(splits[0], args.seed),
        steps_per_epoch=batches,
        epochs=args.epochs,
        shuffle=False,
        validation_data=splits[1],
        callbacks=[best],
        verbose=args.verbose,
    )
    print(
        f"  rate {rate:g}: validation Dice {best.best:.3f} in {time.monotonic() - started:.0f} s",
        flush=True,
    )
    return best.best, model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--side", type=int, default=128, help="a multiple of 32")
    parser.add_argument("--epochs", type=int, default=70)
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-3, 1e-2])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", type=int, default=0, help="as in `fit`")
    parser.add_argument("--output", type=Path, default=Path("runs/segmentation.tflite"))
    args = parser.parse_args()
    if args.output.exists():
        parser.error(f"{args.output} exists. Choose another --output.")
    splits = load(args.data, args.side)
    print("Images for training, validation and testing:", *(len(x) for x, _ in splits))
    for name, capsules in (("Ordinary U-Net", False), ("Capsule U-Net", True)):
        print(name, flush=True)
        _, model = max(
            (trained(capsules, rate, splits, args) for rate in args.rates), key=lambda x: x[0]
        )
        each = ops.convert_to_numpy(hard_dice(splits[2][1], model.predict(splits[2][0], verbose=0)))
        error = each.std() / len(each) ** 0.5
        print(f"  test Dice {each.mean():.3f} ± {error:.3f}, {model.count_params():,} weights")
    kc.export_tflite(model, args.output, example=splits[1][0])


if __name__ == "__main__":
    main()
