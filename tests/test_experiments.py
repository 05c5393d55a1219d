"""The experiment scripts, on a few generated images."""

import json
import sys

import attacks
import compare_routings
import keras
import multimnist
import numpy as np
import pytest
import residual_capsules
import robustness
import segmentation
import smallnorb
import stm_tables
import text
import turning
from formats import write_smallnorb
from helpers import TINY, needs_tensorflow, normal, numpy, save_npz
from PIL import Image

from keras_capsules import data
from keras_capsules.losses import SpreadLoss

pytestmark = [pytest.mark.slow, pytest.mark.eager]


@pytest.fixture
def digits(tmp_path):
    return save_npz(tmp_path / "digits.npz", count=60, shape=(12, 12, 1))


def run_script(script, monkeypatch, digits, *options):
    output = digits.with_name("results.json")
    monkeypatch.setattr(sys, "argv", ["", f"--data={digits}", f"--output={output}", *options])
    script.main()
    return json.loads(output.read_text())["rows"]


def test_tables_resume_and_keep_other_results(monkeypatch, digits):
    monkeypatch.setattr(stm_tables, "VARIANTS", {"tiny": TINY, "softmax head": None})
    rows = run_script(stm_tables, monkeypatch, digits, "--epochs=1", "--seeds=1")
    assert list(rows) == ["tiny, seed 0", "softmax head, seed 0"]
    monkeypatch.setattr(stm_tables, "train", lambda *args: pytest.fail("trained again"))
    assert run_script(stm_tables, monkeypatch, digits, "--epochs=1", "--seeds=1") == rows
    with pytest.raises(SystemExit, match="other results"):
        run_script(stm_tables, monkeypatch, digits, "--epochs=2", "--seeds=1")


def test_multimnist_overlaps_two_different_classes(monkeypatch, digits):
    images, sources, labels = multimnist.overlap(
        data.load(digits).train, 50, np.random.default_rng(0)
    )
    assert images.shape == (50, 20, 20, 1)
    assert (labels[0] != labels[1]).all()
    assert (images == np.minimum(sources[0] + sources[1], 1)).all()
    rows = run_script(multimnist, monkeypatch, digits, "--steps=1", "--test-images=4")
    assert len(rows) == 2
    assert digits.with_name("results.png").exists()


def linear_model():
    model = keras.Sequential(
        [keras.Input((1, 1, 2)), keras.layers.Flatten(), keras.layers.Dense(3, "softmax")]
    )
    model.set_weights([np.array([[1, 3, 0], [2, 1, 4]]) / 10, np.zeros(3)])
    return model


@needs_tensorflow
@pytest.mark.parametrize("steps", [1, 4, "search"])
def test_an_attack_moves_towards_the_best_wrong_class_and_stays_in_range(steps):
    x, y = np.array([[50, 1], [1, 50]], "float32").reshape(2, 1, 1, 2), np.array([0, 0])
    if steps == "search":
        attacked = attacks.random_search(linear_model(), x, y, 2, 20)
    else:
        attacked = attacks.sign_attack(linear_model(), attacks.gap, x, y, 2, steps)
    assert attacked.reshape(2, 2).tolist() == [[52, 0], [0, 52]]


@needs_tensorflow
def test_the_attacks_count_vanished_gradients_and_transfer(monkeypatch, digits):
    model, x = linear_model(), np.array([[[[200, 0]]], [[[3, 1]]]], "float32")
    assert attacks.share_without_gradient(model, SpreadLoss(margin=0.9), x, np.array([1, 1])) == 0.5
    assert attacks.share_without_gradient(model, attacks.gap, x, np.array([1, 1])) == 0
    files = [str(digits.with_name(f"{name}.keras")) for name in "ab"]
    model = keras.Sequential([keras.Input((12, 12, 1)), keras.layers.Rescaling(1 / 255)])
    model.add(keras.layers.Flatten())
    model.add(keras.layers.Dense(3, "softmax"))
    for file in files:
        model.save(file)
    options = [*files, "--steps=2", "--queries=1", "--epsilons", "255"]
    row = run_script(attacks, monkeypatch, digits, *options)["epsilon 255, seed 0"]
    assert row["iterated"] == row["iterated on the other model"] == [0, 0]


def test_robustness_scores_every_set(digits, monkeypatch):
    seen, score = [], robustness.accuracy
    monkeypatch.setattr(robustness, "accuracy", lambda *args: seen.append(args) or score(*args))
    loaded = data.load(digits)
    scores = robustness.measure("CNN", loaded, 4)["accuracy"]
    assert list(scores) == ["upright", "affine"]
    (model, upright, labels), (_, affine, _) = seen
    assert (labels == loaded.test.labels[:4]).all()
    ink = upright.sum(axis=(1, 2, 3))
    assert (ink == loaded.test.images[:4].sum(axis=(1, 2, 3))).all()
    assert (affine != upright).any(axis=(1, 2, 3)).all()
    assert affine.sum(axis=(1, 2, 3)) == pytest.approx(ink, rel=0.5)
    right = [numpy(model(images)).argmax(axis=1) == labels for images in (upright, affine)]
    assert list(scores.values()) == list(np.mean(right, axis=1))


def test_the_comparison_prints_a_row_from_all_tasks(digits, monkeypatch, capsys):
    monkeypatch.setattr(compare_routings, "CONTENDERS", {"CNN": 1e-2})
    monkeypatch.setattr(compare_routings, "in_own_process", lambda function, *a: function(*a))
    monkeypatch.setattr(compare_routings, "TIMED_STEPS", 3)
    options = [f"--{name}={digits}" for name in ("svhn", "mnist")]
    options += [f"--output={digits.with_name('rows.json')}", "--steps=2", "--seeds=1"]
    monkeypatch.setattr(sys, "argv", ["", *options, "--test-images=4"])
    compare_routings.main()
    row = json.loads(digits.with_name("rows.json").read_text())["rows"]["CNN, seed 0"]
    cells = " | ".join(f"{row[task]:.1f} ± 0.0" for task in compare_routings.TASKS)
    assert f"| CNN | {cells} |" in capsys.readouterr().out


def test_the_contenders_have_like_budgets():
    built = (
        compare_routings.build(n, (32, 32, 3), 10, False, 2) for n in compare_routings.CONTENDERS
    )
    sizes = [model.count_params() for model in built]
    assert max(sizes) < 1.06 * min(sizes)


def test_a_residual_block_adds_its_input():
    capsules = keras.Input((5, 4))
    block, x = keras.Model(capsules, residual_capsules.block(capsules)), normal(2, 5, 4)
    assert 0 < np.linalg.norm(numpy(block(x)) - x, axis=-1).max() < 1
    assert residual_capsules.build((12, 12, 1), 3, blocks=1).output_shape == (None, 3)


def test_models_are_compared_at_a_familiar_error_that_all_reach():
    curves = [[[0.3, 0.5], [0.11, 0.4], [0.02, 0.2]], [[0.2, 0.6], [0.1, 0.3], [0.15, 0.1]]]
    assert smallnorb.matched(curves) == [[0.11, 0.4], [0.1, 0.3]]


def test_settings_are_scored_on_toys_that_were_left_out(tmp_path, monkeypatch, capsys, no_export):
    write_smallnorb(tmp_path)
    for file in tmp_path.glob("*testing*"):
        file.unlink()
    monkeypatch.setattr(smallnorb, "SETTINGS", {"CNN": {"tiny": {"stem_filters": 2}}})
    monkeypatch.setattr(smallnorb, "LEFT_OUT", [(9,)])
    monkeypatch.setattr("keras_capsules.data.layouts._registered", {})
    options = ["settings", str(tmp_path), "--epochs=1", f"--output={tmp_path / 'rows.json'}"]
    monkeypatch.setattr(sys, "argv", ["", *options])
    smallnorb.main()
    (score,) = json.loads((tmp_path / "rows.json").read_text()).values()
    assert capsys.readouterr().out == f"CNN, tiny, 1 epochs: {score:.1%}\n"


def test_an_angles_error_goes_the_short_way_round():
    errors = turning.angle_errors(
        np.array([350, 10, 0]), np.array([25, 5, 180]), np.array([30] * 3)
    )
    assert errors.tolist() == [5, 35, 150]


def test_the_losses_are_compared_on_validation_images(digits, monkeypatch, capsys):
    options = ["--classes=2", "--images=5", "--steps=2", "--models=equivariant"]
    output = digits.with_name("rows.json")
    monkeypatch.setattr(sys, "argv", ["", "losses", str(digits), *options, f"--output={output}"])
    turning.main()
    held_out = np.count_nonzero(data.load(digits).validation.labels < 2)
    rows = json.loads(output.read_text())
    assert list(rows) == [
        f"{digits}, 2 classes, 10 and {held_out} images, equivariant, {loss}, 2 steps"
        for loss in ("margin", "cross_entropy")
    ]
    assert capsys.readouterr().out == "".join(
        f"{k}: {v['accuracy']:.1f}%\n" for k, v in rows.items()
    )


def test_segmentation_joins_masks_and_exports_the_capsules(tmp_path, monkeypatch, capsys):
    rng = np.random.default_rng(0)
    for number in range(30):
        (folder := tmp_path / "scans" / ("benign", "normal")[number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(rng.integers(256, size=(32, 32), dtype="uint8")).save(
            folder / f"x ({number}).png"
        )
        for part, row in (("mask", 3), ("mask_1", 9)):
            mask = np.zeros((32, 32), "uint8")
            mask[row] = 255 * (folder.name == "benign")
            Image.fromarray(mask).save(folder / f"x ({number})_{part}.png")
    masks = np.concatenate([y for _, y in segmentation.load(tmp_path / "scans", 32)])
    assert masks.sum(axis=(1, 2, 3)).tolist() == [64] * 15
    assert numpy(
        segmentation.hard_dice(masks[:1], masks[:1] * (np.arange(32) < 5)[:, None, None])
    ) == pytest.approx(2 / 3)
    exported = []
    monkeypatch.setattr(segmentation.kc, "export_tflite", lambda *a, **k: exported.append(a[0]))
    options = ["--side=32", "--epochs=1", "--rates=0.01", f"--output={tmp_path / 'm.tflite'}"]
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "scans"), *options])
    segmentation.main()
    assert capsys.readouterr().out.count("test Dice") == 2
    plain = segmentation.u_net(32, capsules=False)
    assert exported[0].count_params() == pytest.approx(plain.count_params(), rel=0.01)
    assert any("Capsule" in type(layer).__name__ for layer in exported[0].layers)


def test_text_trains_both_models_and_ignores_the_padding(tmp_path, monkeypatch, capsys):
    for ending, word in (("neg", "dull"), ("pos", "fine")):
        lines = [f"a {word} film {k} ." for k in [*range(20), 0]]
        (tmp_path / f"rt-polarity.{ending}").write_text("\n".join([*lines, ""]))
    monkeypatch.setattr(text, "LENGTH", 5)
    assert [len(y) for _, y in text.load(tmp_path)[0]] == [28, 4, 8]
    options = ["--epochs=1", "--rates=0.01", "--seeds=1", f"--output={tmp_path / 'm.tflite'}"]
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), *options])
    text.main()
    assert capsys.readouterr().out.count("test ") == 2
    assert (tmp_path / "m.tflite").exists()
    assert "dull" in json.loads((tmp_path / "m.words.json").read_text())
    for capsules in (False, True):
        model = text.classifier(9, capsules, 0.01)
        padded, bare = (numpy(model(np.array([x]))) for x in ([3, 4, 0, 0], [3, 4]))
        np.testing.assert_allclose(padded, bare, atol=1e-6)
