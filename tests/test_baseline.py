"""The benchmark's baseline must be the same network, or its ratios mean nothing."""

import device_check
import numpy as np
import pytest
import textbook
from helpers import assert_close, normal, numpy, separable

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


def test_the_pytorch_peer():
    torch = pytest.importorskip("torch")
    import torch_peer

    x, y = separable(3, (32, 32, 3), 2)
    ours = kc.STMCapsNet((32, 32, 3), 10, stem="compact")
    ours.compile()
    head = ours.get_layer("class_capsules")
    theirs = torch_peer.STMCapsNet(head.regions)
    for source, target in zip(ours.trainable_weights, theirs.parameters(), strict=True):
        value = numpy(source)
        if source is not head.kernel:  # PyTorch has the outputs first, and then the inputs
            value = (value.transpose(3, 2, 0, 1) if value.ndim == 4 else value.T).reshape(
                target.shape
            )
        target.data = torch.tensor(value)
    images, labels = torch.tensor(x, dtype=torch.float32), torch.tensor(y, dtype=torch.int64)
    scores = ours(x, training=True)
    assert_close(scores, theirs(images).norm(dim=-1).detach().numpy(), 1e-4)
    expected = theirs.loss(images, labels).item()
    assert float(ours.compute_loss(x, y, scores)) == pytest.approx(expected, rel=1e-4)


def test_matrix_capsules():
    x, _ = separable(2, (32, 32, 2), 2)
    ours = kc.MatrixCapsNet((32, 32, 2), 5, conv_filters=6, capsule_types=(2, 3, 4))
    theirs = textbook.MatrixCapsNet(6, (2, 3, 4), 5)
    theirs(x)
    copy_weights(ours, theirs)
    assert_close(ours(x), numpy(theirs(x)))


@pytest.mark.parametrize(
    ("score", "gradient", "steps", "verdict"),
    [
        (1 + 1e-6, 1 + 1e-6, 10, "ok"),
        (1.001, 1, 10, "FAILED: scores differ"),
        (1, 1.1, 10, "FAILED: gradients differ"),
        (np.nan, np.nan, None, "FAILED: scores differ, gradients differ, does not learn"),
    ],
)
def test_the_device_check_notices_a_fault_in_one_small_weight(score, gradient, steps, verdict):
    scores, large, small = normal(4, 3), normal(900), normal(3)
    found = device_check.errors(
        (scores * score, [large, small * gradient]), (scores, [large, small])
    )
    assert device_check.verdict("float32", found, steps) == verdict
