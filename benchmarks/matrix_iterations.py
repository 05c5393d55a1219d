"""Matrix capsules by iterations and temperature, after one pass over 10,000 MNIST images."""

import argparse

import keras
import numpy as np

import keras_capsules as kc

SETTINGS = ((3, 16), (2, 16), (1, 16), (3, 32), (3, 8))

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", default="mnist")
mnist = kc.data.load(parser.parse_args().data, limit=10_000)
images, labels = mnist.validation.images, mnist.validation.labels

print("| Iterations | Temperature | Seed 0 | Seed 1 | Seed 2 | Largest coupling |")
print(f"|{' --- |' * 6}")
for iterations, temperature in SETTINGS:
    accuracies, couplings = [], []
    for seed in range(3):
        keras.backend.clear_session()
        keras.utils.set_random_seed(seed)
        model = kc.MatrixCapsNet(
            (28, 28, 1),
            10,
            capsule_types=(8, 8, 8),
            routing_iterations=iterations,
            temperature=temperature,
        )
        model.compile()
        model.fit(mnist.train.images, mnist.train.labels, batch_size=32, verbose=0)
        scores = model.predict(images, 128, verbose=0)
        accuracies.append(f"{(scores.argmax(axis=1) == labels).mean():.2%}")
        couplings.append(model.couplings(images[:64]).max(axis=-1).mean())
    cells = (iterations, temperature, *accuracies, f"{np.mean(couplings):.2f}")
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
