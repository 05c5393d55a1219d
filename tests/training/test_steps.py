"""What a CPU can show of a step that does not wait for the host."""

import json
import sys

import keras
import numpy as np
import pytest
from helpers import linear, needs_tensorflow, run, save_npz

from keras_capsules import data, training
from keras_capsules.training import _callbacks

pytestmark = needs_tensorflow

# With a second device, what is not on it has been to the host.
SCRIPT = """
import json, sys, keras, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from keras_capsules import data, training
from keras_capsules.data import _dataset
from keras_capsules.training import _scoring
_scoring.export, augmented, places = lambda *args: None, _dataset.augmented, []

def on_the_device(*arguments):
    with tf.device("CPU:1"):
        return augmented(*arguments)

def make_train_function(model, force=False):
    def step(batches):
        batch = next(iter(batches))
        places.append(batch[0].device[-5:])
        return compiled([batch])
    if model.train_function is None:
        made(model)
        compiled, model.train_function = model.train_function, step

_dataset.augmented, made = on_the_device, keras.Model.make_train_function
keras.Model.make_train_function = make_train_function
layers = [keras.layers.Flatten(), keras.layers.Dense(3, "softmax")]
model = keras.Sequential([keras.Input((12, 10, 1)), *layers])
model.compile("adam", jit_compile=True)
recipe = training.Recipe(epochs=1, batch_size=8, augment=["shift", "light"])
training.train(data.load(sys.argv[1]), sys.argv[2], model=model, recipe=recipe, verbose=False)
print(json.dumps(places))
"""


@pytest.fixture
def images(tmp_path, no_export):
    return data.load(save_npz(tmp_path / "data.npz", count=40))


def train(images, folder, passes, **options):
    recipe = training.Recipe(epochs=1, passes=passes, batch_size=len(images.train))
    return training.train(images, folder, model=linear, recipe=recipe, **options)


@pytest.mark.slow
def test_an_augmented_batch_stays_on_its_device(tmp_path):
    source = save_npz(tmp_path / "data.npz", count=40)
    printed = run(sys.executable, "-c", SCRIPT, source, tmp_path / "run").stdout
    places = json.loads(printed.splitlines()[-1])
    assert places == ["CPU:1"] * -(-len(data.load(source).train) // 8)


def test_the_host_reads_a_tensor_once_in_32_steps(images, tmp_path, monkeypatch):
    reads = []

    def count(owner, name):
        read = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda x: reads.append(1) or read(x))

    def counted(name, steps, **options):
        reads.clear()
        train(images, tmp_path / name, steps, **options)
        return len(reads)

    count(type(keras.ops.zeros(())), "_numpy")  # behind `float` and `bool`
    count(keras.src.backend.ops, "convert_to_numpy")
    counted("first", 2)  # which also fills the caches
    assert counted("long", 66) - counted("short", 2) == 2
    seen = []
    callbacks = [
        keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs))
    ]
    assert (
        counted("watched", 66, callbacks=callbacks) - counted("brief", 2, callbacks=callbacks) >= 64
    )
    assert {type(logs["loss"]) for logs in seen} == {float}


@pytest.mark.parametrize(("steps", "noticed"), [(100, 32), (9, 9)])
def test_nan_is_noticed_within_32_steps_or_at_the_epochs_end(
    images, steps, noticed, tmp_path, monkeypatch
):
    def spoil(callback, logs=None):
        callback.model.set_weights([w * np.nan for w in callback.model.get_weights()])

    monkeypatch.setattr(_callbacks.Checkpointer, "on_train_begin", spoil)
    with pytest.raises(FloatingPointError, match=f"by step {noticed}\\."):
        train(images, tmp_path / "run", steps)
    assert not list((tmp_path / "run").glob("*.keras"))


@pytest.mark.parametrize("name", ["train_step", "test_step"])
def test_a_step_is_traced_once(name, tmp_path, monkeypatch, no_export):
    traces, step = [], getattr(keras.Model, name)
    monkeypatch.setattr(keras.Model, name, lambda *both: traces.append(1) or step(*both))
    images = data.load(save_npz(tmp_path / "data.npz", count=120))
    recipe = training.Recipe(epochs=1, batch_size=len(images.validation) - 2)
    training.train(images, tmp_path / "run", model=linear, recipe=recipe)
    assert traces == [1]


def test_a_callback_may_evaluate_data_of_another_form(images, tmp_path):
    class Weighted(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            x, y = images.validation.images[:].astype("float32"), images.validation.labels
            results = self.model.evaluate(x, y, sample_weight=np.ones(len(y)), return_dict=True)
            self.losses = results["loss"], logs["val_loss"]

    train(images, tmp_path / "run", 1, callbacks=[callback := Weighted()])
    assert callback.losses[0] == pytest.approx(callback.losses[1])
