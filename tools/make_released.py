"""Write the files that guard a release's formats: python tools/make_released.py tests/released/X

Run it once for a release that changes a format. Never rewrite an earlier release's files.
"""

import shutil
import sys
from pathlib import Path

import keras
import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from helpers import TINY, numpy, save_npz, separable, tiny_model

from keras_capsules import data, training, tuning


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    keras.utils.set_random_seed(0)
    x, y = separable(6, (19, 21, 1), 3)
    arrays = {"x": x, "y": y}
    for kind in ("capsnet", "stm", "matrix"):
        # The paper's decoder alone would take 10 MB.
        options = {"reconstruction_weight": 0} if kind == "capsnet" else {}
        model = tiny_model(kind, (19, 21, 1), 3, **options)
        model.compile()
        model.fit(x, y, epochs=3, verbose=0)
        model.save(folder / f"{kind}.keras")
        arrays[kind] = numpy(model(x))
        arrays[f"{kind}_loss"] = model.fit(x, y, verbose=0).history["loss"][0]
    np.savez_compressed(folder / "outputs.npz", **arrays)

    images = data.load(save_npz(folder / "data.npz", count=60, shape=(6, 6, 1)))
    images._arguments["source"] = "data.npz"  # not this checkout's path
    recipe = training.Recipe(arguments=TINY, epochs=1)
    tuning.search(images, folder / "search", recipe=recipe, max_trials=2)
    shutil.rmtree(folder / "search/best/saved_model")
    (folder / "search/trials.png").unlink()


if __name__ == "__main__":
    main()
