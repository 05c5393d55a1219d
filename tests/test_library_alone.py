"""The library works without the toolbox, which loads when it is first used."""

import importlib.util
import os
import subprocess
import sys

import pytest

import keras_capsules as kc

TOOLBOX = ("data", "evaluation", "plotting", "training", "tuning")
# Keras itself needs SciPy on JAX, and rich everywhere.
DEPENDENCIES = (
    "PIL ai_edge_litert keras_tuner llvmlite matplotlib openpyxl pandas psutil scipy sklearn "
    "tensorboard tensorflow_datasets tifffile xxhash jax"
)
OTHER_BACKENDS = {"tensorflow": "torch filelock", "jax": "tensorflow torch", "torch": "tensorflow"}
PROGRAM = """
import sys
from importlib.machinery import PathFinder


class WithoutBlocked(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in sys.argv[2:] else super().find_spec(name, path, target)


sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutBlocked

import numpy as np
import keras_capsules as kc

labels = np.arange(32) % 2
images = np.random.default_rng(0).uniform(0, 50, (32, 8, 8, 1)) + 200 * labels[:, None, None, None]
model = kc.CapsNet((8, 8, 1), 2, stem="compact", stem_filters=2, primary_types=2)
model.compile()
losses = model.fit(images, labels, batch_size=16, epochs=6, verbose=0).history["loss"]
assert losses[-1] < losses[0], losses
model.save(sys.argv[1])
before, after = (m.predict(images, verbose=0) for m in (model, kc.load_model(sys.argv[1])))
np.testing.assert_array_equal(after, before)
assert not sys.modules.keys() & set(sys.argv[2:])
print(*{name.split(".")[1] for name in sys.modules if name.startswith("keras_capsules.")})
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", OTHER_BACKENDS)
def test_a_capsnet_trains_with_only_keras_and_one_backend(backend, tmp_path):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"needs {backend}")
    blocked = {*DEPENDENCIES.split(), *OTHER_BACKENDS[backend].split()}
    blocked -= {"jax", "scipy"} if backend == "jax" else set()
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path / "model.keras", *blocked],
        env={**os.environ, "KERAS_BACKEND": backend},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    loaded = set(result.stdout.split())
    assert "layers" in loaded
    assert not loaded & {*TOOLBOX, "cli"}


@pytest.mark.parametrize("name", TOOLBOX)
def test_the_toolbox_loads_on_first_use(name, monkeypatch):
    monkeypatch.delitem(vars(kc), name, raising=False)
    assert name in dir(kc)
    assert getattr(kc, name).__name__ == f"keras_capsules.{name}"


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'trainer'"):
        _ = kc.trainer
