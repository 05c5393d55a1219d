"""Several devices and several processes must train as one device does."""

import csv
import json
import os
import sys

import keras
import own_code
import pytest
from compilers import quick_xla_flags
from helpers import ROOT, TINY, assert_close, finish, free_port, run, save_npz, start

from keras_capsules import data, training

pytestmark = pytest.mark.slow

SHAPE = (18, 20, 1)
RECIPES = {
    # The paper stem has no batch normalisation.
    "stm": {
        "arguments": {
            **TINY,
            "stem": "paper",
            "num_shared_matrices": 2,
            "l2_weight": 0.01,
            "routing_iterations": 2,
        },
        "muon": True,
    },
    "own": {"model": "custom", "muon": True},
    "matrix": {
        "model": "matrix",
        "arguments": {"conv_filters": 4, "capsule_types": [2, 2, 2], "routing_iterations": 2},
    },
}
COMMON = {"epochs": 2, "batch_size": 8, "learning_rate": 1e-3}
SCRIPT = """
import json, sys, keras, tensorflow as tf
from keras_capsules import data, training
from keras_capsules.training import _scoring
mode, source, output, recipes = sys.argv[1:]
if mode == "devices":
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
else:
    strategy = training.distribution_strategy()
assert strategy.num_replicas_in_sync == 2
for name, settings in json.loads(recipes).items():
    recipe, folder, model = training.Recipe(**settings), f"{output}/{name}", None
    if recipe.model == "custom":  # built outside the strategy's scope
        import own_code
        keras.utils.set_random_seed(0)
        model = own_code.build((18, 20, 1), 3)
    training.train(data.load(source), folder, model=model, recipe=recipe, strategy=strategy)
    if model is not None:
        best = keras.saving.load_model(f"{folder}/model.keras").get_weights()
        assert all((a == b).all() for a, b in zip(model.get_weights(), best))
    _scoring.export = lambda *args: None  # the first run has shown it
"""


def assert_same_run(*folders):
    for row, wanted in zip(
        *(csv.DictReader((f / "history.csv").read_text().splitlines()) for f in folders),
        strict=True,
    ):
        assert {k: float(v) for k, v in row.items()} == pytest.approx(
            {k: float(v) for k, v in wanted.items()}, abs=2e-5
        )
    models = [keras.saving.load_model(folder / "checkpoint.keras") for folder in folders]
    # Adam's moments are compared too: its update alone would hide a wrongly scaled gradient.
    for pair in zip(
        *(m.get_weights() + [v.numpy() for v in m.optimizer.variables] for m in models), strict=True
    ):
        assert_close(*pair, 2e-3)


@pytest.mark.eager
@pytest.mark.parametrize(
    ("mode", "names"), [("processes", ["stm"]), ("devices", ["own", "matrix"])]
)
def test_the_same_loss_and_update_as_one_device(mode, names, tmp_path, no_export):
    source = save_npz(tmp_path / "data.npz", count=20, shape=SHAPE)
    recipes = {name: {**RECIPES[name], **COMMON} for name in names}
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "tests")])  # for `own_code`
    command, several = (sys.executable, "-c", SCRIPT, mode, source), tmp_path / "several"
    finish(
        *(
            start(
                *command,
                several / str(i),
                json.dumps(recipes),
                env={"TF_CONFIG": json.dumps(config), "PYTHONPATH": path},
            )
            for i, config in enumerate(configs if mode == "processes" else [{}])
        )
    )
    assert [path.name for path in several.iterdir()] == ["0"]  # only the chief writes
    assert (several / "0" / names[0] / "saved_model/saved_model.pb").is_file()
    for name, recipe in recipes.items():
        keras.utils.set_random_seed(0)
        model = own_code.build(SHAPE, 3) if name == "own" else None
        training.train(
            data.load(source), tmp_path / name, model=model, recipe=training.Recipe(**recipe)
        )
        assert_same_run(several / "0" / name, tmp_path / name)


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_three_replicas_at_batch_64(backend, tmp_path):
    flags = f"{quick_xla_flags(backend)} --xla_force_host_platform_device_count=3"
    env = {"KERAS_BACKEND": backend, "XLA_FLAGS": flags}
    output = run(sys.executable, ROOT / "tests/three_replicas.py", tmp_path, env=env).stdout
    assert output.count("the same update") == (3 if backend == "tensorflow" else 2)
