"""Classify image files with an exported SavedModel. Needs only TensorFlow.

TensorFlow reads JPEG, PNG, BMP and WebP, and ignores EXIF rotation. For pixels exactly as in
training, prepare them as `predict_tflite.py` does.
"""

import argparse
import json
from pathlib import Path

import tensorflow as tf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path, help="a SavedModel, or the run folder that holds one")
parser.add_argument("images", nargs="+")
args = parser.parse_args()

folder = args.model / "saved_model" if (args.model / "saved_model").is_dir() else args.model
about = json.loads((folder / "assets.extra/classes.json").read_text())
if about.get("raw_values"):
    parser.error("this model takes values as they are stored: pass it float32 arrays of them")
way = about.get("reading", {}).get("resize", "stretch")
low, high = about["pixel_range"]
model = tf.saved_model.load(str(folder))
serve = model.signatures["serving_default"]
_, height, width, channels = serve.inputs[0].shape

for file in args.images:
    image = tf.io.decode_image(tf.io.read_file(file), channels=3, expand_animations=False)
    if way == "crop":
        scale = min(image.shape[0] / height, image.shape[1] / width)
        image = tf.image.resize_with_crop_or_pad(image, round(height * scale), round(width * scale))
    image = tf.image.resize(image, (height, width), "bilinear", way == "pad", antialias=True)
    border = tf.concat([image[0], image[-1], image[:, 0], image[:, -1]], axis=0)
    colour = tf.sort(border, axis=0)[len(border) // 2]
    image = tf.image.resize_with_crop_or_pad(image - colour, height, width) + colour
    if channels == 1:
        image = tf.image.rgb_to_grayscale(image)
    result = serve(image=low + (high - low) * image[None] / 255)
    score = result["scores"][0, result["class_id"][0]].numpy()
    print(file, result["class_name"].numpy()[0].decode(), f"{score:.4f}")
