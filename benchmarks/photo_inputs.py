"""How often the exports that take photos give the class that `keras-capsules predict` gives.

It copies 500 photos, and stores half of them with an EXIF rotation. The run's model then takes them
with each way of resizing. The exports run in a process that cannot import keras_capsules.
"""

import argparse
import csv
import dataclasses
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps


def run_exports(folder: Path, photos: Path) -> dict[str, list[str]]:
    sys.modules["keras_capsules"] = None
    import mediapipe as mp
    import onnxruntime
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter
    from mediapipe.tasks.python import BaseOptions, vision

    files = sorted(photos.iterdir())
    images = [np.asarray(ImageOps.exif_transpose(Image.open(x)).convert("RGB")) for x in files]
    names = json.loads((folder / "any.classes.json").read_text())["class_names"]
    saved = tf.saved_model.load(str(folder / "saved"))
    lite = Interpreter(str(folder / "any.tflite")).get_signature_runner()
    onnx = onnxruntime.InferenceSession(folder / "any.onnx")
    scores = {
        "from_bytes": [
            saved.signatures["from_bytes"](data=tf.constant([x.read_bytes()]))["scores"]
            for x in files
        ],
        "from_image": [
            saved.signatures["from_image"](image=tf.constant(x[None]))["scores"] for x in images
        ],
        "TFLite": [lite(image=x[None])["scores"] for x in images],
        "ONNX": [onnx.run(["scores"], {"image": x[None]})[0] for x in images],
    }
    answers = {form: [names[np.argmax(x)] for x in rows] for form, rows in scores.items()}
    options = vision.ImageClassifierOptions(BaseOptions(str(folder / "mediapipe.tflite")))
    with vision.ImageClassifier.create_from_options(options) as classifier:
        resized = (mp.Image(mp.ImageFormat.SRGB, x) for x in np.load(folder / "resized.npy"))
        heads = [classifier.classify(x).classifications[0] for x in resized]
    return {**answers, "MediaPipe": [head.categories[0].category_name for head in heads]}


def copy_photos(source: Path, folder: Path) -> list[Path]:
    rng = np.random.default_rng(0)
    for number, file in enumerate(rng.permutation(sorted(source.rglob("*.jpg")))[:500]):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 1 if number % 2 else int(rng.integers(2, 9))
        Image.open(file).save(folder / f"{number:03}.jpg", exif=exif)
    return sorted(folder.iterdir())


def output_of(*arguments: object) -> list[str]:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True
    ).stdout.splitlines()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run of a capsule network on colour photos")
    parser.add_argument("photos", type=Path, help="a folder with .jpg files")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(run_exports(args.run, args.photos)))
        return
    import keras_capsules as kc

    model = kc.load_model(args.run)
    with tempfile.TemporaryDirectory() as scratch:
        (photos := Path(scratch, "photos")).mkdir()
        files = copy_photos(args.photos, photos)
        for resize in ("pad", "crop", "stretch"):
            (folder := Path(scratch, resize)).mkdir()
            model.reading = dataclasses.replace(model.reading, resize=resize)
            model.save(folder / "model.keras")
            kc.export_saved_model(model, folder / "saved", verbose=False)
            kc.export_onnx(model, folder / "any.onnx", any_size=True, verbose=False)
            kc.export_tflite(model, folder / "any.tflite", any_size=True, verbose=False)
            kc.export_tflite(model, folder / "mediapipe.tflite", target="mediapipe", verbose=False)
            np.save(folder / "resized.npy", [kc.data.read_image(file, model) for file in files])
            table = output_of(
                "-m", "_keras_capsules_cli", "predict", folder / "model.keras", photos
            )
            expected = np.array([row["class_name"] for row in csv.DictReader(table)])
            answers = json.loads(output_of(__file__, folder, photos, "--child")[-1])
            shares = (f"{form} {(expected == x).mean():.1%}" for form, x in answers.items())
            print(f"{resize}:", ", ".join(shares), flush=True)


if __name__ == "__main__":
    main()
