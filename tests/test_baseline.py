"""The benchmark's baseline must be the same network, or its ratios mean nothing."""

import pytest
import textbook
from helpers import assert_close, numpy, separable

import keras_capsules as kc


def copy_weights(ours, theirs):
    for source, target in zip(ours.trainable_weights, theirs.trainable_weights, strict=True):
        target.assign(numpy(source).reshape(target.shape))


def test_capsnet():
    x, y = separable(2, (28, 28, 1), 2)
    ours, theirs, labels = (
        kc.CapsNet((28, 28, 1), 10),
        textbook.CapsNet(),
        numpy(y[:, None] == range(10)),
    )
    theirs((x, labels))
    copy_weights(ours, theirs)
    theirs.routing.kernel.assign(ours.get_layer("class_capsules")._matrices())
    ours.compile()
    scores = theirs((x, labels))
    assert_close(ours(x), numpy(scores))
    loss = numpy(textbook.margin_loss(labels, scores)).mean() + float(theirs.losses[0])
    assert float(ours.compute_loss(x, y, ours(x))) == pytest.approx(loss, rel=1e-5)


def test_matrix_capsules():
    x, _ = separable(2, (32, 32, 2), 2)
    ours = kc.MatrixCapsNet((32, 32, 2), 5, conv_filters=6, capsule_types=(2, 3, 4))
    theirs = textbook.MatrixCapsNet(6, (2, 3, 4), 5)
    theirs(x)
    copy_weights(ours, theirs)
    assert_close(ours(x), numpy(theirs(x)))
