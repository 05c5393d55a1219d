"""The steps of the device check's networks. As a script on JAX, it lowers them for CUDA."""

import sys

import device_check
import device_steps
import keras
import numpy as np

from keras_capsules import _backend, _compat

PRECISIONS = ("float32", "mixed_float16", "mixed_bfloat16")
BATCH = np.zeros((2, *device_steps.SHAPE), "float32"), np.zeros(2, "int32")


def compiled(name, precision):
    with _backend.dtype_policy(precision):
        model = device_steps.build(name, "library", small=True)
        if name.endswith("cnn"):
            model.compile("adam", "sparse_categorical_crossentropy")
    _compat.build_for(model, BATCH)
    return model


def traced_steps(model):
    import tensorflow as tf

    spec = tuple(tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in BATCH)
    for step in (model.train_step, model.predict_step):

        def in_replica(batch, step=step):
            return model.distribute_strategy.run(step, (batch,))

        yield tf.function(in_replica, autograph=False).get_concrete_function(spec)


if __name__ == "__main__":
    import jax

    keras.distribution.list_devices = lambda: ["gpu:0"]
    for name in device_check.MODELS:
        model = compiled(name, sys.argv[1])
        state = model._get_jax_state(True, True, True, True)
        jax.jit(model.train_step).trace(state, BATCH).lower(lowering_platforms=("cuda",))
        print(name)
