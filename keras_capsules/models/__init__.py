"""The classifier for any encoder, the ready-made models, and their names."""

from keras_capsules.models._classifier import CapsuleClassifier
from keras_capsules.models._familiarity import UNFAMILIAR_BELOW, familiarity
from keras_capsules.models._inputs import checked_input, listed_callbacks
from keras_capsules.models._inspection import (
    couplings_of,
    feature_model,
    float_array,
    in_batches,
    last_call,
    random_images,
    routing_effect,
)
from keras_capsules.models._measurements import (
    assign_task,
    fit_familiarity,
    measure_familiarity,
    set_calibration,
    why_no_familiarity,
)
from keras_capsules.models._metric_labels import for_any_labels, label_form
from keras_capsules.models._optimization import (
    inner_optimizer,
    scheduled_optimizer,
    select_for_muon,
)
from keras_capsules.models._probabilities import (
    are_logits,
    decision_values,
    probabilities_in_graph,
    score_features,
    to_probabilities,
)
from keras_capsules.models._registry import (
    UNNAMED,
    ModelBuilder,
    NamedModel,
    SearchRanges,
    model_names,
    named_model,
    register_model,
)
from keras_capsules.models._replicas import prepare_replicas
from keras_capsules.models._saving import (
    CHECK_SAMPLES,
    checked_copy,
    explaining_save_errors,
    load_model,
    model_title,
    read_model,
    same_network,
    save_model,
    saved_and_loaded,
    weight_shapes,
)
from keras_capsules.models._scaling import PixelScaling
from keras_capsules.models._schedules import SchedulePlan, pace_under_ceiling, plan_optimizer
from keras_capsules.models._stems import MUON_RATES, SMALL_STEMS
from keras_capsules.models._stems import resolve_stem as resolved_stem
from keras_capsules.models.backbones._layer import backbone_of
from keras_capsules.models.backbones._loading import load_backbone
from keras_capsules.models.backbones._sources import find_backbone
from keras_capsules.models.networks import _catalog  # registers the built-in names
from keras_capsules.models.networks._capsnet import CapsNet
from keras_capsules.models.networks._deepcaps import DeepCaps
from keras_capsules.models.networks._efficient_capsnet import EfficientCapsNet
from keras_capsules.models.networks._equivariant_capsnet import EquivariantCapsNet
from keras_capsules.models.networks._inverted_capsnet import InvertedCapsNet
from keras_capsules.models.networks._matrix_capsnet import MatrixCapsNet
from keras_capsules.models.networks._plain_cnn import plain_cnn
from keras_capsules.models.networks._stm_capsnet import STMCapsNet
from keras_capsules.models.networks._variational_capsnet import VariationalCapsNet

__all__ = [
    "CapsNet",
    "CapsuleClassifier",
    "DeepCaps",
    "EfficientCapsNet",
    "EquivariantCapsNet",
    "InvertedCapsNet",
    "MatrixCapsNet",
    "STMCapsNet",
    "VariationalCapsNet",
    "fit_familiarity",
    "load_backbone",
    "load_model",
    "model_names",
    "plain_cnn",
    "register_model",
]
