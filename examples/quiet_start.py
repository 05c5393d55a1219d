"""Imported first, this loads TensorFlow without its start-up messages, which no setting hides."""

import os

if os.environ.get("KERAS_BACKEND", "tensorflow") == "tensorflow":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    visible = os.dup(2)
    try:
        with open(os.devnull, "w") as hidden:
            os.dup2(hidden.fileno(), 2)
        import tensorflow

        tensorflow.config.list_physical_devices()
    finally:
        os.dup2(visible, 2)
        os.close(visible)
