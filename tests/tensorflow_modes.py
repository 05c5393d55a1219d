"""How TensorFlow runs within a test. See `tensorflow_mode` in `conftest.py`."""

import contextlib
import functools
from unittest import mock


def _set_mode(as_installed, eager):
    import tensorflow as tf
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.eager import context

    context.ensure_initialized()
    pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(context.context()._handle, as_installed)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not as_installed})
    tf.config.run_functions_eagerly(eager)


@contextlib.contextmanager
def as_in_a_test(as_installed=False, eager=False):
    import keras

    with contextlib.ExitStack() as stack:
        if keras.config.backend() == "tensorflow":
            from tensorflow.python.framework import ops

            _set_mode(as_installed, eager)
            stack.callback(_set_mode, as_installed=True, eager=False)
            if not as_installed:
                untraced = functools.partial(ops._create_c_op, extract_traceback=False)
                stack.enter_context(mock.patch.object(ops, "_create_c_op", untraced))
        yield
