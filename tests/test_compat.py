"""Each private name that the package relies on. A failure here follows an upgrade."""

import http.server
import sys
import threading

import keras
import numpy as np
import pytest
import requests
from helpers import run

from keras_capsules import _compat
from keras_capsules.metrics import CapsuleAccuracy
from keras_capsules.optimizers import ScheduledAdam


def test_layers_within_and_behind():
    dense, last = keras.layers.Dense(2), keras.layers.ReLU()
    inner = keras.Sequential([keras.layers.TimeDistributed(dense)])
    x = keras.Input((3, 4))
    y = last(inner(x) * 2)
    assert _compat.all_layers(inner) == [inner, inner.layers[0], dense]
    assert _compat.source_of(y) is last
    assert set(_compat.layers_behind(y)) == {last, *_compat.all_layers(inner), _compat.source_of(x)}
    assert _compat.layers_behind(keras.KerasTensor((1,))) is None


def test_recurrent_layers_still_drop_their_masks():
    """When this fails, `keep_recurrent_mask` can go."""
    gru = keras.layers.GRU(2, return_sequences=True)
    y = gru(keras.Input((3, 4)))
    assert not gru.supports_masking
    _compat.keep_recurrent_mask(y)
    assert gru.supports_masking


def test_input_specs():
    layer = keras.layers.Dense(2)
    layer.build((None, 3))
    with pytest.raises(ValueError, match="incompatible"):
        _compat.check_input(layer, np.ones((1, 4)))


def test_what_keras_is_in_the_middle_of(tmp_path):
    seen = {}

    class Spy(keras.layers.Identity):
        def call(self, x):
            seen["outermost"] = _compat.outermost_layer()
            return x

        def get_config(self):
            seen.setdefault("h5", []).append(_compat.is_saving_legacy_h5())
            return super().get_config()

    class Model(keras.Sequential):
        def evaluate(self, *args, **kwargs):
            seen.setdefault("validating", []).append(_compat.is_validating(kwargs))
            return super().evaluate(*args, **kwargs)

    model, x = Model([keras.Input((2,)), Spy(), keras.layers.Dense(2)]), np.ones((1, 2))
    model.get_config(), model.save(tmp_path / "model.h5")
    model.compile("sgd", "mse", run_eagerly=True)
    model.fit(x, x, validation_data=(x, x), verbose=0), model.evaluate(x, x, verbose=0)
    assert seen == {"outermost": model, "h5": [False, True], "validating": [True, False]}
    assert _compat.outermost_layer() is None


def test_callbacks_know_that_higher_accuracy_is_better():
    model, x = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]), np.eye(2)
    model.compile("sgd", "mse", metrics=[CapsuleAccuracy(name="right")], run_eagerly=True)
    model.fit(x, x, callbacks=[stopping := keras.callbacks.EarlyStopping("right")], verbose=0)
    assert stopping.monitor_op(1, 0)


def test_an_optimiser_works_out_its_step_size_once():
    calls = []

    class Counting(ScheduledAdam):
        def _step_size(self, learning_rate):
            calls.append(1)
            return super()._step_size(learning_rate)

    variables = [keras.Variable(np.ones(2, "float32")) for _ in range(3)]
    Counting().apply([keras.ops.ones(2)] * 3, variables)
    assert len(calls) == 1


def test_a_clone_is_noticed():
    seen = []

    class Watchful(_compat.Model):
        def _about_to_be_cloned(self):
            seen.append("cloned")

    model = Watchful(x := keras.Input((3,)), keras.layers.ReLU()(x))
    model(x), model(np.ones((1, 3)))
    assert "cloned" not in seen
    keras.models.clone_model(model)
    assert seen[-1] == "cloned"


@pytest.mark.parametrize("xla", [False, True])
def test_only_the_automatic_choice_of_xla_is_stored_as_auto(xla):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.compile("adam", "mse", jit_compile=xla)
    _compat.store_jit_as_auto(model)
    expected = "auto" if xla == _compat.auto_jit(model) else xla
    assert model.get_compile_config()["jit_compile"] == expected


@pytest.mark.slow
@pytest.mark.parametrize("switch", ["0", "1"])
def test_onednn_is_known_to_be_on_or_off(switch):
    code = "from keras_capsules import _compat; print(int(_compat.uses_onednn()))"
    assert (
        run(sys.executable, "-c", code, env={"TF_ENABLE_ONEDNN_OPTS": switch}).stdout[0] == switch
    )


def test_xla_and_the_gradient_registry():
    import tensorflow as tf
    from tensorflow.python.framework import ops

    for xla in (False, True):
        assert tf.function(lambda: _compat.in_xla(), jit_compile=xla, autograph=False)() == xla
    before = set(ops._gradient_registry.list())
    with _compat.forgetting_gradients():
        tf.function(tf.custom_gradient(lambda x: (x, tf.negative)), autograph=False)(tf.ones(1))
        assert len(ops._gradient_registry.list()) > len(before)
    assert set(ops._gradient_registry.list()) == before


def test_a_builder_downloads_while_requests_stays_untouched(offline_tfds, tmp_path, monkeypatch):
    send, untouched = requests.adapters.HTTPAdapter.send, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            untouched.append(requests.adapters.HTTPAdapter.send is send)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"pixels")

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    builder = offline_tfds.builder("mnist")
    _compat.limit_download_waits(builder, 5)
    manager = builder._make_download_manager(tmp_path, offline_tfds.download.DownloadConfig())
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            file = manager.download(f"http://127.0.0.1:{server.server_port}/images.bin")
        finally:
            server.shutdown()
    assert file.read_bytes() == b"pixels"
    assert untouched == [True, True]


def test_which_graph_is_being_traced_and_pausing_every_tape(tmp_path):
    import tensorflow as tf

    seen = []

    def note(x):
        if tf.inside_function():
            seen.append((_compat.in_replica_step(), _compat.is_saving_model()))
        return x

    model, x = (
        keras.Sequential([keras.Input((2,)), keras.layers.Lambda(note, (2,))]),
        tf.ones((1, 2)),
    )
    model.compile(loss="mse")
    module = tf.Module()
    module.call = tf.function(note, [tf.TensorSpec((1, 2))])
    for act, expected in [
        (lambda: model.predict(x, verbose=0), (True, False)),
        (lambda: model.evaluate(x, x, verbose=0), (True, False)),
        (lambda: tf.function(note)(x), (False, False)),
        (lambda: tf.saved_model.save(module, str(tmp_path)), (False, True)),
    ]:
        seen.clear()
        act()
        assert seen[-1] == expected
    with tf.GradientTape() as tape:
        tape.watch(x)
        with _compat.unrecorded():
            y = x * 2
    assert tape.gradient(y, x) is None
