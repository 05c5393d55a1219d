"""Classify image files with a .tflite export. Needs only ai-edge-litert, NumPy and Pillow."""

import argparse
import json
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image, ImageOps


def read_image(file: str, height: int, width: int, channels: int, way: str) -> np.ndarray:
    """Pixels in 0..255, prepared as in training."""
    image = ImageOps.exif_transpose(Image.open(file))
    if image.mode.startswith("I"):  # 16 bits
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype("uint8"))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    if way == "crop":
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    scales = sorted([height / image.height, width / image.width])
    sizes = [tuple(max(round(side * scale), 1) for side in image.size) for scale in scales]
    size = sizes[0] if way == "pad" and sizes[1] != (width, height) else (width, height)
    pixels = np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.BILINEAR), "float32"))
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    result = np.full((height, width, channels), np.sort(border, axis=0)[len(border) // 2])
    top, left = (height - size[1]) // 2, (width - size[0]) // 2
    result[top : top + size[1], left : left + size[0]] = pixels
    return result


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("images", nargs="+")
args = parser.parse_args()

about = json.loads(args.model.with_suffix(".classes.json").read_text())
if about.get("raw_values"):
    parser.error("this model takes values as they are stored: pass it float32 arrays of them")
way = about.get("reading", {}).get("resize", "stretch")
low, high = about["pixel_range"]
run = Interpreter(str(args.model)).get_signature_runner()
shape = run.get_input_details()["image"]["shape"][1:]
if about.get("input") == "any_size":
    parser.error("this file resizes by itself: pass it uint8 RGB pixels of any size")

for file in args.images:
    pixels = read_image(file, *shape, way)
    image = low + (high - low) * pixels[None] / 255
    scale, zero = run.get_input_details()["image"]["quantization"]
    if scale:  # the file is wholly in int8
        outputs = run(image=np.rint(image / scale + zero).clip(-128, 127).astype("int8"))
        scale, zero = run.get_output_details()["scores"]["quantization"]
        outputs["scores"] = (outputs["scores"].astype("float32") - zero) * scale
    else:
        outputs = run(image=image)
    best = outputs.get("predicted", outputs["scores"])[0].argmax()  # by a threshold, if it has one
    print(file, about["class_names"][best], f"{outputs['scores'][0, best]:.4f}")
