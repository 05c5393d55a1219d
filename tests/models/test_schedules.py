import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    compute,
    least_model,
    needs_tensorflow,
    normal,
    numpy,
    separable,
    tiny_model,
)

import keras_capsules as kc
from keras_capsules.optimizers import ScheduledAdam, ScheduledMuon

SHAPE = (5, 4, 3)
X, Y = separable(20, SHAPE, 4)


def small(kind, **routing):
    return least_model(kind, SHAPE, routing=routing)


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


def test_muon_steps_along_the_orthogonalised_momentum():
    kernel, optimizer = keras.Variable(normal(2, 3, 4, 5)), ScheduledMuon(learning_rate=0.1)
    with pytest.raises(ValueError, match=r"select\(kernels\)"):
        optimizer.build([kernel])
    optimizer.select([kernel])
    optimizer.plan(0, 30)
    start = numpy(kernel)
    expected, momentum = start.reshape(24, 5), 0
    for step in range(3):
        gradient = normal(24, 5, seed=step + 1)
        optimizer.apply([keras.ops.reshape(gradient, kernel.shape)], [kernel])
        momentum = 0.9 * momentum + gradient
        left, values, right = np.linalg.svd(gradient + 0.9 * momentum, full_matrices=False)
        values /= np.linalg.norm(values)
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        direction = 0.2 * 24**0.5 * (left * values) @ right
        expected = expected - 0.1 * (step + 1) / 3 * (direction + 0.1 * expected)
    assert_close(numpy(kernel) - start, expected.reshape(start.shape) - start, 1e-4)


@pytest.mark.eager
def test_muon_takes_the_inner_convolutions_and_survives_saving(tmp_path):
    model = tiny_model("stm", SHAPE, stem="pooled", routing_iterations=1)
    model.compile(muon=True)
    model.fit(X, Y, batch_size=10, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        each.fit(X, Y, batch_size=10, shuffle=False, verbose=0)
    for pair in zip(loaded.get_weights(), model.get_weights(), strict=True):
        assert_close(*pair)
    slots = zip(loaded.trainable_variables, loaded.optimizer._velocities, strict=True)
    unseen_by_adam = [v.path for v, slot in slots if "kernel" in v.path and not numpy(slot).any()]
    layers = [*(f"stem_conv_{index}" for index in (1, 2, 3, 4)), "primary_capsules"]
    assert [p for p in unseen_by_adam if "attention" not in p] == [f"{n}/kernel" for n in layers]
    with pytest.raises(ValueError, match="`muon` belongs"):
        model.compile("sgd", muon=True)


class Stop(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.stop_training = True


def test_schedules_follow_the_run_through_saving(tmp_path):
    model = small("matrix")
    model.compile()
    assert model.margin == pytest.approx(0.2)
    run = {"batch_size": 4, "epochs": 4, "validation_split": 0.2, "verbose": 0}
    model.fit(X, Y, callbacks=[Stop()], **run)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert model.margin == pytest.approx(0.2 + 0.7 / 4)
    expected = kc.losses.SpreadLoss(margin=0.9)(Y, compute(model, X))  # whatever the epoch
    assert model.evaluate(X, Y, verbose=0)[0] == pytest.approx(float(expected), rel=1e-5)

    model.fit(X, Y, initial_epoch=1, callbacks=[Stop()], **run)
    assert model.margin == pytest.approx(0.2 + 0.7 / 2)
    assert numpy(model.optimizer.run).tolist() == [0, 16]
    model.fit(X, Y, **run)  # a new run: the rate starts afresh, and the margin goes on
    assert model.margin == pytest.approx(0.9)
    assert numpy(model.optimizer.run).tolist() == [8, 16]


@pytest.mark.eager
def test_schedule_steps_span_several_fits_with_any_optimiser(tmp_path):
    x, y = separable(4, (20, 19, 3), 4)
    model = tiny_model("matrix", routing_iterations=1, margin_start=0.1, margin_end=0.5)
    model.compile("sgd", kc.losses.SpreadLoss(), schedule_steps=8)
    model.fit(x, y, batch_size=2, verbose=0)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.fit(x, y, batch_size=2, verbose=0)
    assert model.margin == pytest.approx(0.3)


def test_data_of_unknown_length_trains_without_decay():
    model = small("matrix")
    model.compile()
    model.fit(((X[:4], Y[:4]) for _ in range(60)), shuffle=False, verbose=0)
    assert float(model.optimizer.rate_factor()) == 1
    assert model.margin == pytest.approx(0.2 + 0.7 * 60 / 2000)


@pytest.mark.parametrize("algorithm", ["auto", "direct"])
def test_the_sharpness_rises_over_half_of_the_first_fit_and_is_saved(algorithm, tmp_path):
    model, seen = small("vector", routing_iterations=3, sharpness=4, algorithm=algorithm), []
    model.compile()

    def note(epoch, logs):
        model.save(tmp_path / f"{epoch}.keras")
        seen.append(compute(model, X))

    def at_fixed(sharpness, epoch):
        weights = keras.saving.load_model(tmp_path / f"{epoch}.keras").get_weights()
        fixed = small("vector", routing_iterations=3, sharpness=sharpness, anneal=False)
        fixed.set_weights(
            [w for w, v in zip(weights, model.weights, strict=True) if v.name != "steps"]
        )
        return compute(fixed, X)

    noting = keras.callbacks.LambdaCallback(on_epoch_end=note)
    model.fit(X, Y, batch_size=10, epochs=4, validation_data=(X, Y), callbacks=[noting], verbose=0)
    for epoch, sharpness in ((0, 2), (1, 4), (3, 4)):
        assert_close(at_fixed(sharpness, epoch), seen[epoch])
    assert np.abs(at_fixed(4, 0) - seen[0]).max() > 1e-3 * seen[0].max()
    model.fit(X, Y, batch_size=10, epochs=20, verbose=0)
    assert numpy(model.encoder.layers[-1].routing.steps).tolist() == [48, 4]


class Record(keras.callbacks.Callback):
    """The rate's share and the margin before each step."""

    def __init__(self, stop_after=None, crash_at=None):
        super().__init__()
        self.stop_after, self.crash_at, self.shares, self.margins = stop_after, crash_at, [], []

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.crash_at:
            raise InterruptedError

    def on_train_batch_begin(self, batch, logs=None):
        self.shares.append(float(self.model.optimizer.rate_factor()))
        self.margins.append(getattr(self.model, "margin", None))

    def on_epoch_end(self, epoch, logs=None):
        self.model.stop_training = epoch + 1 == self.stop_after


@needs_tensorflow
def test_a_ceiling_of_epochs_does_not_slow_what_rises(tmp_path):
    matrix, sharp, record = small("matrix"), small("vector", sharpness=1), Record(stop_after=3)
    for model in (sharp, matrix):
        model.compile()
        model.fit(X, Y, batch_size=2, epochs=6000, callbacks=[record], verbose=0)
    assert record.shares[:20] == pytest.approx(np.arange(1, 21) / 20)  # two epochs
    assert matrix.margin == pytest.approx(0.2 + 0.7 * 3 / 20)
    assert numpy(sharp.encoder.layers[-1].routing.steps).tolist() == [30, 100]
    matrix.save(tmp_path / "model.keras")
    assert float(keras.saving.load_model(tmp_path / "model.keras").optimizer.rate_factor()) > 0.99


def test_a_traced_step_learns_of_a_new_pace():
    weights = []
    for traced in (False, True):
        keras.utils.set_random_seed(0)
        model = small("matrix")
        model.compile(learning_rate=1e-20)
        if traced:
            model.fit(X, Y, verbose=0)
        model.optimizer.learning_rate = 0.01
        before = numpy(model.trainable_weights[0])
        model.fit(X, Y, epochs=60_000, callbacks=[Stop()], verbose=0)
        weights.append(np.abs(numpy(model.trainable_weights[0]) - before).max())
    assert weights == pytest.approx([0.01 / 20] * 2, rel=0.1)


@needs_tensorflow
@pytest.mark.parametrize("stated", [None, 40])
def test_accumulated_gradients_keep_the_schedule_in_batches(stated):
    model, record = small("matrix"), Record()
    model.compile(ScheduledAdam(gradient_accumulation_steps=4), schedule_steps=stated)
    for epochs in [2, 2] if stated else [4]:
        model.fit(X, Y, batch_size=2, epochs=epochs, callbacks=[record], verbose=0)
    assert record.shares[::4] == pytest.approx(
        [1, *(0.01 + 0.99 * (1 + np.cos(np.arange(9) * np.pi / 9)) / 2)]
    )
    assert model.margin == pytest.approx(0.9)


@needs_tensorflow
@pytest.mark.parametrize("epochs", [4, 6])
def test_a_restored_backup_goes_on_to_the_end_that_is_asked_for_now(epochs, tmp_path):
    def fit(epochs, record):
        model = small("matrix")
        model.compile()
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
        model.fit(X, Y, batch_size=4, epochs=epochs, callbacks=[backup, record], verbose=0)
        return model

    with pytest.raises(InterruptedError):
        fit(4, Record(crash_at=2))
    model = fit(epochs, record := Record())
    assert len(record.shares) == 5 * (epochs - 2)
    assert record.margins[0] == pytest.approx(0.55)
    assert record.margins[-1] < model.margin == pytest.approx(0.9)
    assert record.shares[0] > 0.5 > record.shares[-2] > record.shares[-1] > 0.011


def test_single_batches_after_a_fit_do_not_stay_at_its_final_rate():
    model = small("matrix")
    model.compile()
    model.fit(X, Y, batch_size=1, epochs=3, verbose=0)
    assert float(model.optimizer.rate_factor()) == pytest.approx(0.01)
    model.train_on_batch(X, Y)
    assert float(model.optimizer.rate_factor()) == 1


def test_the_validation_loss_of_unchanged_weights_stays_the_same():
    model = small("matrix")
    model.compile(keras.optimizers.SGD(0.0))
    logs = model.fit(X, Y, epochs=3, validation_data=(X, Y), verbose=0).history
    assert logs["loss"][0] < logs["loss"][2] / 2
    assert logs["val_loss"] == pytest.approx([logs["val_loss"][0]] * 3)
