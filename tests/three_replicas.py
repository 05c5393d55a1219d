"""A script for `test_devices.py`: logical devices can only be set up in a new process."""

import contextlib
import sys
from pathlib import Path

import keras
import numpy as np
import own_code
from helpers import assert_close, least_model, save_npz, separable

import keras_capsules as kc
from keras_capsules.training import _scoring

FOLDER, SHAPE = Path(sys.argv[1]), (6, 5, 1)
_scoring.export = lambda *args: None

if keras.config.backend() == "tensorflow":
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
    STRATEGY = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1", "CPU:2"])
else:
    STRATEGY = keras.distribution.DataParallel()


def classifier(input_shape, num_classes):
    """It has each term of the loss, and no batch normalisation, whose statistics would differ."""
    terms = {"reconstruction_weight": 0.0005, "decoder_units": [8], "l2_weight": 1e-4}
    return least_model("vector", input_shape, num_classes, **terms)


def state(model, history):
    """Adam's momentum is compared too: its update alone would hide a wrongly scaled gradient."""
    assert int(model.optimizer.iterations.numpy()) > 0
    momentums = [v.numpy().ravel() for v in model.optimizer.variables if "momentum" in v.name]
    weights = [weight.ravel() for weight in model.get_weights()]
    return np.concatenate(weights), np.concatenate(momentums), np.array(history)


def by_train(strategy, precision, build=classifier):
    folder = FOLDER / str(len(list(FOLDER.iterdir())))
    settings = {"batch_size": 64, "epochs": 4, "learning_rate": 1e-4, "precision": precision}
    recipe = kc.training.Recipe(**settings)
    results = kc.training.train(DATA, folder, model=build, recipe=recipe, strategy=strategy)
    assert results["device"].startswith("3 replicas") == (strategy is not None)
    rows = np.genfromtxt(folder / "history.csv", delimiter=",", names=True)
    model = keras.saving.load_model(folder / "checkpoint.keras")
    return state(model, [rows["loss"], rows["val_loss"]])


def by_fit(strategy, precision, count):
    keras.utils.set_random_seed(0)
    with strategy.scope() if strategy else contextlib.nullcontext():
        keras.config.set_dtype_policy(precision)
        model = classifier(SHAPE, 3)
        model.compile(learning_rate=1e-4)
        keras.config.set_dtype_policy("float32")
    x, y = separable(count, SHAPE, 3)
    history = model.fit(x, y, batch_size=64, epochs=4, shuffle=False, verbose=0).history
    return state(model, history["loss"])


DATA = kc.data.load(save_npz(FOLDER / "data.npz", count=160, shape=SHAPE))
if keras.config.backend() == "tensorflow":  # a last batch of 2 leaves a replica without a share
    CASES = [(by_train, "float32"), (by_fit, "mixed_float16", 130)]
else:
    CASES = [(by_train, "float32")]
CASES.append((by_train, "mixed_float16", own_code.build_plain))
for function, precision, *more in CASES:
    several, one = (function(strategy, precision, *more) for strategy in (STRATEGY, None))
    for actual, expected in zip(several, one, strict=True):
        assert_close(actual, expected, 1e-4 if precision == "float32" else 1e-2)
    print(function.__name__, precision, "gives the same update")
