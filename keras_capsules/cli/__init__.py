"""What each command does. The parser is in `_keras_capsules_cli`, which loads without Keras."""

from keras_capsules.cli._commands import run_command
