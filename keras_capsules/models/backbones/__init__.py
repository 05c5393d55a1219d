"""Pretrained networks as stems. `keras_capsules.models.load_backbone` is the public way in."""
