"""How far each fast form is from the plain one, at the paper's sizes and batch 128."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
import textbook

from keras_capsules import layers


def values(layer: Any, x: Any) -> list[np.ndarray]:
    """The output, and the gradients of a random projection of it for the input and the kernel."""
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, training=True)
        total = tf.reduce_sum(y * tf.random.stateless_normal(y.shape, (0, 0)))
    gradients = tape.gradient(total, [x, layer.kernel.value])
    return [tf.convert_to_tensor(v).numpy().ravel() for v in (y, *gradients)]


def compare(name: str, fast: Any, plain: Any, x: Any, plain_x: Any) -> None:
    ours = values(fast, x)
    plain(plain_x)
    plain.kernel.assign(fast.kernel)
    pairs = zip(ours, values(plain, plain_x), strict=True)
    errors = [f"{np.abs(a - b).max() / np.abs(b).max():.0e}" for a, b in pairs]
    print(f"| {name} | {' | '.join(errors)} |", flush=True)


keras.utils.set_random_seed(0)
print("| Fast form | Output | Input gradient | Kernel gradient |" + "\n" + "| --- " * 4 + "|")
features = tf.nn.relu(tf.random.normal((128, 20, 20, 256)))
forms = [layers.PrimaryCapsule(32, 8, 9, strides=2, algorithm=a) for a in ("transform", "direct")]
compare("Transform convolution", *forms, features, features)

children = tf.random.normal((128, 6, 6, 32, 8), stddev=0.2)
flat = tf.reshape(children, (128, -1, 8))
compare("Dense routing", layers.DenseCapsule(10, 16), textbook.Routing(10, 16), children, flat)
shared = layers.SharedCapsule(10, 16)
shared.build(children.shape)
plain = textbook.Routing(10, 16, np.repeat(shared.regions.ravel(), 32))
compare("Shared routing", shared, plain, children, flat)
