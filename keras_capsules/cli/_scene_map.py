"""`predict` for a model of a scene's patches: a class for each pixel, as an array and a picture."""

from argparse import Namespace

import numpy as np

from keras_capsules._files import atomic_path, printable
from keras_capsules.cli import _pictures
from keras_capsules.cli._options import checked_file
from keras_capsules.cli._use import check_scale
from keras_capsules.data import Patches, read_scene
from keras_capsules.models import decision_values
from keras_capsules.training import Ensemble

_AT_ONCE, _CHECKED = 4096, 512


def predict_scene(args: Namespace, models: Ensemble) -> None:
    from keras_capsules.plotting import class_map

    if len(args.images) > 1 or args.scores or args.probabilities:
        raise ValueError(
            "This model maps one scene at a time, without --scores and --probabilities."
        )
    model, (file,) = models.model, args.images
    if not file.exists():
        raise FileNotFoundError(f"{file} does not exist.")
    picture = _pictures.target(args, f"{file.stem.replace('.', '-')}-classes")
    array = checked_file(picture.with_suffix(".npy"), "--output", (".npy",), args.overwrite)
    if array.resolve() == file.resolve() or (array.exists() and np.load(array, "r").ndim != 2):
        raise FileExistsError(
            f"{array} is no map of classes, so it is not replaced. Choose another --output."
        )
    cube = read_scene(file, model.image_shape[-1])
    patches = Patches(cube, np.indices(cube.shape[:2]).reshape(2, -1), model.image_shape[0])
    check_scale(args, model, patches[:: -(-len(patches) // _CHECKED)], file)
    best = []
    for start in range(0, len(patches), _AT_ONCE):
        some = patches[start : start + _AT_ONCE]
        found = models.answers(some, np.ones((len(some), len(models.members)), bool))
        best.append(
            decision_values(
                found["scores"], found["probabilities"], found.get("thresholds")
            ).argmax(1)
        )
    classes = np.concatenate(best).reshape(cube.shape[:2])
    with atomic_path(array) as draft:  # the classes are named for their numbers in the training map
        np.save(draft, np.array(model.class_names).astype("int32")[classes])
    print(f"Wrote {printable(array)}")
    _pictures.write(class_map(classes, model.class_names), picture)
