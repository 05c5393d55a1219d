"""Training speed from a folder of images, beside `model.fit` on the same pixels as arrays."""

import argparse
import resource
import statistics
import time

import keras
import numpy as np

import keras_capsules as kc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("--steps", type=int, default=40, help="in each of the alternating rounds")
parser.add_argument("--rounds", type=int, default=5)
args = parser.parse_args()

started = time.perf_counter()
data = kc.data.load(args.data)
print(f"{len(data.train):,} training images, loaded in {time.perf_counter() - started:.0f} s")
model = kc.STMCapsNet(data.image_shape, len(data.class_names), stem="compact")
model.compile()
some = np.arange(64 * args.steps)
inputs = {
    "arrays": {"x": data.train.images[some], "y": data.train.labels[some], "batch_size": 64},
    "folder": {"x": data.train.dataset(shuffle=True, augment=["shift"]).take(args.steps)},
}


class Clock(keras.callbacks.Callback):
    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        stamps.append(time.perf_counter())


rates: dict[str, list[float]] = {name: [] for name in inputs}
for _ in range(args.rounds):
    for name, given in inputs.items():
        stamps: list[float] = []
        model.fit(**given, shuffle=name == "arrays", callbacks=[Clock()], verbose=0)
        rates[name].append(64 * (len(stamps) - 1) / (stamps[-1] - stamps[0]))
for name, own in rates.items():
    print(f"{name}: {statistics.median(own):.0f} images a second")
print(f"ratio: {np.median(np.divide(rates['folder'], rates['arrays'])):.2f}")
print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")
