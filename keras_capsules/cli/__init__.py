"""What each command does. The parser is in `_keras_capsules_cli`, which loads without Keras."""
