"""A run that may stop early warms up sooner, and keeps to that when it is resumed."""

import keras
import pytest
from helpers import TINY, save_npz

from keras_capsules import data, training


@pytest.mark.parametrize(
    ("callbacks", "pace"), [([keras.callbacks.EarlyStopping()], 200), ([], None)]
)
def test_the_pace_is_that_of_the_runs_start(callbacks, pace, tmp_path, monkeypatch):
    images = data.load(save_npz(tmp_path / "data.npz", count=40))
    recipe, builder = training.resolve_model(training.Recipe(arguments=TINY, epochs=1000))
    settings, progress = training.complete_settings(recipe, builder, images), training.Progress()
    model = training.build_model(settings, builder, training.task_for_data(images))
    model.stop_training = True
    monkeypatch.setattr(model, "fit", lambda **arguments: None)
    for given in (callbacks, [] if callbacks else [keras.callbacks.EarlyStopping()]):
        training.Trainer(settings, builder, images).fit(model, progress, [], given)
        assert model.optimizer.pace == pace
        progress.step += 1
