"""Classify JPEG and PNG files with an exported SavedModel. Needs only TensorFlow."""

import argparse
from pathlib import Path

import tensorflow as tf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path, help="a SavedModel, or the run folder that holds one")
parser.add_argument("images", type=Path, nargs="+")
args = parser.parse_args()

folder = args.model / "saved_model" if (args.model / "saved_model").is_dir() else args.model
model = tf.saved_model.load(str(folder))
if "from_bytes" not in model.signatures:
    parser.error("this SavedModel takes no files. If it is for 8-bit images, export it again")

for file in args.images:
    result = model.signatures["from_bytes"](data=tf.constant([file.read_bytes()]))
    score = result["scores"][0, result["class_id"][0]].numpy()
    remark = ["unfamiliar"] if result.get("familiarity", [1])[0] < 0.05 else []
    print(file, result["class_name"].numpy()[0].decode(), f"{score:.4f}", *remark)
