"""One NaN must never reach the weights, whichever way it comes."""

import keras
import numpy as np
import pytest
from helpers import least_model, separable

X, Y = separable(4, (20, 19, 3), 4)
CLEAN, SPOILT = X.astype("float32"), X.astype("float32")
SPOILT[3, 2, 1, 0] = np.nan


class Batches(keras.utils.PyDataset):
    num_batches = 4

    def __getitem__(self, index):
        return (SPOILT if index == 3 else CLEAN), Y


@pytest.fixture(scope="module")
def model():
    model = least_model("vector", X.shape[1:])
    model.compile()
    return model


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.train_on_batch(SPOILT, Y),
        lambda model: model.train_on_batch(CLEAN, Y, np.array([1, 1, np.inf, 1])),
        lambda model: model.test_on_batch(SPOILT, Y),
        lambda model: model.predict_on_batch(SPOILT),
        lambda model: model.fit(CLEAN, Y, class_weight={0: np.nan}),
        lambda model: model.fit(CLEAN, Y, sample_weight=np.array([1, 1, np.nan, 1])),
        lambda model: model.fit(Batches(), shuffle=False),
        lambda model: model.fit((Batches()[index] for index in range(4)), shuffle=False),
    ],
)
def test_it_is_refused(model, call):
    with pytest.raises(
        Exception, match=r"NaN or infinit|a finite number"
    ):  # tf.data wraps the ValueError
        call(model)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
