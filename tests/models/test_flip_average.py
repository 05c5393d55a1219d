import keras
import numpy as np
import pytest
from helpers import TINY, assert_close, needs_tensorflow, numpy

import keras_capsules as kc
from keras_capsules.export._predictor import load_predictor


def twins(shape, **arguments):
    """A model that averages, one with the same weights that does not, and samples for them."""
    averaging, plain = (
        kc.STMCapsNet(
            shape, 3, stem="compact", num_shared_matrices=2, flip_average=flag, **TINY, **arguments
        )
        for flag in (True, False)
    )
    plain.set_weights(averaging.get_weights())
    return averaging, plain, np.random.default_rng(0).uniform(0, 255, (5, *shape)).astype("float32")


@pytest.mark.parametrize("shape", [(11, 2), (7, 9, 2), (4, 6, 7, 1)])
def test_scores_are_the_mean_over_the_last_side_reversed(shape):
    averaging, plain, x = twins(shape)
    own, mirrored = numpy([plain(x), plain(x[..., ::-1, :].copy())])
    assert np.abs(own - mirrored).max() > 1e-2 * own.max()
    assert_close(averaging(x), (own + mirrored) / 2)
    assert_close(averaging.scores_and_poses()(x)["scores"], (own + mirrored) / 2)


@pytest.mark.eager
def test_training_poses_and_couplings_see_the_sample_alone():
    averaging, plain, x = twins((7, 9, 2), sharpness=4.0, anneal=False)
    assert_close(averaging.poses(x), plain.poses(x))
    assert_close(averaging.couplings(x), plain.couplings(x))
    y, errors = np.arange(5) % 3, []
    for model in (averaging, plain):
        model.compile()
        errors.append(model.evaluate(x, y, return_dict=True, verbose=0)["reconstruction_loss"])
    assert errors[0] == pytest.approx(errors[1], rel=1e-6)
    assert_close(averaging(x, training=True), numpy(plain(x, training=True)))


@needs_tensorflow
def test_saved_and_exported_models_average_too(tmp_path):
    averaging, _, x = twins((7, 9, 2), dtype="mixed_bfloat16")
    averaging.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").flip_average
    kc.export_tflite(averaging, tmp_path / "model.tflite", verbose=False)
    exported = load_predictor(tmp_path / "model.tflite")
    assert_close(exported.scores(x), numpy(averaging(x)), 5e-2)
    assert_close(exported.scores(x[:, :, ::-1]), exported.scores(x))
