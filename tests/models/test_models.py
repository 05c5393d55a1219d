import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    compute,
    least_model,
    needs_tensorflow,
    numpy,
    separable,
    tensorflow_only,
    tiny_model,
    value_and_gradients,
)

import keras_capsules as kc

KINDS = ["capsnet", "stm", "matrix"]
X, Y = separable(10, (20, 19, 3), 4)


def test_the_papers_sizes():
    assert kc.CapsNet((28, 28, 1), 10).count_params() == 8_215_568
    assert kc.CapsNet((28, 28, 1), 10, reconstruction_weight=0).count_params() == 6_804_224
    matrix = kc.MatrixCapsNet((32, 32, 2), 5)
    assert [layer.output.shape[1] for layer in matrix.layers[2:-1]] == [14, 14, 6, 4]
    assert 310_000 <= matrix.count_params() <= 320_000


def test_stm_without_its_changes_is_capsnet():
    off = {"attention": False, "num_shared_matrices": None, "activation": "squash", "l2_weight": 0}
    plain, stm = tiny_model("capsnet", stem="compact"), tiny_model("stm", **off)
    stm.set_weights(plain.get_weights())
    assert_close(compute(stm, X), compute(plain, X))
    for name, value in off.items():
        model = tiny_model("stm", **{name: value})
        model.compile(run_eagerly=keras.config.backend() != "jax")
        head = model.get_layer("class_capsules")
        on = {
            "attention": any(isinstance(layer, kc.layers.SAttention) for layer in model.layers),
            "num_shared_matrices": isinstance(head, kc.layers.SharedCapsule),
            "activation": head.routing.activation
            == model.get_layer("primary_capsules").activation
            != "squash",
            "l2_weight": "l2_loss" in model.test_on_batch(X, Y, return_dict=True),
        }
        assert on == {change: change != name for change in off}


@pytest.mark.eager
def test_loss_terms_are_logged_apart_and_weighted():
    model = tiny_model("stm", l2_weight=0.01, reconstruction_weight=0.002)
    model.compile()
    weights = np.linspace(0, 2, len(X))
    logs = model.evaluate(X, Y, sample_weight=weights, batch_size=4, verbose=0, return_dict=True)
    errors = (((model.reconstruct(X, labels=Y) - X) / 255) ** 2).sum(axis=(1, 2, 3))
    kernels = [w for layer in model.layers for w in layer.weights if "kernel" in w.name]
    terms = {
        "margin_loss": float(kc.losses.MarginLoss()(Y, compute(model, X), weights)),
        "reconstruction_loss": 0.002 * np.mean(weights * errors),
        "l2_loss": 0.01 * sum((numpy(kernel) ** 2).sum() for kernel in kernels),
    }
    assert {name: logs[name] for name in terms} == pytest.approx(terms, rel=1e-4)
    assert logs["loss"] == pytest.approx(sum(terms.values()), rel=1e-4)
    scores = numpy(model(X))
    model(X[::-1])  # other poses, which `compute_loss` must not take for those of `scores`
    assert float(model.compute_loss(X, Y, scores, weights)) == pytest.approx(logs["loss"], rel=1e-4)


@needs_tensorflow
def test_the_encoder_runs_once_in_a_step(monkeypatch):
    model = tiny_model("capsnet")
    model.compile(run_eagerly=True)
    model.train_on_batch(X, Y)
    calls, route = [], kc.layers.DenseCapsule._route
    monkeypatch.setattr(kc.layers.DenseCapsule, "_route", lambda *a: calls.append(1) or route(*a))
    model.train_on_batch(X, Y)
    assert len(calls) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_looking_inside(kind):
    model = tiny_model(kind)
    poses, couplings = model.poses(X, batch_size=5), model.couplings(X, batch_size=5)
    assert poses.shape == (10, 4, 16 if kind == "matrix" else 6)
    assert couplings.shape == (10, *model.get_layer("class_capsules").input.shape[1:-1], 4)
    np.testing.assert_allclose(couplings.sum(axis=-1), 1, rtol=1e-5)
    scores = model.predict(X, verbose=0)
    assert_close(compute(model, X[3:4]), scores[3:4])
    if kind != "matrix":
        assert_close(np.linalg.norm(poses, axis=-1), scores)
        assert_close(
            model.reconstruct(X, batch_size=5),
            model.reconstruct(X, batch_size=5, labels=scores.argmax(axis=1)),
        )


@pytest.mark.parametrize(
    ("kind", "dtype", "xla"),
    [
        *((kind, "mixed_float16", False) for kind in KINDS),
        *(tensorflow_only(kind, "mixed_bfloat16", False) for kind in ("stm", "matrix")),
        *((kind, "float32", True) for kind in ("stm", "matrix")),
    ],
)
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The pixels look like")
def test_zero_and_huge_images_stay_finite(kind, dtype, xla):
    keras.config.set_dtype_policy(dtype)
    model = tiny_model(kind, routing_iterations=2)
    x = X[:3] * np.array([0, 1, 1e30], "float32").reshape(3, 1, 1, 1)
    model.compile(jit_compile=xla or "auto")
    assert np.isfinite(model.fit(x, Y[:3], epochs=2, verbose=0).history["loss"]).all()
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    assert np.isfinite(compute(model, x)).all()
    if kind == "matrix":
        assert all(np.isfinite(a).all() for a in value_and_gradients(model, x, training=True))


def test_class_weight_equals_sample_weight():
    model = least_model("vector", X.shape[1:], reconstruction_weight=0.0005, decoder_units=[8])
    model.compile(keras.optimizers.SGD(0.0))
    weights = {0: 3.0, 1: 0.5, 2: 1.0, 3: 0.0}
    options = [{"class_weight": weights}, {"sample_weight": np.array([weights[k] for k in Y])}, {}]
    logs = [model.fit(X, Y, batch_size=5, verbose=0, **o).history["loss"] for o in options]
    assert logs[0] == pytest.approx(logs[1], rel=1e-5)
    assert logs[0] != pytest.approx(logs[2], rel=1e-2)
    for labels in (Y[:, None] == range(4), Y[:, None].astype("uint8")):
        history = model.fit(X, labels, batch_size=5, verbose=0, class_weight=weights).history
        assert history["loss"] == pytest.approx(logs[0], rel=1e-5)


@needs_tensorflow
def test_arrays_are_batched_whole_and_shuffled_anew():
    from keras_capsules.models._inputs import _as_dataset

    rows = np.arange(10)
    dataset = _as_dataset([X, rows, rows / 2], 4, shuffle=True)
    orders = []
    for _ in range(2):
        batches = list(dataset.as_numpy_iterator())
        assert [len(batch[0]) for batch in batches] == [4, 4, 2]
        x, order, weights = map(np.concatenate, zip(*batches, strict=True))
        assert sorted(order) == list(rows)
        assert (x == X[order]).all()
        assert (weights == order / 2).all()
        orders.append(list(order))
    assert orders[0] != orders[1]
    assert _as_dataset([X, list(rows), None], 4) is None
    assert _as_dataset([X, None, rows], 4) is None


def test_pixel_range_and_standardising():
    model, unit = tiny_model("stm"), tiny_model("stm", pixel_range=(-1, 1))
    unit.set_weights(model.get_weights())
    assert_close(unit(X / 127.5 - 1), numpy(model(X)), 1e-4)
    standard = tiny_model("stm", standardize=True)
    assert_close(standard(X * 0.5 + 40), numpy(standard(X)), 5e-3)


@pytest.mark.eager
def test_a_backbone_gets_raw_pixels_and_stays_frozen_through_saving(tmp_path):
    backbone = keras.Sequential([keras.Input((20, 19, 3)), keras.layers.Conv2D(6, 5, strides=4)])
    backbone.trainable = False
    model = tiny_model("stm", stem=backbone, stem_filters=None, pixel_range=(0, 1))
    assert_close(model.get_layer("pixel_scaling")(X / 255), X)
    model.get_layer("attention").trainable = False
    model.compile()
    model.fit(X / 255, Y, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded(X / 255), numpy(model(X / 255)))
    assert not loaded.stem.trainable_weights
    assert len(loaded.trainable_weights) == len(model.trainable_weights)


@needs_tensorflow
def test_fused_normalisation_equals_the_plain_one():
    from keras_capsules.models._stems import FusedBatchNormalization

    x = X.astype("float32")
    fused, plain = FusedBatchNormalization(), keras.layers.BatchNormalization()
    results = [value_and_gradients(layer, x, training=True) for layer in (fused, plain)]
    fused(x, training=True), plain(x, training=True)
    for pair in zip(
        results[0] + fused.get_weights(), results[1] + plain.get_weights(), strict=True
    ):
        assert_close(*pair, 1e-4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: kc.CapsNet((16, 28, 1), 10), 'too small.*17x17.*stem="compact"'),
        (
            lambda: kc.MatrixCapsNet((16, 28, 1), 10, stem="paper"),
            'too small.*17x17.*stem="compact"',
        ),
        (lambda: kc.CapsNet((784,), 10), r"\(height, width, channels\)"),
        (lambda: kc.CapsNet((224, 224, 3), 10), '443M routing weights.*stem="compact"'),
        (lambda: kc.MatrixCapsNet((224, 224, 3), 10, stem="paper"), "vote values.*compact"),
        (lambda: kc.CapsNet((28, 28, 1), 1), "`num_classes`.*at least 2"),
        (lambda: kc.CapsNet((28, 28, 1), 3, class_names=["a"]), "3 names"),
        (lambda: kc.CapsNet((28, 28, 1), 3, stem="small"), "`stem` must be"),
        (
            lambda: tiny_model("stm", stem=keras.layers.Flatten(), stem_filters=None),
            "include_top=False",
        ),
        (lambda: tiny_model("stm", reconstruction_weight=0).reconstruct(X), "no decoder"),
    ],
)
def test_bad_models_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X[0], Y, "Add a batch axis"),
        (X[..., :1], Y, "Convert them to 3 channel"),
        (X.transpose(0, 3, 1, 2), Y, "channels last"),
        (X[:, :9], Y, "Resize"),
        (np.where(X > 9, X, np.nan), Y, "NaN.*nan_to_num"),
        (X, Y + 1, "the label 4.*from 0 to 3"),
        (X, Y - 1, "the label -1"),
        (X, np.eye(5)[Y], r"shape \(10, 5\)"),
        (X, Y.astype(str), "Renumber"),
    ],
)
def test_bad_data_is_refused(x, y, message):
    model = tiny_model("stm")
    model.compile()
    for call in (model.fit, model.evaluate, lambda *pair: model.fit(X, Y, validation_data=pair)):
        with pytest.raises(ValueError, match=message):
            call(x, y)


def test_pixels_on_another_scale_give_a_warning():
    with pytest.warns(UserWarning, match=r"look like 0\.\.1.*pixel_range=\(0, 1\)"):
        tiny_model("stm").poses(X / 255)
    with pytest.warns(UserWarning, match=r"look like 0\.\.255"):
        tiny_model("stm", pixel_range=(0, 1)).poses(X)


@needs_tensorflow
def test_datasets_are_checked_too():
    import tensorflow as tf

    def batches(x, y=Y):
        return tf.data.Dataset.from_tensor_slices((x.astype("float32"), y)).batch(5)

    model = tiny_model("stm")
    model.compile(run_eagerly=True)
    with pytest.raises(ValueError, match=r"\.batch\(n\)"):
        model.fit(batches(X).unbatch())
    with pytest.raises(tf.errors.InvalidArgumentError, match="NaN or infinite"):
        model.predict(batches(X * np.nan))
    with pytest.raises(tf.errors.InvalidArgumentError, match="from 0 to 3"):
        model.evaluate(batches(X, Y + 1))
    with pytest.warns(UserWarning, match=r"look like 0\.\.1"):
        model.predict(batches(X / 255))


@pytest.mark.parametrize(
    ("shape", "grid", "pools"),
    [((7, 8), (7, 8), 0), ((13, 29), (7, 8), 2), ((28, 28), (7, 7), 2), ((100, 15), (7, 8), 2)],
)
def test_the_pooled_stem_has_the_compact_ones_grid_and_size(shape, grid, pools):
    compact, pooled = (tiny_model("stm", (*shape, 1), stem=stem) for stem in ("compact", "pooled"))
    for model in (compact, pooled):
        assert model.get_layer("primary_capsules").output.shape[1:3] == grid
    assert pooled.count_params() == compact.count_params()
    assert sum(isinstance(layer, keras.layers.MaxPooling2D) for layer in pooled.layers) == pools


@pytest.mark.parametrize(
    ("shape", "grid"),
    [
        ((3, 4), (3, 4)),
        ((28, 28), (4, 4)),
        ((150, 13), (3, 4)),
        ((300,), (10,)),
        ((2, 9, 40), (2, 3, 3)),
    ],
)
def test_the_residual_stem_reduces_each_side_by_itself(shape, grid):
    model = tiny_model("stm", (*shape, 1), stem="residual", stem_filters=2)
    assert model.get_layer("attention").input.shape[1:] == (*grid, 12)


def test_the_residual_stem_passes_its_shortcuts_on():
    model = tiny_model("stm", stem="residual")
    model.get_layer("stem_conv_6").kernel.assign(0 * model.get_layer("stem_conv_6").kernel)
    ends = model.get_layer("stem_relu_5").output, model.get_layer("attention").input
    before, after = map(numpy, keras.Model(model.input, ends)(X))
    assert before.any()
    np.testing.assert_array_equal(after, before)
