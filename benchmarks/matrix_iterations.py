"""Matrix capsules with 1, 2 and 3 iterations, after one pass over 10,000 MNIST images."""

import argparse

import keras

import keras_capsules as kc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", default="mnist")
mnist = kc.data.load(parser.parse_args().data, limit=10_000)

print("| Iterations | Seed 0 | Seed 1 | Seed 2 |\n| --- | --- | --- | --- |")
for iterations in (3, 2, 1):
    accuracies = []
    for seed in range(3):
        keras.backend.clear_session()
        keras.utils.set_random_seed(seed)
        model = kc.MatrixCapsNet(
            (28, 28, 1), 10, conv_filters=32, capsule_types=(8, 8, 8), routing_iterations=iterations
        )
        model.compile()
        model.fit(mnist.train.images, mnist.train.labels, batch_size=32, verbose=0)
        scores = model.predict(mnist.test.images, verbose=0)
        accuracies.append(f"{(scores.argmax(axis=1) == mnist.test.labels).mean():.2%}")
    print(f"| {iterations} | {' | '.join(accuracies)} |", flush=True)
