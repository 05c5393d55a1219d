"""Keras is imported only where it is needed, so that xdist's main process starts without it."""

import gc
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
from compilers import quick_xla_flags
from tensorflow_modes import as_in_a_test

from _keras_capsules_cli import main

gc.set_threshold(500_000, 20, 20)  # tracing allocates so much that collections add up

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")  # as the commands do
os.environ["NO_GCE_CHECK"] = "true"
# The tests' tensors are tiny, and several test processes share the cores.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("XLA_FLAGS", quick_xla_flags(os.environ.get("KERAS_BACKEND")))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """Importing a script sets TensorFlow's variables, which must not reach the tests.

    A new process would take other kernels than this one, which has loaded TensorFlow already.
    """
    import keras  # noqa: F401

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


@pytest.fixture(autouse=True, scope="session")
def path_of_new_processes():
    """They find this checkout, and `startup/sitecustomize.py`."""
    tests = Path(__file__).parent
    paths = [tests / "startup", tests.parent, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)


@pytest.fixture(autouse=True, scope="session")
def compiled_once(tmp_path_factory):
    """JAX reuses what it has compiled for an equal function, in this process and its children."""
    options = {
        "jax_compilation_cache_dir": str(tmp_path_factory.mktemp("jax")),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in options.items():
        os.environ[name.upper()] = str(value)
        if "jax" in sys.modules:
            sys.modules["jax"].config.update(name, value)


@pytest.fixture(autouse=True)
def fresh_keras():
    import keras

    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture(autouse=True)
def tensorflow_mode(request):
    """How TensorFlow runs within a test. `pyproject.toml` explains the two marks.

    Without a mark, it leaves out the preparations that tiny tensors never repay: Grappler's passes
    over each graph, a function around each eager op, and a stack trace for each op of a graph.
    Shared fixtures and new processes keep them.
    """
    marks = {mark.name for mark in request.node.iter_markers()}
    with as_in_a_test(as_installed="as_installed" in marks, eager="eager" in marks):
        yield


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
    monkeypatch.setattr("keras_capsules.training._scoring.export_saved_model", lambda *a, **k: None)


@pytest.fixture
def with_blobs(monkeypatch):
    """Reports show reconstructions even from a decoder that has hardly learned."""
    monkeypatch.setattr("keras_capsules.plotting._report._MIN_DETAIL", float("-inf"))
