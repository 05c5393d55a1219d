import json
import sys

import keras
import numpy as np
import pytest
from helpers import ROOT, assert_close, compute, numpy, run, separable, tiny_model

X, Y = separable(8, (20, 19, 3), 4)
COMMON = {
    "class_names": list("abcd"),
    "pixel_range": (0, 200),
    "standardize": True,
    "routing_iterations": 2,
}
ARGUMENTS = {
    "capsnet": {"leaky": True, "learn_prior": True, "algorithm": "transform", "multi_label": True},
    "stm": {
        "num_shared_matrices": 3,
        "per_type": False,
        "l2_weight": 0.01,
        "dtype": "mixed_bfloat16",
    },
    "matrix": {"inverse_temperature": (0.5, 2), "coordinate_addition": False, "margin_end": 0.7},
}
RELOAD = """
import json, sys, keras, numpy as np, keras_capsules
stored = dict(np.load("arrays.npz"))
for kind in sys.argv[1:]:
    model = keras.saving.load_model(f"{kind}.keras")
    model.run_eagerly = True
    print(json.dumps(model.get_config()))
    model.train_on_batch(stored["x"], stored["y"])
    np.savez(f"{kind}.npz", *model.get_weights())
"""


@pytest.mark.slow
@pytest.mark.eager
@pytest.mark.as_installed
def test_training_goes_on_in_a_new_process(tmp_path):
    models = {kind: tiny_model(kind, **COMMON, **ARGUMENTS[kind]) for kind in ARGUMENTS}
    for kind, model in models.items():
        model.compile(schedule_steps=5)
        model.train_on_batch(X, Y)
        model.save(tmp_path / f"{kind}.keras")
    np.savez(tmp_path / "arrays.npz", x=X, y=Y)
    configs = run(sys.executable, "-c", RELOAD, *models, cwd=tmp_path).stdout.splitlines()
    for (kind, model), config in zip(models.items(), configs, strict=True):
        given = json.loads(json.dumps({**COMMON, **ARGUMENTS[kind]}))
        assert given.items() <= json.loads(config).items()
        model.train_on_batch(X, Y)
        with np.load(tmp_path / f"{kind}.npz") as theirs:
            for actual, expected in zip(theirs.values(), model.get_weights(), strict=True):
                assert_close(actual, expected, 1e-3)


@pytest.mark.parametrize("kind", ARGUMENTS)
@pytest.mark.eager
def test_files_from_release_0_1_still_load_and_train(kind):
    folder = ROOT / "tests" / "released" / "0.1"
    model = keras.saving.load_model(folder / f"{kind}.keras")
    with np.load(folder / "outputs.npz") as stored:
        assert_close(compute(model, stored["x"]), stored[kind], 1e-4)
        logs = model.fit(stored["x"], stored["y"], verbose=0).history
        assert logs["loss"][0] == pytest.approx(stored[f"{kind}_loss"], rel=1e-3)
    assert numpy(model.optimizer.iterations) == 4
    assert model.get_compile_config()["jit_compile"] == "auto"


@pytest.mark.parametrize("scale", [None, "linear", 0.3])
def test_weights_keep_their_answers_in_a_model_with_another_vote_scale(scale, tmp_path):
    x = np.random.default_rng(0).uniform(0, 255, (2, 20, 19, 3))
    source, target = (tiny_model("stm", primary_types=8, vote_scale=s) for s in (scale, 0.01))
    source.save_weights(tmp_path / "model.weights.h5")
    target.load_weights(tmp_path / "model.weights.h5")
    assert np.ptp(compute(source, x)) > 0.001
    assert_close(compute(target, x), compute(source, x), 1e-5)
