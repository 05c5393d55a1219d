"""Every use of a private name of Keras, TensorFlow or tensorflow-datasets, each with its reason.

After an upgrade of one of them, `tests/test_compat.py` shows which no longer holds.
"""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
from keras.src.backend.common import global_state, tensor_attributes

from keras_capsules._backend import Tensor, on_cpu, tensorflow


def all_layers(layer: keras.layers.Layer) -> list[keras.layers.Layer]:
    """Return a layer and all layers within it. Only models list theirs, one level deep."""
    return [layer, *(inner for child in _children(layer) for inner in all_layers(child))]


def declared_types(layer: keras.layers.Layer) -> list[tuple[object, str]]:
    """Return where a model keeps the types of its inputs: each holder and its attribute."""
    inputs = getattr(layer, "inputs", None) if isinstance(layer, keras.Model) else None
    return [
        (x, "_dtype")
        for tensor in inputs or ()
        for x in (tensor, source_of(tensor))
        if hasattr(x, "_dtype")
    ]


def _children(layer: keras.layers.Layer) -> list[keras.layers.Layer]:
    if isinstance(layer, keras.Sequential):  # it also holds a Functional twin of itself
        return layer.layers
    return layer._flatten_layers(include_self=False, recursive=False)


def refresh_normalizations(model: keras.layers.Layer) -> None:
    """After `set_weights`. A `Normalization` computes with copies, which only loading updates."""
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


def source_of(tensor: Tensor) -> keras.Operation | None:
    """Return the layer or operation that made a symbolic tensor, which Keras does not tell."""
    return getattr(getattr(tensor, "_keras_history", None), "operation", None)


def layers_behind(tensor: Tensor, since: tuple[type, ...] = ()) -> list[keras.layers.Layer] | None:
    """Return every layer that a symbolic tensor has passed through; None if it has no history.

    The search does not go on beyond a layer of a kind in `since`.
    """
    if source_of(tensor) is None:
        return None
    nodes, waiting = {}, [tensor]
    while waiting:
        if (history := getattr(waiting.pop(), "_keras_history", None)) is not None:
            node = history.operation._inbound_nodes[history.node_index]
            if id(node) not in nodes and not isinstance(node.operation, since):
                nodes[id(node)] = node.operation
                waiting.extend(node.input_tensors)
    layers = (step for step in nodes.values() if isinstance(step, keras.layers.Layer))
    return [inner for layer in layers for inner in all_layers(layer)]


def keep_recurrent_mask(tensor: Tensor) -> None:
    """Keras 3.16's recurrent layers work out their output's mask, but do not hand it on."""
    source = source_of(tensor)
    if isinstance(source, keras.layers.RNN | keras.layers.Bidirectional):
        source.supports_masking = True


def attach(tensor: Tensor, name: str, value: Tensor) -> None:
    """Have a value travel with a tensor, as Keras does a mask. JAX's tracers take no attribute."""
    tensor_attributes.set_tensor_attr(tensor, name, value)


def attached(tensor: Tensor, name: str) -> Tensor:
    return tensor_attributes.get_tensor_attr(tensor, name)


def check_input(layer: keras.layers.Layer, inputs: Tensor) -> None:
    """Hold `inputs` against the layer's `input_spec`, which Keras does only in a call."""
    layer._assert_input_compatibility(inputs)


def outermost_layer() -> keras.layers.Layer | None:
    """Return the layer or model whose call is the outermost one in progress."""
    return getattr(global_state.get_global_attribute("current_call_ctx"), "entry_layer", None)


def with_torch_mode(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a call's keywords, with `training=True` if a PyTorch module in training mode makes it.

    Keras ignores that mode. Its layers are modules too, but theirs is on even in inference, so only
    the call stack tells whether a module of the user's own is around them.
    """
    if keras.config.backend() != "torch" or kwargs.get("training") is not None:
        return kwargs
    context = global_state.get_global_attribute("current_call_ctx")
    if context is not None and context.get_value("training") is not None:
        return kwargs
    import torch

    for frame, _ in traceback.walk_stack(None):
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if isinstance(caller, torch.nn.Module) and not isinstance(caller, keras.layers.Layer):
            return {**kwargs, "training": True} if caller.training else kwargs
    return kwargs


def add_late_weight(layer: keras.layers.Layer, add: Callable[[], None]) -> None:
    """Have `add` give a layer one more weight, which Keras forbids once the layer is built."""
    layer._tracker.unlock()
    try:
        add()
    finally:
        layer._lock_state()


def is_saving_legacy_h5() -> bool:
    """`keras.saving.save_model` does not go through a model's `save`."""
    return bool(global_state.get_global_attribute("use_legacy_config"))


def is_validating(evaluate_arguments: Mapping[str, object]) -> bool:
    """Return whether `fit` made this call to `evaluate`, which then ignores its data."""
    return bool(evaluate_arguments.get("_use_cached_eval_dataset"))


def set_direction(metric: keras.Metric, *, like: keras.Metric | None = None) -> None:
    """Tell callbacks in mode="auto" that higher is better, or that it is as for `like`."""
    if like is None or hasattr(like, "_direction"):
        metric._direction = getattr(like, "_direction", "up")


def takes_logits(metric: keras.Metric) -> bool:
    """`AUC` leaves its `from_logits` out of its config."""
    return bool(getattr(metric, "_from_logits", getattr(metric, "from_logits", False)))


def log_rate_as(board: keras.callbacks.TensorBoard, rate: Callable[[], float]) -> None:
    """Have TensorBoard's callback log this rate, in place of `optimizer.learning_rate`."""
    board._collect_learning_rate = lambda logs: {**logs, "learning_rate": rate()}


def auto_jit(model: keras.Model) -> bool:
    """Return what `jit_compile="auto"` comes to on this backend and device.

    Keras counts a hidden GPU too, and XLA on the CPU would lose the fast kernels.
    """
    return not (tensorflow() and on_cpu()) and keras.Model._resolve_auto_jit_compile(model)


def store_jit_as_auto(model: keras.Model) -> None:
    """Keras stores what "auto" came to, which can be very slow on another backend or device."""
    if model.jit_compile == auto_jit(model):
        model._compile_config.config["jit_compile"] = "auto"


def before_weights_change(model: keras.Model, action: Callable[[], None]) -> None:
    """Keras has no hook for this, so the methods of this one object are wrapped."""

    def wrapped(method: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(method)
        def changing_weights(*args: object, **kwargs: object) -> object:
            action()
            return method(*args, **kwargs)

        return changing_weights

    for name in ("fit", "train_on_batch", "set_weights", "load_weights"):
        setattr(model, name, wrapped(getattr(model, name)))


def in_xla() -> bool:
    """Return whether TensorFlow is tracing for XLA, which cannot call back into Python."""
    import tensorflow as tf

    return tf.__internal__.get_enclosing_xla_context() is not None


def uses_onednn() -> bool:
    """TensorFlow decides it from the processor and the environment, and does not tell."""
    from tensorflow.python.util import _pywrap_util_port

    return bool(_pywrap_util_port.IsMklEnabled())


def is_saving_model() -> bool:
    """Return whether TensorFlow is tracing for a SavedModel."""
    from tensorflow.python.saved_model import save_context

    return bool(save_context.in_save_context())


def in_replica_step() -> bool:
    """Return whether this call is within `Strategy.run`, where Keras takes each of its steps.

    Outside it, TensorFlow hands out a stand-in for the context, which only its class gives away.
    """
    import tensorflow as tf
    from tensorflow.python.distribute.distribute_lib import _DefaultReplicaContext

    return not isinstance(tf.distribute.get_replica_context(), _DefaultReplicaContext | None)


def unrecorded() -> contextlib.AbstractContextManager[None]:
    """A context that no gradient tape sees. In public, one can pause only a tape of one's own."""
    from tensorflow.python.eager import record

    return record.stop_recording()


def build_for(model: keras.Model, batch: tuple[Tensor, ...]) -> None:
    """Make the optimiser's and the metrics' variables. A step that makes any is traced twice."""
    model._symbolic_build(data_batch=batch)


def start_from_one_share(model: keras.Model) -> None:
    """Keras learns a batch's shapes from the mean of the replicas' shares, which may be unequal."""

    def build(iterator: Any = None, data_batch: Any = None) -> None:
        for _, _, batches in iterator or ():
            data_batch = model.distribute_strategy.experimental_local_results(next(batches))[0]
            break
        type(model)._maybe_symbolic_build(model, data_batch=data_batch)

    model._maybe_symbolic_build = build


class Model(keras.Model):
    """A model that learns when `keras.models.clone_model` takes it, for which Keras has no hook."""

    def _about_to_be_cloned(self) -> None:
        raise NotImplementedError

    def _resolve_auto_jit_compile(self) -> bool:
        return auto_jit(self)

    def _run_through_graph(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.keys() == {"operation_fn", "call_fn"}:
            self._about_to_be_cloned()
        return super()._run_through_graph(*args, **kwargs)


class Optimizer(keras.optimizers.Optimizer):
    """The two hooks that Keras's own optimisers use, and that it keeps private."""

    def _step_size(self, learning_rate: Tensor) -> Tensor:
        """What `update_step` gets as its rate. It is worked out once for all variables."""
        raise NotImplementedError

    def _backend_update_step(
        self, grads: list[Tensor], variables: list[keras.Variable], learning_rate: Tensor
    ) -> None:
        super()._backend_update_step(grads, variables, self._step_size(learning_rate))

    def _position(self, variable: keras.Variable) -> int:
        return int(self._get_variable_index(variable))


@contextlib.contextmanager
def forgetting_gradients() -> Iterator[None]:
    """TensorFlow files every traced custom gradient for good, along with its whole graph."""
    from tensorflow.python.framework import ops

    gradients = ops._gradient_registry._registry
    earlier = set(gradients)
    try:
        yield
    finally:
        for name in set(gradients) - earlier:
            if name.startswith("CustomGradient"):
                del gradients[name]


def limit_download_waits(builder: Any, seconds: float) -> None:
    """Give one dataset builder a downloader that gives up on a silent server.

    The library has no setting for this: it waits for ever, and retries for minutes.
    """
    import requests
    from tensorflow_datasets.core.download import checksums, downloader

    class Downloader(downloader._Downloader):
        def _sync_download(self, url: str, destination_path: Any, verify: bool = True) -> Any:
            if not url.startswith("http"):
                return super()._sync_download(url, destination_path, verify)
            options: dict[str, Any] = {"verify": verify, "timeout": seconds}
            requests.get(url, stream=True, **options).close()  # one try, without the retries
            with downloader._open_url(url, **options) as (response, blocks):
                path = destination_path / downloader._get_filename(response)
                with path.open("wb") as file:
                    for block in blocks:
                        file.write(block)
            info = checksums.compute_url_info(path)
            self._pbar_url.update(1)
            return downloader.DownloadResult(path=path, url_info=info)

    make_manager = builder._make_download_manager

    def impatient_manager(*args: Any, **kwargs: Any) -> Any:
        manager = make_manager(*args, **kwargs)
        manager._DownloadManager__downloader = Downloader(builder.MAX_SIMULTANEOUS_DOWNLOADS)
        return manager

    builder._make_download_manager = impatient_manager
