import keras
import numpy as np
import pytest
from helpers import assert_close, compute, normal, numpy, separable, tiny_model

import keras_capsules as kc
from keras_capsules.models._optimizer import ScheduledAdam

X, Y = separable(20, (20, 19, 3), 4)


def test_the_optimiser_is_adam_under_a_warm_up_and_a_cosine():
    ours, theirs = keras.Variable(normal(3, 4)), keras.Variable(normal(3, 4))
    scheduled, adam = ScheduledAdam(learning_rate=0.1), keras.optimizers.Adam(0.1)
    scheduled.plan(0, 20)
    for step in range(22):
        cosine = (1 + np.cos(np.pi * np.clip((step - 2) / 18, 0, 1))) / 2
        adam.learning_rate = 0.1 * min((step + 1) / 2, 1) * (0.01 + 0.99 * cosine)
        gradient = keras.ops.convert_to_tensor(normal(3, 4, seed=step))
        scheduled.apply([gradient], [ours])
        adam.apply([gradient], [theirs])
    assert_close(ours, numpy(theirs))


class Stop(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.stop_training = True


def test_schedules_follow_the_run_through_saving(tmp_path):
    model = tiny_model("matrix", routing_iterations=1)
    model.compile()
    assert model.margin == pytest.approx(0.2)
    run = {"batch_size": 4, "epochs": 4, "validation_split": 0.2, "verbose": 0}
    model.fit(X, Y, callbacks=[Stop()], **run)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert model.margin == pytest.approx(0.2 + 0.7 / 4)
    expected = kc.losses.SpreadLoss(margin=model.margin)(Y, compute(model, X))
    assert model.evaluate(X, Y, verbose=0)[0] == pytest.approx(float(expected), rel=1e-5)

    model.fit(X, Y, initial_epoch=1, callbacks=[Stop()], **run)
    assert model.margin == pytest.approx(0.2 + 0.7 / 2)
    assert numpy(model.optimizer.run).tolist() == [0, 16]
    model.fit(X, Y, **run)  # a new run: the rate starts afresh, and the margin goes on
    assert model.margin == pytest.approx(0.9)
    assert numpy(model.optimizer.run).tolist() == [8, 16]


def test_schedule_steps_span_several_fits_with_any_optimiser(tmp_path):
    model = tiny_model("matrix", routing_iterations=1, margin_start=0.1, margin_end=0.5)
    model.compile("sgd", kc.losses.SpreadLoss(), schedule_steps=20)
    model.fit(X, Y, batch_size=4, verbose=0)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.fit(X, Y, batch_size=4, verbose=0)
    assert model.margin == pytest.approx(0.3)


def test_data_of_unknown_length_trains_without_decay():
    model = tiny_model("matrix", routing_iterations=1)
    model.compile()
    model.fit(((X[:4], Y[:4]) for _ in range(60)), shuffle=False, verbose=0)
    assert float(model.optimizer.rate_factor()) == 1
    assert model.margin == pytest.approx(0.2 + 0.7 * 60 / 2000)
