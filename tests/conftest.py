import gc
import os
from unittest import mock

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The tests' tensors are tiny, and several test processes share the cores.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ["NO_GCE_CHECK"] = "true"

import keras
import pytest

from _keras_capsules_cli import main
from keras_capsules.training import _results

gc.set_threshold(50_000, 20, 20)  # tracing allocates so much that collections add up


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """Importing a script sets TensorFlow's variables, which must not reach the tests.

    A new process would take other kernels than this one, which has loaded TensorFlow already.
    """
    with mock.patch.dict(os.environ):
        return (yield)


@pytest.fixture(autouse=True, scope="module")
def settled_heap():
    """Keras and searches collect garbage in full, which takes seconds once many graphs exist."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_environment():
    """Running a script sets those variables too."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture
def offline_tfds(tmp_path, monkeypatch):
    """tensorflow-datasets with an empty folder of its own and no cloud look-ups."""
    import tensorflow_datasets as tfds

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    assert tfds.builder("mnist").data_dir.startswith(str(tmp_path))  # never the user's own copy
    return tfds


@pytest.fixture
def cli(capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def call(*arguments, status=0):
        found = main(list(map(str, arguments)))
        output = capsys.readouterr()
        assert found == status, output.err
        return output.err if status else output.out

    return call


@pytest.fixture
def no_export(monkeypatch):
    monkeypatch.setattr(_results, "export_saved_model", lambda *args, **kwargs: None)


@pytest.fixture
def with_blobs(monkeypatch):
    """Reports show reconstructions even from a decoder that has hardly learned."""
    monkeypatch.setattr("keras_capsules.plotting._sections._LEAST_DETAIL", float("-inf"))
